"""Gathers what is wrong besides a step's reading: in the training state, the batch and the size of the weights."""

from collections.abc import Sequence

from lightning_nanguard.core.trouble import NonFiniteState, Reading, Trouble, Verdict
from lightning_nanguard.measure.meter import Meter
from lightning_nanguard.measure.state_check import StateCheck
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.micro_batches import MicroBatch, Recorder


class TroubleFinder:
    """All ranks call each method together, and get the same answer."""

    def __init__(self, loop: Loop, meter: Meter, recorder: Recorder) -> None:
        self._ranks, self._console, self._meter, self._recorder = loop.ranks, loop.console, meter, recorder
        self.state_check = StateCheck(loop.state, loop.ranks, loop.console)

    def after(self, reading: Reading, micro_batches: Sequence[MicroBatch], is_first: bool = False) -> Trouble:
        """`is_first` says that no step has been applied. A fault then shows that Inf in a weight is no mask."""
        fields = self._bad_fields(micro_batches) if reading.verdict in (Verdict.FAULT, Verdict.HARMLESS) else ()
        if reading.verdict is Verdict.HARMLESS:  # Most steps of a run may be like this one, so it has to be cheap.
            return Trouble(reading=reading, bad_fields=fields)
        strict = is_first and reading.verdict is Verdict.FAULT and not fields
        state = self.state_check.find(strict)
        at_start = strict and state is not None and self.state_check.find() is None
        return Trouble(
            reading=reading, state=state, at_start=at_start, bad_fields=fields, weight_growth=self._growth(state)
        )

    def between_steps(self) -> Trouble:
        state = self.state_check.find()
        return Trouble(state=state, weight_growth=self._growth(state))

    def _growth(self, state: NonFiniteState | None) -> str:
        return self._meter.weight_norms.sudden_growth() if state is None else ""

    def _bad_fields(self, micro_batches: Sequence[MicroBatch]) -> tuple[str, ...]:
        mine: list[str] = []
        with self._console.attempt("look into a batch"):
            mine = self._recorder.nonfinite_fields(micro_batches)
        return tuple(dict.fromkeys(name for names in self._ranks.gather(mine) for name in names))
