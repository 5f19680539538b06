"""Sees every op of a replay, to keep it from hanging, overrunning or changing the model."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lightning_nanguard.diagnosis.replay.sandbox import Holdings
from lightning_nanguard.runtime import compat


class Interruption(BaseException):
    """Ends a replay. It is no `Exception`, so that the step's own `except` clauses let it through."""


class OutOfTime(Interruption):
    pass


class NeedsCollective(Interruption):
    pass


class PeerStopped(Interruption):
    pass


_schema = functools.cache(compat.argument_schema)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace and "wait" not in op.__name__


class Watchdog(compat.TorchDispatchMode):
    """Stops at the deadline and ahead of any collective, unless `may_communicate` lets that one through."""

    def __init__(self, deadline: float, may_communicate: Callable[[], bool] | None = None) -> None:
        super().__init__()
        self._deadline = deadline
        self._may_communicate = may_communicate
        self.communicates = may_communicate is not None
        self.holdings: Holdings | None = None

    def prepare(self, holdings: Holdings, batch: Any) -> None:
        self.holdings = holdings

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It comes back as ops on plain tensors.
        if time.monotonic() > self._deadline:
            raise OutOfTime
        if is_collective(op):
            if self._may_communicate is None:
                raise NeedsCollective
            if not self._may_communicate():
                raise PeerStopped
        kwargs = kwargs or {}
        named = dict(zip((name for name, _ in _schema(op)), args, strict=False)) | kwargs
        written = [tensor for name, writes in _schema(op) if writes for tensor in tensors_in(named.get(name))]
        if self.holdings is not None:
            for tensor in written:
                self.holdings.before_write(tensor)
        return self.call(op, args, kwargs, named, written)

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        return op(*args, **kwargs)
