"""Decides by replay whether an edit may be offered."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.repairs.candidates import Candidate
from lightning_nanguard.diagnosis.repairs.flow import Flow, Op
from lightning_nanguard.diagnosis.replay.mode import ReplayMode
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Result
from lightning_nanguard.runtime.micro_batches import MicroBatch

_LOSS_FACTOR, _NORM_FACTOR = 10, 5
"""An ordinary step has at most this many times the usual loss and gradient norm."""
_TRUE_LOSS_FACTOR = 1000
"""A stable form gives the true loss, and that of a saturated classifier is large wherever it is wrong."""
_ROUNDING = 1e-4
_OTHER_ROUNDING = 2e-2
"""A stable form or a wider dtype is the same function, but near the failure the old form has lost most digits."""
_LARGEST_FIRST_LOSS = 30
_PEAK_FACTOR = 1e6
"""Under a bound, no value along the way may be this many times the largest of a healthy step."""


class Size(NamedTuple):
    loss: float
    gradient_norm: float

    def __str__(self) -> str:
        return f"loss {wording.number(self.loss)} and gradient norm {wording.number(self.gradient_norm)}"


def _size(result: Result) -> Size:
    return Size(result.loss, math.hypot(*result.gradient_norms))


def _upper(sizes: Collection[Size], share: float = 1.0) -> Size:
    """The magnitudes that a share of them do not pass."""
    return Size(*(sorted(map(abs, series))[math.ceil(share * len(series)) - 1] for series in zip(*sizes, strict=True)))


@dataclass(frozen=True)
class Verdict:
    passes: bool
    measured: str = ""
    """Empty if the step still fails."""


class Checks:
    """Compares edited code with the code as it is, on the failing batch and on healthy ones, at the present weights.

    `recent` holds the sizes of the run's latest healthy steps.
    """

    def __init__(self, replayer: Replayer, failing: MicroBatch, recent: Collection[Size]) -> None:
        self._replayer = replace(replayer, forward_only=False, measures_gradients=True)
        self._failing = failing
        self._sizes = [_upper(recent, 0.9)] if recent else []
        self._loss = math.nan
        self._healthy: dict[MicroBatch, Result] = {}
        self._failing_now: list[MicroBatch] = []
        self._can_compare, self._usual_peak = False, math.inf

    def _run(self, micro_batch: MicroBatch, mode: ReplayMode | None = None, in_fp32: bool = False) -> Result:
        return replace(self._replayer, dtype=torch.float32 if in_fp32 else None).run(micro_batch, mode)

    def record_failure(self, flow: Flow) -> bool:
        result = self._run(self._failing, flow)
        if result.failure is not None and result.failure.part == "gradient":
            self._loss = result.loss
        return result.failure is not None

    def record_healthy(self, healthy: Sequence[MicroBatch], culprit: Op) -> Flow | None:
        """Return the flow of the latest that is still finite and runs the culprit's line."""
        usual = None
        for micro_batch in reversed(healthy):
            flow = None if usual else Flow()
            if (result := self._run(micro_batch, flow)).failure is None:
                self._healthy[micro_batch] = result
                self._sizes.append(_size(result))
                if flow is not None and (culprit.numpy_error or any(op.line == culprit.line for op in flow.ops)):
                    usual = flow
            else:
                self._failing_now.append(micro_batch)
        self._can_compare, self._usual_peak = usual is not None, _peak(usual) if usual else math.inf
        return usual

    @property
    def loss_is_finite(self) -> bool:
        return math.isfinite(self._loss)

    def can_judge(self, candidate: Candidate) -> bool:
        """Unless a healthy batch runs the line, only an exact edit is trusted, or one that leaves the loss alone."""
        return self._can_compare or candidate.kind != "bound" or self.loss_is_finite

    def judge(self, candidate: Candidate) -> Verdict:
        try:
            return self._judge(candidate)
        except Exception:  # The table is blind to types and shapes, so many an edit cannot run.
            return Verdict(False)

    def _run_edited(self, candidate: Candidate, micro_batch: MicroBatch, in_fp32: bool = False) -> Result:
        with candidate.file.swapped(candidate.text):
            return self._run(micro_batch, in_fp32=in_fp32)

    def _judge(self, candidate: Candidate) -> Verdict:
        step = self._run_edited(candidate, self._failing)
        size = _size(step)
        if step.failure is not None or not step.gradient_norms or not math.isfinite(size.gradient_norm):
            return Verdict(False)
        may_move = _tolerance(candidate)
        if candidate.kind == "bound":  # It moves the value at the edge, if only a little.
            may_move *= 100 if self._can_compare else 10
        if abs(step.loss - self._loss) > may_move * max(
            abs(self._loss), _upper(self._sizes).loss if self._sizes else 0
        ):
            return Verdict(False, f"changes its loss from {self._loss:.4g} to {step.loss:.4g}")
        if candidate.kind == "bound" and self._can_compare and not candidate.follows_exp:  # That only lowers them.
            with candidate.file.swapped(candidate.text):
                self._run(self._failing, flow := Flow())
            if (peak := _peak(flow)) > _PEAK_FACTOR * self._usual_peak:
                usually = wording.number(self._usual_peak)
                return Verdict(False, f"gives values of {wording.number(peak)}, against a usual {usually}")
        if not self._healthy and not size.gradient_norm:
            return Verdict(False, "leaves no gradient")
        if not self._sizes:
            return self._judge_first_step(candidate, size)

        usual = _upper(self._sizes)
        if candidate.kind == "rewrite" and not _is_ordinary(candidate, size, usual):
            cured = [self._run_edited(candidate, micro_batch) for micro_batch in self._failing_now]
            usual = _upper([usual, *(_size(result) for result in cured if result.failure is None)])
        against = f"against a usual {wording.number(usual.loss)} and {wording.number(usual.gradient_norm)}"
        if not _is_ordinary(candidate, size, usual):
            return Verdict(False, f"gives {size}, {against}")
        if not self._healthy:
            return Verdict(True, f"the step is finite, with {size} {against}; {self._why_trusted()}")
        change = self._largest_change(candidate, usual)
        if change > _tolerance(candidate):
            by = f"by {100 * change:.2g}%" if change < 1 else "altogether"
            return Verdict(False, f"changes the loss or gradients of a healthy batch {by}")
        count = "1 healthy batch" if len(self._healthy) == 1 else f"{len(self._healthy)} healthy batches"
        by = f"{100 * change:.2g}%" if change >= 1e-5 else "less than 0.001%"
        how = f"they change by {by}" if change else "nothing changes"
        return Verdict(True, f"the step is finite, with {size} {against}; on {count} {how}")

    def _judge_first_step(self, candidate: Candidate, size: Size) -> Verdict:
        """Exponents that are out of range from the start come from a bug that a stable form would hide."""
        if candidate.follows_exp and abs(size.loss) > _LARGEST_FIRST_LOSS and not self.loss_is_finite:
            return Verdict(False, f"gives {size}, and no step has been healthy")
        return Verdict(True, f"the step is finite, with {size}; {self._why_trusted()}")

    def _why_trusted(self) -> str:
        why = "the loss stays the same" if self.loss_is_finite else "the edit is exact"
        return f"no batch is healthy to compare with, but {why}"

    def _largest_change(self, candidate: Candidate, usual: Size) -> float:
        """Where half precision rounds two forms of one function apart, they are compared in fp32."""
        largest = 0.0
        for micro_batch, before in self._healthy.items():
            change = _change(before, self._run_edited(candidate, micro_batch), usual)
            if _tolerance(candidate) < change < math.inf and candidate.kind == "rewrite":
                wide = self._run(micro_batch, in_fp32=True)
                change = _change(wide, self._run_edited(candidate, micro_batch, in_fp32=True), usual)
            if (largest := max(largest, change)) > _tolerance(candidate):
                break
        return largest


def _peak(flow: Flow) -> float:
    """A value at its dtype's limit is a mask."""
    floats = [op.result for op in flow.ops if op.result.dtype.is_floating_point]
    return max((each.peak for each in floats if each.peak < torch.finfo(each.dtype).max / 2), default=0.0)


def _is_ordinary(candidate: Candidate, size: Size, usual: Size) -> bool:
    factor = _TRUE_LOSS_FACTOR if candidate.kind == "rewrite" else _LOSS_FACTOR
    return abs(size.loss) <= factor * usual.loss and size.gradient_norm <= _NORM_FACTOR * usual.gradient_norm


def _tolerance(candidate: Candidate) -> float:
    return _OTHER_ROUNDING if candidate.kind in ("rewrite", "fp32") else _ROUNDING


def _change(before: Result, after: Result, usual: Size) -> float:
    if before.failure is not None or after.failure is not None:
        return math.inf
    moved = math.dist(before.gradient_norms, after.gradient_norms)
    return max(abs(after.loss - before.loss) / (usual.loss or 1), moved / (usual.gradient_norm or 1))
