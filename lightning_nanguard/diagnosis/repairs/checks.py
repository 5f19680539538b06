"""Decides by replay whether an edit may be offered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.repairs.candidates import Candidate
from lightning_nanguard.diagnosis.repairs.flow import Flow
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Result, Variation
from lightning_nanguard.runtime.micro_batches import MicroBatch

_LOSS_FACTOR, _NORM_FACTOR = 10, 5
"""An ordinary step has at most this many times the largest loss and gradient norm of the healthy batches."""
_ROUNDING = 1e-4
_OTHER_ROUNDING = 2e-2
"""A stable form or a wider dtype is the same function, but near the failure the old form has lost most digits."""
_LARGEST_FIRST_LOSS = 30


@dataclass(frozen=True)
class Verdict:
    passes: bool
    measured: str = ""
    """Empty if the step still fails."""


def _norm(result: Result) -> float:
    return math.hypot(*result.gradient_norms)


class Checks:
    """Compares edited code with the code as it is, on the failing batch and on healthy ones, at the present weights."""

    def __init__(self, replayer: Replayer, failing: MicroBatch, usual: Variation, deadline: Deadline) -> None:
        self._replayer, self._failing, self._usual, self._deadline = replayer, failing, usual, deadline
        self._loss = math.nan
        self._healthy: list[tuple[MicroBatch, Result]] = []
        self._was_ever_healthy = False
        self.suspects_scale = False
        """Whether an `exp` is involved, so that a large loss points to a missing normalization."""

    def _run(self, micro_batch: MicroBatch, mode: ReplayMode | None = None) -> Result:
        return self._replayer.run(micro_batch, mode or ReplayMode(self._deadline), self._usual)

    def record_failure(self, flow: Flow) -> bool:
        result = self._run(self._failing, flow)
        if result.failure is not None and result.failure.part == "gradient":
            self._loss = result.loss
        return result.failure is not None

    def record_healthy(self, healthy: Sequence[MicroBatch]) -> Flow | None:
        """Return the flow of the latest that is still finite."""
        usual = None
        self._was_ever_healthy = bool(healthy)
        for micro_batch in reversed(healthy):
            flow = None if usual else Flow(self._deadline)
            if (result := self._run(micro_batch, flow)).failure is None:
                self._healthy.append((micro_batch, result))
                usual = usual or flow
        return usual

    def can_judge(self, candidate: Candidate) -> bool:
        """Without a healthy batch, only an exact edit can be trusted, or one that is seen to leave the loss alone."""
        return bool(self._healthy) or candidate.kind != "bound" or math.isfinite(self._loss)

    def judge(self, candidate: Candidate) -> Verdict:
        try:
            with candidate.file.swapped(candidate.text):
                return self._judge(candidate)
        except MemoryError:
            raise
        except Exception:  # The table is blind to types and shapes, so many an edit cannot run.
            return Verdict(False)

    def _judge(self, candidate: Candidate) -> Verdict:
        step = self._run(self._failing)
        if step.failure is not None or not step.gradient_norms or not math.isfinite(_norm(step)):
            return Verdict(False)
        size = f"loss {wording.number(step.loss)} and gradient norm {wording.number(_norm(step))}"
        is_same_form = candidate.kind in ("bound", "mask")
        may_move = 10 * _ROUNDING if is_same_form and not self._healthy else _OTHER_ROUNDING
        if abs(step.loss - self._loss) > may_move * abs(self._loss) + _ROUNDING:
            return Verdict(False, f"changes the step's loss from {self._loss:.4g} to {step.loss:.4g}")
        if not self._healthy:
            return self._judge_alone(step, size)

        loss = max(abs(result.loss) for _, result in self._healthy)
        norm = max(_norm(result) for _, result in self._healthy)
        usual = f"{wording.number(loss)} and {wording.number(norm)} at most on healthy batches"
        if abs(step.loss) > _LOSS_FACTOR * loss or _norm(step) > _NORM_FACTOR * norm:
            return Verdict(False, f"gives {size}, against {usual}")
        change = 0.0
        for micro_batch, before in self._healthy:
            if (after := self._run(micro_batch)).failure is not None:
                return Verdict(False, "makes a healthy batch fail")
            moved = math.dist(before.gradient_norms, after.gradient_norms)
            change = max(change, abs(after.loss - before.loss) / (loss or 1), moved / (norm or 1))
            if change > (_ROUNDING if is_same_form else _OTHER_ROUNDING):
                return Verdict(False, f"changes a healthy batch's loss or gradients by {100 * change:.2g}%")
        count = "1 healthy batch" if len(self._healthy) == 1 else f"{len(self._healthy)} healthy batches"
        how = f"move by {change:.0e} of their size" if change else "stay the same"
        return Verdict(
            True, f"the step is finite, with {size} (usual: up to {usual.partition(' at')[0]}); on {count} they {how}"
        )

    def _judge_alone(self, step: Result, size: str) -> Verdict:
        if not _norm(step):
            return Verdict(False, "leaves no gradient")
        is_large = abs(step.loss) > _LARGEST_FIRST_LOSS and not math.isfinite(self._loss)
        if is_large and self.suspects_scale and not self._was_ever_healthy:
            return Verdict(False, f"gives {size}, and no batch has been healthy")
        why = "its loss stays the same" if math.isfinite(self._loss) else "the edit is exact"
        return Verdict(True, f"the step is finite, with {size}; there is no healthy batch to compare with, but {why}")
