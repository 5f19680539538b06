"""Ties an exception to a non-finite value: the step raises it again, and no longer does without such values."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.core import device_errors
from lightning_nanguard.diagnosis.replay.mode import NeedsCollective, ReplayMode
from lightning_nanguard.diagnosis.replay.replayer import Failure, Replayer
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.calls import op_name
from lightning_nanguard.diagnosis.trace.origins import RAISED, Origin, Taint
from lightning_nanguard.diagnosis.trace.tracer import Tracer
from lightning_nanguard.runtime import containers, internals, source, tensors
from lightning_nanguard.runtime.containers import tensors_in
from lightning_nanguard.runtime.micro_batches import MicroBatch

Fill = tuple[float, float]
"""The range of the numbers that stand in for non-finite ones."""

# The first suits probabilities, scales and logits, and keeps a matrix of full rank.
_FILLS: tuple[Fill, ...] = ((0.25, 0.75), (1, 1), (0, 0))
# No number causes these, though code that only a NaN leads to may have such a bug.
_NEVER_TIED = (AttributeError, ImportError, KeyError, NameError, TypeError, MemoryError, torch.OutOfMemoryError)


def _computes(op: Any) -> bool:
    return not op.is_view and "empty" not in op_name(op)


def _selects(op: Any) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags


class ErrorTracer(Tracer):
    """Blames an exception on the last non-finite value that the step touched, unless it is a mask or was filtered out.

    It does the same for a result that has left torch as a number or an array.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._last: Taint | None = None
        self.filters: list[Tensor] = []
        """The masks by which it selected, in order."""

    def prepare(self, module_contents: ModuleContents, batch: Any) -> None:
        super().prepare(module_contents, batch)
        self._touch(tensors_in(batch))

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        if not _computes(op):
            return super().call(op, args, kwargs, named, written)
        self._touch([tensor for tensor in tensors_in(named) if not any(tensor is each for each in written)])
        if _selects(op):
            self.filters += [mask.clone() for mask in tensors_in(args) if mask.dtype is torch.bool]
        try:
            result = super().call(op, args, kwargs, named, written)
        except torch.linalg.LinAlgError as error:
            name = str(error).partition(":")[0].removeprefix("torch.").replace(".", "_")
            self._last = self._last or Taint(Origin("forward", self._order, RAISED, name, self._sites.here()), False)
            raise
        if _selects(op) and any(map(tensors.is_float, tensors_in(result))):
            self._last = None
        self._touch(tensors_in(result))
        return result

    def blame(self, bad: dict[str, Tensor]) -> str:
        name = super().blame(bad)
        if self.culprit is not None and self.culprit.origin.site is None and self.culprit.origin.name is None:
            self.culprit = self._last or self.culprit
        return name

    def _touch(self, candidates: list[Tensor]) -> None:
        blamed = self.culprit
        for tensor in candidates:
            if values.contents(tensor).kinds:
                self.blame({"": tensor})
                if self.culprit is not None and not self.culprit.is_deliberate:
                    self._last = self.culprit
        self.culprit = blamed

    def blame_error(self) -> None:
        self.culprit = self._last


def trace(replayer: Replayer, micro_batch: MicroBatch, batch: Any = None) -> tuple[Failure | None, Tracer]:
    """The plain tracer is faster, and will do for a training step that does not raise."""
    is_plain = replayer.runner.stage == "train" and not replayer.errors
    tracer = (Tracer if is_plain else ErrorTracer)(replayer.state.model)
    return replayer.run(micro_batch, tracer, batch).failure, tracer


def _cleaned(tensor: Tensor, fill: Fill) -> Tensor:
    if not tensors.is_plain(tensor) or not values.contents(tensor).kinds:
        return tensor
    numbers = torch.empty(tensor.shape, device="cpu").uniform_(*fill, generator=torch.Generator().manual_seed(0))
    return torch.where(tensor.isfinite(), tensor, numbers.to(tensor))


def _call_cleanly(fill: Fill, op: Any, args: Any, kwargs: Any) -> Any:
    """Call an op so that neither what it reads nor what it gives is non-finite."""
    if "c10d" in op.namespace or not _computes(op):
        return op(*args, **kwargs)
    if not any(writes for _, writes in internals.argument_schema(op)):
        args, kwargs = containers.map_tensors((args, kwargs), lambda tensor: _cleaned(tensor, fill))
    result = op(*args, **kwargs)
    _clean_in_place(result, fill)
    return result


def _clean_in_place(holder: Any, fill: Fill) -> None:
    for tensor in tensors_in(holder):
        if (clean := _cleaned(tensor, fill)) is not tensor:
            tensors.overwrite(tensor, clean)


class _CleanReplay(ReplayMode):
    """What the step had filtered out stays out. Or a bug in its shapes would seem to be cured."""

    def __init__(self, fill: Fill, filters: list[Tensor]) -> None:
        super().__init__()
        self._fill, self._filters = fill, iter(filters)

    def prepare(self, module_contents: ModuleContents, batch: Any) -> None:
        super().prepare(module_contents, batch)
        _clean_in_place(batch, self._fill)

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        if _selects(op):
            args = containers.map_tensors(args, self._as_before)
        return _call_cleanly(self._fill, op, args, kwargs)

    def _as_before(self, mask: Tensor) -> Tensor:
        before = next(self._filters, None) if mask.dtype is torch.bool else None
        if before is None or before.shape != mask.shape or not before.any():
            return mask
        return mask & before


class _WithoutNonFinite(internals.TorchDispatchMode):
    def __init__(self, fill: Fill) -> None:
        super().__init__()
        self._fill = fill

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _call_cleanly(self._fill, op, args, kwargs or {})


@dataclass(frozen=True)
class Tie:
    """What the replays showed about a step that raised."""

    fill: Fill
    """With this in place of the non-finite values, it did not."""
    output: Any
    """What it returned then."""
    has_communicated: bool
    """Whether it raised after a backward pass or a synchronized `log`, or would raise again despite `fill`."""
    other: MicroBatch | None = None
    """If the values were finite: the batch with which it did not raise."""

    def run(self, step: Callable[..., Any], kept: MicroBatch, *arguments: Any) -> Any:
        """Get the real step past its check, so that it makes the collectives that the other ranks are waiting in."""
        batch = containers.map_tensors((self.other or kept).batch, tensors.fresh_copy)
        with torch.compiler.set_stance("force_eager"), _WithoutNonFinite(self.fill):
            return step(batch, *arguments)


def may_be_tied(error: Exception) -> bool:
    return not isinstance(error, _NEVER_TIED) and not device_errors.is_fatal(error)


def tie(
    replayer: Replayer, micro_batch: MicroBatch, error: Exception, healthy: Sequence[MicroBatch] = ()
) -> Tie | None:
    """If a non-finite value caused `error`, have `replayer` count such errors as failures from now on.

    So too if a matrix of this batch cannot be factored, and the last of the `healthy` batches passes. And so too if a
    distribution refuses a finite value, such as a scale of 0, that would have made the step non-finite.
    """
    if not may_be_tied(error) or micro_batch.why_not_replayable():
        return None
    this, whole = source.signature(error), replace(replayer, until_error=True)
    was_known = this in replayer.errors
    replayer.errors.add(this)
    found = None
    try:
        result = whole.run(micro_batch, tracer := ErrorTracer(replayer.state.model))
        if result.failure is None:
            return None
        has_communicated = bool(result.losses) or replayer.runner.has_synchronized
        if tracer.culprit is not None and tracer.culprit.origin.value == RAISED:
            if healthy and (passed := whole.run(healthy[-1])).failure is None:
                found = Tie(_FILLS[0], passed.output, has_communicated, healthy[-1])
        elif tracer.culprit is not None:
            found = _find_cure(whole, micro_batch, tracer.filters, has_communicated)
        if found is None and isinstance(error, ValueError):
            with internals.distributions_unchecked():
                failure = replayer.run(micro_batch).failure
                if failure is not None and failure.part != "error":
                    found = Tie(_FILLS[0], whole.run(micro_batch).output, True)
    except Exception as other:
        if _came_from_compiled_code(error) and not _came_from_compiled_code(other):
            return tie(replayer, micro_batch, other)
    finally:
        if found is None and not was_known:
            replayer.errors.remove(this)
    return found


def _came_from_compiled_code(error: BaseException) -> bool:
    """Then it has another line in eager mode, and an `assert` has another type."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(mark in file for file in files for mark in ("inductor", "_functorch", "<eval_with_key"))


def _find_cure(replayer: Replayer, kept: MicroBatch, filters: list[Tensor], has_communicated: bool) -> Tie | None:
    for fill in _FILLS:
        try:
            result = replayer.run(kept, _CleanReplay(fill, filters))
        except NeedsCollective:  # It got further than the step did.
            return Tie(fill, None, has_communicated)
        except Exception:
            continue
        if result.failure is None:
            return Tie(fill, result.output, has_communicated)
    return None
