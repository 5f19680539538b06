"""Records a replay's forward ops: which expression called each, what it read, and the range of what it gave."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard.diagnosis.replay.mode import ReplayMode
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents, storage_of
from lightning_nanguard.diagnosis.trace.calls import op_name
from lightning_nanguard.runtime import containers, internals, source, tensors

_TAKES_COUNTS = ("div", "reciprocal", "log")
_UNWRITTEN = ("empty", "new_empty", "resize")


class Values(NamedTuple):
    """`low` and `high` bound the finite values. `zeros` is the share that are 0."""

    dtype: torch.dtype
    size: int
    low: float = 0.0
    high: float = 0.0
    zeros: float = 0.0
    nan: bool = False
    inf: bool = False
    are_integers: bool = False

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def are_finite(self) -> bool:
        return not (self.nan or self.inf)


class Place(NamedTuple):
    """An instruction of the user's code."""

    code: CodeType
    offset: int
    line: int

    @property
    def span(self) -> tuple[int | None, ...]:
        """First line, last line, first column and last column."""
        return next(islice(self.code.co_positions(), self.offset // 2, None))


class Operand(NamedTuple):
    values: Values
    producer: "Op | None" = None
    name: str | None = None
    """Of the batch's field or the module's tensor, if no op made it."""


@dataclass(eq=False, slots=True)
class Op:
    name: str
    place: Place | None
    """The innermost frame of the user's own code."""
    line: tuple[str, int] | None
    """The innermost line outside torch and Lightning, which may be a library's."""
    inputs: list[Operand]
    numbers: dict[str, float]
    result: Values
    consumers: list["Op"] = field(default_factory=list)
    numpy_error: str = ""
    """What NumPy warned of, if this stands for a call of NumPy."""

    @property
    def producers(self) -> list["Op"]:
        return [operand.producer for operand in self.inputs if operand.producer is not None]

    @property
    def makes_nonfinite(self) -> bool:
        return not self.result.are_finite and all(operand.values.are_finite for operand in self.inputs)

    def upstream(self, limit: int) -> list["Op"]:
        return _nearest(self, lambda op: op.producers, limit)

    def nonfinite_upstream(self, limit: int) -> list["Op"]:
        """The ops that passed on a NaN or an Inf, as far back as where it was written."""
        return _nearest(self, lambda op: [each for each in op.producers if not each.result.are_finite], limit)

    def downstream(self, limit: int) -> list["Op"]:
        return _nearest(self, lambda op: op.consumers, limit)


def _nearest(start: Op, neighbours: Callable[[Op], Iterable[Op]], limit: int) -> list[Op]:
    found: dict[Op, None] = {}
    waiting = deque(neighbours(start))
    while waiting and len(found) < limit:
        if (op := waiting.popleft()) not in found:
            found[op] = None
            waiting += neighbours(op)
    return list(found)


class Flow(ReplayMode):
    """It keeps numbers and no tensors. Views are left out, so an op leads to the last that wrote to its input."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.namespaces: dict[CodeType, tuple[dict[str, Any], object]] = {}
        """The globals and the `self` of each of the user's functions that led to an op."""
        self.numpy_errors: list[Op] = []
        self._producers: dict[int | None, Op] = {}
        self._names: dict[int | None, str] = {}

    def prepare(self, module_contents: ModuleContents, batch: Any) -> None:
        super().prepare(module_contents, batch)
        self._names = {storage_of(tensor): name for name, tensor in containers.named_tensors(batch).items()}

    def watching_numpy(self) -> AbstractContextManager[None]:
        def note(error: str, flag: int) -> None:
            self.numpy_errors.append(Op("numpy", *self._here(), [], {}, Values(torch.float64, 0), numpy_error=error))

        return np.errstate(divide="call", over="call", invalid="call", call=note)

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        name = op_name(op).strip("_")
        is_view = op.is_view and name != "lift_fresh"
        if is_view or name.startswith(_UNWRITTEN) or internals.running_node() is not None:
            return op(*args, **kwargs)
        inputs = [self._operand(tensor, name in _TAKES_COUNTS) for tensor in containers.tensors_in(named)]
        result = op(*args, **kwargs)
        if outputs := containers.tensors_in(result) or written:
            numbers = {key: value for key, value in named.items() if type(value) in (int, float)}
            made = Op(name, *self._here(), [] if name == "lift_fresh" else inputs, numbers, _measure(outputs[0]))
            self.ops.append(made)
            for producer in made.producers:
                producer.consumers.append(made)
            self._producers |= {key: made for output in outputs if (key := storage_of(output)) is not None}
        return result

    def _operand(self, tensor: Tensor, may_be_count: bool) -> Operand:
        producer = self._producers.get(key := storage_of(tensor))
        is_known = producer is not None and producer.result[:2] == (tensor.dtype, tensor.numel()) and not may_be_count
        values = producer.result if producer and is_known else _measure(tensor, look_for_integers=may_be_count)
        return Operand(values, producer, None if producer else self._names.get(key))

    def _here(self) -> tuple[Place | None, tuple[str, int] | None]:
        place = line = None
        for frame in source.frames():
            code = frame.f_code
            owner = source.owner(code.co_filename)
            if owner != "framework":
                line = line or (code.co_filename, frame.f_lineno)
            if owner == "user":
                place = place or Place(code, frame.f_lasti, frame.f_lineno)
                if code not in self.namespaces:
                    self.namespaces[code] = (frame.f_globals, frame.f_locals.get("self"))
        return place, line


def _measure(tensor: Tensor, look_for_integers: bool = False) -> Values:
    dtype, size = tensor.dtype, tensor.numel()
    try:
        numbers = tensors.values(tensor)
        low, high = (float(bound) for bound in torch.aminmax(numbers))
    except (RuntimeError, IndexError):  # It is empty, or of a dtype that has no such kernel.
        return Values(dtype, size)
    zeros = 1 - int(numbers.count_nonzero()) / numbers.numel() if low <= 0 <= high or math.isnan(low) else 0.0
    if math.isfinite(low) and math.isfinite(high):
        are_integers = look_for_integers and (not numbers.is_floating_point() or not numbers.frac().any())
        return Values(dtype, size, low, high, zeros, are_integers=are_integers)
    finite = numbers[numbers.isfinite()]
    low, high = (float(bound) for bound in torch.aminmax(finite)) if finite.numel() else (0.0, 0.0)
    return Values(dtype, size, low, high, zeros, bool(numbers.isnan().any()), bool(numbers.isinf().any()))
