"""Follows a non-finite value into the code that loads a sample: the dataset, the collate function and the hooks."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_nanguard.diagnosis.replay.mode import NEVER, Deadline
from lightning_nanguard.diagnosis.trace.calls import Call, op_name
from lightning_nanguard.diagnosis.trace.origins import Origin
from lightning_nanguard.diagnosis.trace.sites import Line
from lightning_nanguard.diagnosis.trace.tracer import Tracer
from lightning_nanguard.runtime import source
from lightning_nanguard.runtime.data import samples

_NUMPY = os.path.dirname(np.__file__) + os.sep


@dataclass(frozen=True)
class Maker:
    """The op that made a non-finite value."""

    op: str
    line: Line | None
    inputs: str = ""

    def __str__(self) -> str:
        return f"`{self.op}`" + (f" ({os.path.basename(self.line[0])}:{self.line[1]})" if self.line else "")


class _LoadTracer(Tracer):
    """Here a value that no op computed is no mystery: it was read from somewhere."""

    def _forward_origin(self, call: Call, *args: Any, **kwargs: Any) -> Origin:
        origin = super()._forward_origin(call, *args, **kwargs)
        was_read = op_name(call.op) == "lift_fresh" or any(not bad.taint.origin.op for bad in call.bad_inputs)
        return Origin("input", origin.order, origin.value) if was_read else origin


class _NumpyErrors:
    """Takes the floating-point errors that NumPy would print, such as "invalid value encountered in divide"."""

    def __init__(self) -> None:
        self.seen: list[tuple[bool, Maker]] = []
        """Whether each made NaN rather than Inf, and where."""

    def write(self, message: str) -> None:
        frames = ((frame.f_code.co_filename, frame.f_lineno) for frame in source.frames())
        line = next((at for at in frames if source.owner(at[0]) != "framework" and not at[0].startswith(_NUMPY)), None)
        self.seen.append(("invalid" in message, Maker(f"numpy.{message.split()[-1]}", line)))


def _watch(load: Callable[[], Any], deadline: Deadline) -> tuple[Any, Tracer, list[tuple[bool, Maker]]]:
    errors, tracer = _NumpyErrors(), _LoadTracer(nn.Identity())
    tracer.deadline = deadline
    with np.errstate(all="log", under="ignore", call=errors), tracer:
        return source.as_outermost(load), tracer, errors.seen


def find_maker(
    load: Callable[[], Any], load_good: Callable[[], Any] | None, deadline: Deadline = NEVER
) -> Maker | None:
    """What makes the result of `load` non-finite. `None` if no op of torch or NumPy does, so that it was read so.

    NumPy does not say where a value goes. An error that `load_good` has too is taken to be a harmless one.
    """
    result, tracer, errors = _watch(load, deadline)
    bad = samples.nonfinite_values(result)
    if held := {name: value for name, value in bad.items() if isinstance(value, Tensor)}:
        tracer.blame(held)
        assert tracer.culprit is not None
        if (origin := tracer.culprit.origin).op is not None and origin.site is not None:
            return Maker(origin.op, origin.site.line, origin.inputs)
    if errors and load_good is not None:
        harmless = _watch(load_good, deadline)[2]
        errors = [error for error in errors if error not in harmless]
    has_nan = any(bool((value != value).any()) for value in map(_as_array, bad.values()))
    if has_nan and not any(made_nan for made_nan, _ in errors):
        return None
    return next((maker for made_nan, maker in errors if bad and (has_nan or not made_nan)), None)


def _as_array(value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = [number for number in value if isinstance(number, float)]
    return value if isinstance(value, Tensor) else np.asarray(value)
