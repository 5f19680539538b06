"""Which snapshots can be trusted, which one makes room, and which to go back to."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

_STEPS_TO_VERIFY = 20
_WORTH_A_TRIAL = 2 * _STEPS_TO_VERIFY
"""A snapshot that is not verified yet is considered only if it saves more updates than this."""
_FACTOR, _RIVALS_FACTOR = 3, 10
"""A loss within this of another is about as good. One that has a rival goes up whenever the other goes down."""
_BLOW_UP = {5: 6, 1: 20}
"""The factor over the median of so many first losses. A linear warm-up of the loss stays under both."""


@dataclass(eq=False)
class RestorePoint:
    """What is known about a snapshot."""

    step: int
    """On the loggers' axis: the first step that is not in the snapshot."""
    updates: int
    """How many updates led here, without those that were rolled back."""
    verified: bool
    """Whether healthy steps have followed it. Until then it may hold damage that has not shown yet."""
    is_extra: bool = False
    """Whether it was taken ahead of a huge update, and so ahead of any spike that this set off."""
    level: float | None = None
    """The median loss of the steps that verified it."""


@dataclass(frozen=True)
class Trial:
    """A replay of batches that were healthy, with the present weights or a snapshot's."""

    losses: tuple[float, ...]
    """Inf where the loss or a gradient was not finite."""

    @property
    def loss(self) -> float:
        return statistics.median_low(self.losses)

    @property
    def passed(self) -> bool:
        return max(self.losses) < math.inf


class Trials(Protocol):
    def __call__(self, point: RestorePoint | None, on_fault: bool = False) -> Trial | None:
        """Try a snapshot or, given `None`, the present weights. Return `None` if there can be no replay.

        `on_fault` replays the step that has just failed instead.
        """


def no_trials(point: RestorePoint | None, on_fault: bool = False) -> None:
    return None


FindRival = Callable[[], bool | None]
"""Says whether the first loss depends on the weights of several optimizers, or `None` if no replay can tell."""


class RestorePoints:
    """Oldest first. The run counts as well while its loss is about as good as its best level so far."""

    def __init__(self, every: int) -> None:
        self._to_verify = min(_STEPS_TO_VERIFY, every)
        self._worth_an_extra = max(_WORTH_A_TRIAL, every // 3)
        self._losses: deque[float] = deque(maxlen=_STEPS_TO_VERIFY)
        self._first_level: float | None = None
        self._best_level = self._earliest_loss = math.inf
        self._factor = _FACTOR
        self._may_have_rival = self._has_spared_start = False
        self.kept: list[RestorePoint] = []
        self.updates = 0
        """How many led to the present weights."""
        self.given_up: RestorePoint | None = None
        """One that was restored before a repeat went further back. A halt may still want it."""
        self.last_restored: RestorePoint | None = None

    @property
    def held(self) -> list[RestorePoint]:
        """All that take up memory."""
        return [*self.kept, self.given_up] if self.given_up else self.kept

    def add(self, step: int, verified: bool, is_extra: bool = False) -> RestorePoint:
        self.kept.append(RestorePoint(step, self.updates, verified, is_extra))
        return self.kept[-1]

    def count_empty_update(self) -> None:
        """Wrecked weights can give a step without gradients too, so it verifies no snapshot."""
        self.updates += 1

    def count_update(self, loss: float, steady: bool, has_other_losses: bool = False) -> None:
        """`steady` says that its loss and gradient norm were no outliers, or that they have been high for long."""
        if not steady and self._first_level is None:  # Or a rise would pass for the level at which the run was well.
            self._note_levels()
        self.updates += 1
        self._may_have_rival |= has_other_losses
        if math.isfinite(loss):
            self._losses.append(loss)
        newest = self.kept[-1] if self.kept else None
        if steady and newest and newest.level is None and self.updates - newest.updates >= self._to_verify:
            for point in self.kept:
                point.verified = True
            self._note_levels()

    def _note_levels(self) -> None:
        for point in self.kept:
            if point.verified and point.level is None and self._losses:
                point.level = self._starting_level() if self._first_level is None else statistics.median(self._losses)
                self._first_level = point.level if self._first_level is None else self._first_level
                self._best_level = min(self._best_level, point.level)

    def _starting_level(self) -> float:
        """The first updates may blow the loss up. Then only the loss before them tells how good the start was."""
        losses = list(self._losses)
        later = min(losses[len(losses) // 2 :])
        self._earliest_loss = min(statistics.median(losses[:count]) or math.inf for count in _BLOW_UP)
        for count, factor in _BLOW_UP.items():
            if (early := statistics.median(losses[:count])) != 0 and later > max(factor * abs(early), 1):
                return early
        return statistics.median(losses)

    def allow_for_rival(self, find_rival: FindRival) -> None:
        """Call this before comparing snapshots. Where a replay cannot tell, one of several losses has a rival."""
        if self._may_have_rival:
            self._factor = _FACTOR if find_rival() is False else _RIVALS_FACTOR

    @property
    def _start(self) -> RestorePoint | None:
        """The snapshot of the weights that the fit began with."""
        return self.kept[0] if self.kept and not self.kept[0].updates else None

    @property
    def _start_may_be_best(self) -> bool:
        """The run has never been near its first losses again. Only a trial can tell if those were luck."""
        return self._earliest_loss + (self._factor - 1) * abs(self._earliest_loss) < self._best_level

    @property
    def has_much_to_lose(self) -> bool:
        """Whether a snapshot out of turn could pay. That leaves room for two of them between the regular ones."""
        return bool(self.kept) and self.updates - self.kept[-1].updates > self._worth_an_extra

    def is_about_as_good(self, loss: float, other: float, factor: float | None = None) -> bool:
        """A loss near 0 may bounce by any factor, so the margin is at least a fifth of the starting level."""
        return loss <= other + ((factor or self._factor) - 1) * max(abs(other), abs(self._first_level or 0) / 10)

    def is_far_better(self, trial: Trial, other: Trial, factor: float | None = None) -> bool:
        """On every batch: after a change of task, a snapshot is still better on the older ones."""
        if not trial.passed:
            return min(trial.losses) < math.inf and min(other.losses) == math.inf
        pairs = zip(other.losses, trial.losses, strict=False)
        return not other.passed or not any(self.is_about_as_good(*pair, factor) for pair in pairs)

    def is_well(self, loss: float) -> bool:
        return self.is_about_as_good(loss, self._best_level)

    @property
    def is_well_now(self) -> bool:
        """This is asked in a healthy run, which is not replayed to look for a rival."""
        factor = _RIVALS_FACTOR if self._may_have_rival else _FACTOR
        return not self._losses or self.is_about_as_good(statistics.median(self._losses), self._best_level, factor)

    def _good(self) -> list[RestorePoint]:
        verified = [point for point in self.kept if point.verified]
        return [point for point in verified if point.level is None or self.is_well(point.level)] or verified[:1]

    def evict(self) -> RestorePoint:
        """Drop the oldest, but spare the last good one and, after that, the last good one of a new task.

        A start that may be the best takes the place of an older one that is verified.
        """
        if (given_up := self.given_up) is not None:
            self.given_up = None
            return given_up
        good = self._good()[-1:]
        later = self.kept[self.kept.index(good[0]) + 1 :] if good else []
        levels = {point: point.level for point in later if point.level is not None}
        best_since = [point for point, level in levels.items() if self.is_about_as_good(level, min(levels.values()))]
        start = self._start if self._start_may_be_best else None
        point = min(self.kept, key=lambda p: (p in good, p in best_since[-1:], not p.verified, p is start))
        self._has_spared_start = start not in (None, point, *good)
        self.kept.remove(point)
        return point

    def distrust(self, since_step: int) -> None:
        """Drop what was taken during a spike and could pass for good, but for the oldest."""
        high = [point for point in self.kept if point.level is not None and not self.is_well(point.level)]
        self.kept[1:] = [each for each in self.kept[1:] if each.step <= since_step or each.is_extra or each in high]

    def choose(self, trials: Trials, before: RestorePoint | None = None) -> RestorePoint | None:
        """The newest snapshot from when the run was well and, if there is one, older than `before`.

        The loss may have risen for a good reason, so a trial on the same batches overrules the recorded levels.
        """
        candidates = [point for point in self.kept if point.verified]
        if not candidates:
            return None
        if before is not None:
            candidates = [point for point in candidates if point.updates < before.updates] or candidates[:1]
        elif self.kept[-1].updates - candidates[-1].updates > _WORTH_A_TRIAL:
            candidates.append(self.kept[-1])
        losses = {}
        for point in reversed(candidates):
            if (trial := trials(point)) is not None and trial.passed:
                if self.is_well(trial.loss) and not self._start_does_far_better(trial, trials):
                    return point
                losses[point] = trial.loss
        if losses:
            return next(point for point, loss in losses.items() if self.is_about_as_good(loss, min(losses.values())))
        return ([point for point in candidates if point in self._good()] or candidates[:1])[-1]

    def _start_does_far_better(self, trial: Trial, trials: Trials) -> bool:
        """No level shows what the first updates did to the weights."""
        start = trials(self._start) if self._start else None
        return start is not None and self.is_far_better(start, trial)

    def choose_for_halt(self, trials: Trials) -> RestorePoint | None:
        best, other = self.choose(trials), self.given_up
        if best is None or other is None or other.updates <= best.updates:
            return best
        ours, theirs = trials(best), trials(other)
        if ours is None or theirs is None:
            return other
        return other if theirs.passed and self.is_about_as_good(theirs.loss, ours.loss) else best

    def go_back(self, point: RestorePoint) -> int:
        """Return how many updates that undoes."""
        if point is self.given_up:
            self.kept.append(point)
            self.given_up = None
        end = self.kept.index(point) + 1
        if self.last_restored in self.kept[end:]:
            self.given_up = self.given_up or self.last_restored
        self.last_restored = point
        del self.kept[end:]
        if self._has_spared_start and self._start not in (None, point):  # It was no better, and is too far back.
            del self.kept[0]
        undone, self.updates, point.verified = self.updates - point.updates, point.updates, True
        self._losses.clear()
        return undone
