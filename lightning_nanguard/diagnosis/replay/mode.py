"""Sees every op of a replay, to keep it from hanging, overrunning, tripping a device assert or changing the model."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.replay import asserts
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents
from lightning_nanguard.runtime import higher_order_internals, internals
from lightning_nanguard.runtime.containers import tensors_in
from lightning_nanguard.runtime.signals import Signals


class Interruption(BaseException):
    """Ends a replay, and says why. It is no `Exception`, so that the step's own `except` clauses let it through."""


@dataclass(frozen=True)
class Deadline:
    """A signal that waits for its handler brings it forward, since the job may be about to be killed."""

    at: float = math.inf
    signals: Signals | None = None

    def check(self) -> None:
        if time.monotonic() > self.at:
            raise Interruption("it ran past `diagnosis_timeout`")
        if self.signals is not None and self.signals.are_waiting:
            raise Interruption("a signal arrived")


NEVER = Deadline()


class NeedsCollective(Interruption):
    pass


class Unrepeatable(Interruption):
    """Running the step again would change the run, or would not repeat it."""


def reason(error: BaseException) -> str:
    if isinstance(error, Interruption):
        return str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "it ran out of memory"
    return f"it raised {wording.error_summary(error)}"


def obstacle(error: BaseException) -> str:
    """Why a replay has no result."""
    return str(error) if isinstance(error, Unrepeatable) else f"the replay did not finish: {reason(error)}"


Vote = Callable[[], bool]
"""Asks all ranks whether they are still replaying."""

_NEEDS_OTHERS = "it needs the other ranks"
_schema = functools.cache(internals.argument_schema)


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace and "wait" not in op.__name__


class ReplayMode(internals.TorchDispatchMode):
    """Stops at the deadline and ahead of any collective, unless a `vote` lets that one through."""

    supports_higher_order_operators = True
    deadline = NEVER
    vote: Vote | None = None
    module_contents: ModuleContents | None = None
    drew_random_numbers = False

    def prepare(self, module_contents: ModuleContents, batch: Any) -> None:
        self.module_contents = module_contents

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It comes back as ops on plain tensors.
        self.deadline.check()
        kwargs = kwargs or {}
        if higher_order_internals.is_higher_order(op):
            named = {f"argument {position}": value for position, value in enumerate(args)} | kwargs
            return self.call(higher_order_internals.Opaque(op), args, kwargs, named, [])
        if is_collective(op):
            if self.vote is None:
                raise NeedsCollective(_NEEDS_OTHERS)
            if not self.vote():
                raise Interruption(_NEEDS_OTHERS)
        named = dict(zip((name for name, _ in _schema(op)), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", 1) != 0:
            self.drew_random_numbers = True
        if any(isinstance(value, Tensor) and not (value.is_cpu or value.is_meta) for value in args):
            asserts.check(op, named)
        written = [tensor for name, writes in _schema(op) if writes for tensor in tensors_in(named.get(name))]
        if self.module_contents is not None:
            for tensor in written:
                self.module_contents.before_write(tensor)
        return self.call(op, args, kwargs, named, written)

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        return op(*args, **kwargs)

    def blame_error(self) -> None:
        """Called when the step has raised because of a non-finite value."""

    def blame(self, bad: dict[str, Tensor]) -> str:
        """Name the one to report, of some results that are not finite."""
        return next(iter(bad))
