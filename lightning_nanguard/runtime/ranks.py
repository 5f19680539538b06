"""Every collective that this package makes. All ranks must call each of them at the same point."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_nanguard.runtime import internals

T = TypeVar("T")


class Ranks:
    """The processes of a fit. With a single one, every collective returns its input."""

    def __init__(self, model: nn.Module, device: torch.device, rank: int = 0, size: int = 1, nodes: int = 1) -> None:
        """`model` includes any wrapper that the strategy has put around it."""
        self._model = model
        self.rank, self.size, self.device = rank, size, device
        self.per_node = max(1, size // nodes)
        self.sharded = any(
            internals.is_a(module, "FSDPModule") or internals.is_a(module, "FullyShardedDataParallel")
            for module in model.modules()
        ) or any(internals.local(parameter) is not parameter for parameter in model.parameters())

    def sum_(self, values: Tensor) -> Tensor:
        """Add up `values` in place, without waiting for the device."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def broadcast_(self, values: Tensor) -> None:
        """Overwrite `values` with those of rank 0."""
        if self.size > 1:
            dist.broadcast(values, 0)

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        return bool(self.sum_(torch.tensor([float(flag)], device=self.device)).item())

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, source)
        return box[0]

    @contextmanager
    def in_lockstep(self) -> Iterator[Callable[[], bool]]:
        """Yield a vote to hold ahead of each collective. It fails if any rank has left, so that none waits for it."""
        abandoned = False

        def everyone_is_here() -> bool:
            nonlocal abandoned
            abandoned = abandoned or self.any(False)
            return not abandoned

        try:
            yield everyone_is_here
        finally:
            if not abandoned:
                self.any(True)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Act as the only process, for a report on the way out while the others are elsewhere."""
        before, self.rank, self.size = (self.rank, self.size), 0, 1
        try:
            yield
        finally:
            self.rank, self.size = before

    def copies(self, parameter: Tensor) -> float:
        """How many ranks hold each element of `parameter`."""
        shards = 1
        if internals.local(parameter) is not parameter:
            placements = zip(parameter.device_mesh.shape, parameter.placements, strict=True)  # type: ignore[attr-defined]
            shards = math.prod(size for size, placement in placements if not placement.is_replicate())
        elif internals.is_a(model := self._model, "FullyShardedDataParallel"):
            shards = 1 if model.sharding_strategy.name == "NO_SHARD" else model.world_size  # type: ignore[union-attr,assignment]
        return self.size / shards
