"""Asks the run's one question: have the present weights lost what a snapshot had?"""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from lightning_nanguard.core.restore_points import BATCHES_REPLAYED, Answer, RestorePoint
from lightning_nanguard.engine.stages import Stages


class Question:
    """All ranks call each method together, and get the same answer."""

    def __init__(self, stages: Stages) -> None:
        self._policy, self._meter = stages.policy, stages.meter
        self._trials, self._snapshots = stages.diagnoser.trials, stages.snapshots
        self.last: Answer | None = None
        """The answer for the present weights, if there is one. An update makes it stale."""

    def ask(self, state_is_finite: bool = True) -> Answer:
        levels, points = self._policy.state.levels, self._snapshots.points
        self._trials.start_clock()
        if not state_is_finite and len(points.kept) <= 1:
            return Answer(True, next(iter(points.kept), None))
        present = self._replay(None) if state_is_finite else math.inf
        if present is not None and not levels.lost_for and not self._looks_lost(present):
            self.last = Answer(False, present_loss=present)
        else:
            self.last = points.ask(levels, partial(self._replay, whole=present == math.inf), present)
        # A replay at which the snapshots fail too says little: a target network may have followed the weights.
        cannot_tell = self.last.is_lost is None or (present == math.inf and not self.last.is_lost)
        if cannot_tell and self._meter.weight_norms.sudden_growth():
            self.last = replace(self.last, is_lost=None, has_grown=True)
        return self.last

    def suspect(self) -> Answer:
        """For a report, which must not blame a sample for what the weights do. One batch can clear them."""
        if self.last is None:
            present = self._replay(None, batches=1)
            if present is not None and self._looks_lost(present):
                return self.ask()
            self.last = Answer(None) if present is None else Answer(False, present_loss=present)
        return self.last

    def _looks_lost(self, loss: float) -> bool:
        return loss == math.inf or (self._policy.follows_loss and self._policy.state.levels.is_lost(loss))

    def _replay(self, point: RestorePoint | None, whole: bool = False, batches: int = BATCHES_REPLAYED) -> float | None:
        """Where the present state fails outright, its buffers may be why. Then the `whole` snapshot is tried."""
        loss = self._trials.try_weights(self._snapshots.swapped_in(point, whole) if point else nullcontext(), batches)
        return 0.0 if not self._policy.follows_loss and loss is not None and loss < math.inf else loss
