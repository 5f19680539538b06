"""One fast read of many tensors, giving the squared norm of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard.runtime import internals, tensors

Squares: TypeAlias = list[float] | Tensor
"""A list if it was computed on the host, or a tensor that may still be on its way."""

_FEW = 64
_SMALL = 8192
_SCRATCH = 131_072


@dataclass(slots=True)
class _Pack:
    """Small tensors that are copied side by side into the scratch space, and reduced by a single call."""

    indices: list[int]
    views: list[Tensor]
    starts: np.ndarray
    flat: np.ndarray

    @np.errstate(over="ignore", invalid="ignore")
    def reduce(self, items: Sequence[Tensor | None]) -> list[float]:
        sources = [items[index] for index in self.indices]
        present, views = [source for source in sources if source is not None], self.views
        if len(present) < len(views):
            self.flat.fill(0)
            views = [view for view, source in zip(views, sources, strict=True) if source is not None]
        if any(source.shape != view.shape for source, view in zip(present, views, strict=True)):
            raise ValueError("a tensor has changed its shape")
        if present:
            with torch.no_grad():
                internals.copy_all(views, present)
        squares: list[float] = np.add.reduceat(np.square(self.flat, out=self.flat), self.starts).tolist()
        return squares


class Scan:
    """Squared norms of tensors that keep their shapes from call to call, as gradients do.

    On an accelerator this is one fused kernel. On a CPU that kernel is a loop that costs more per small tensor than
    the arithmetic does and uses one thread, so each tensor goes to BLAS, and many small ones are packed first.
    """

    def __init__(self, like: Sequence[Tensor], device: torch.device, may_pack: bool = True) -> None:
        self._device = device
        self._count = len(like)
        self._packs: list[_Pack] = []
        self._singles: list[int] = []
        self._on_host = may_pack and all(map(_is_plain, like))
        kinds = {(tensor.device, tensor.dtype, may_pack and tensors.is_plain(tensor)) for tensor in like}
        self._are_alike = any(
            kinds == {(device, dtype, True)} for dtype in (torch.float32, torch.bfloat16, torch.float16)
        )
        if self._on_host:
            self._plan(like)

    def _plan(self, like: Sequence[Tensor]) -> None:
        groups: list[list[int]] = []
        used = _SCRATCH
        for index, tensor in enumerate(like):
            if not 0 < (size := tensor.numel()) <= _SMALL:  # An empty one may yet grow.
                self._singles.append(index)
            else:
                if used + size > _SCRATCH:
                    groups.append([])
                    used = 0
                groups[-1].append(index)
                used += size
        small = [index for indices in groups for index in indices]
        if len(small) <= _FEW and all(_fits_blas(like[index]) for index in small):
            self._singles, groups = self._singles + small, []
        scratch = torch.zeros(_SCRATCH if len(groups) > 1 else used if groups else 0, dtype=torch.float32, device="cpu")
        for indices in groups:
            sizes = [like[index].numel() for index in indices]
            flat = scratch[: sum(sizes)]
            views = [part.view(like[index].shape) for index, part in zip(indices, flat.split(sizes), strict=True)]
            self._packs.append(_Pack(indices, views, np.cumsum([0, *sizes[:-1]]), flat.numpy()))

    def __call__(self, items: Sequence[Tensor | None]) -> Squares:
        if self._on_host or self._are_alike:
            try:
                return self._scan_on_host(items) if self._on_host else self._scan_at_once(items)
            except (RuntimeError, TypeError, ValueError):  # A tensor is sparse, or has changed its shape.
                self._on_host = self._are_alike = False
        return tensors.squared_norms(items, self._device)

    @torch.no_grad()
    def _scan_at_once(self, items: Sequence[Tensor | None]) -> Tensor:
        """It spares the host from asking each tensor what kind it is."""
        present = [item for item in items if item is not None]
        norms = list(internals.norms(present, torch.float32)) if present else []
        if len(present) < len(items):
            zero, found = torch.zeros((), dtype=torch.float32, device=self._device), iter(norms)
            norms = [zero if item is None else next(found) for item in items]
        return torch.stack(norms).square_()

    def _scan_on_host(self, items: Sequence[Tensor | None]) -> list[float]:
        squares = [0.0] * self._count
        for pack in self._packs:
            for index, square in zip(pack.indices, pack.reduce(items), strict=True):
                squares[index] = square
        for index in self._singles:
            if (tensor := items[index]) is None:
                continue
            if _fits_blas(tensor):
                flat = tensor if tensor.dim() == 1 else tensor.view(-1)
                squares[index] = flat.dot(flat).item()
            else:
                squares[index] = tensors.squared_norms([tensor], tensor.device).item()
        return squares


def _fits_blas(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.is_contiguous()


def _is_plain(tensor: Tensor) -> bool:
    return tensors.is_plain(tensor) and tensor.is_cpu


def to_host(parts: Sequence[Squares]) -> list[list[float]]:
    """Fetch all of `parts` as flat lists, waiting for the device once."""
    remote = [part for part in parts if isinstance(part, Tensor) and not part.is_cpu]
    fetched = iter(())
    if remote:
        flat = torch.cat([part.reshape(-1).float().to(remote[0].device) for part in remote]).cpu()
        fetched = iter(flat.split([part.numel() for part in remote]))
    return [
        part if isinstance(part, list) else (part if part.is_cpu else next(fetched)).reshape(-1).tolist()
        for part in parts
    ]
