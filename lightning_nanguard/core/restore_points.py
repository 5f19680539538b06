"""Which snapshot makes room, which is the best, and whether the present weights have lost what that had."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_nanguard.core.levels import LOSS_WINDOW, Levels

BATCHES_REPLAYED = 5
_AS_GOOD = 0.05


@dataclass(eq=False)
class RestorePoint:
    """What is known about a snapshot."""

    step: int
    """On the loggers' axis: the first step that is not in the snapshot."""
    updates: int
    """How many updates led here, without those that were rolled back."""
    levels: Levels = field(default_factory=Levels)
    losses: list[float] = field(default_factory=list)
    """Of the first steps that were applied to it."""

    @property
    def level(self) -> float:
        return statistics.median_low(self.losses) if self.losses else math.inf


Replay = Callable[[RestorePoint | None], float | None]
"""The loss on a few recent batches with a snapshot's weights or, given `None`, with the present ones.

It is Inf if their steps would be skipped, and `None` if there can be no replay.
"""


@dataclass(frozen=True)
class Answer:
    is_lost: bool | None
    """`None` if there could be no replay, or if all of them fail just after the weights have grown."""
    best: RestorePoint | None = None
    present_loss: float = math.nan
    best_loss: float = math.nan
    has_grown: bool = False
    """Where replays cannot tell, whether the weights have just grown tenfold."""


class RestorePoints:
    """The snapshots, oldest first."""

    def __init__(self) -> None:
        self.kept: list[RestorePoint] = []
        self.updates = 0
        """How many led to the present weights."""

    def add(self, step: int, levels: Levels) -> RestorePoint:
        self.kept.append(RestorePoint(step, self.updates, levels.copy()))
        return self.kept[-1]

    def count_update(self, loss: float) -> None:
        self.updates += 1
        if self.kept and math.isfinite(loss) and self.updates - (newest := self.kept[-1]).updates <= LOSS_WINDOW:
            newest.losses.append(loss)

    def evict(self) -> RestorePoint:
        """Drop the oldest, but spare the one with the lowest level."""
        spared = min(reversed(self.kept), key=lambda point: point.level)
        point = next((point for point in self.kept if point is not spared), spared)
        self.kept.remove(point)
        return point

    def lowest(self, levels: Levels) -> RestorePoint | None:
        """The newest within a spread of the lowest level. If that looks lost too, only the start is any good."""
        lowest = min((point.level for point in self.kept), default=math.inf)
        if lowest < math.inf and not levels.is_lost(lowest):
            return [point for point in self.kept if point.level <= lowest + levels.spread][-1]
        return next((point for point in self.kept if not point.updates and not point.levels.lost_for), None)

    def forget_levels(self) -> None:
        """The task has changed, so earlier losses are no match for those to come."""
        for point in self.kept:
            point.losses.clear()

    def go_back(self, point: RestorePoint) -> int:
        """Drop the later snapshots, and return how many updates that undoes."""
        del self.kept[self.kept.index(point) + 1 :]
        undone, self.updates = self.updates - point.updates, point.updates
        return undone

    def ask(self, levels: Levels, replay: Replay, present: float | None) -> Answer:
        """Have the present weights, whose replay gave `present`, lost what a snapshot had?

        The best is the newest within 5% of the lowest loss or, without a replay, whose level does not look lost.
        """
        losses = {} if present is None else {point: replay(point) for point in self.kept}
        passed = {point: loss for point, loss in losses.items() if loss is not None and loss < math.inf}
        if present is not None and passed:
            lowest = min(passed.values())
            as_good = [point for point, loss in passed.items() if loss <= lowest + _AS_GOOD * abs(lowest)]
            has_died = levels.has_died(present)  # Then the newer ones are on their way there.
            best = as_good[0 if has_died else -1]
            return Answer(has_died or levels.is_lost(present, lowest), best, present, passed[best])
        lowest = min((point.level for point in self.kept), default=math.inf)
        usable = [point for point in self.kept if point.losses and not levels.is_lost(point.level, lowest)]
        if lowest == math.inf:  # The loop shows no loss.
            usable = [point for point in self.kept if self.updates - point.updates >= LOSS_WINDOW]
        newest = next(reversed(usable or self.kept[:1]), None)
        if present is not None and losses and None not in losses.values():  # The snapshots fail too.
            return Answer(False, newest, present)
        return Answer(None if self.updates > (newest.updates if newest else 0) else False, newest)
