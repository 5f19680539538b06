"""Spares faults that keep having the same cause most of their replays."""

from collections.abc import Hashable
from dataclasses import dataclass

from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Cause

_REPLAYS_BEFORE_BACKOFF = 3
_SYMPTOMS_KEPT = 200


@dataclass
class _Streak:
    cause: Cause
    confirmations: int = 0
    wait: int = 0


class Repeats:
    """A symptom is what a fault looks like without a replay. The more often it had one cause, the rarer the next."""

    def __init__(self, history: RunHistory) -> None:
        self._history = history
        self._streaks: dict[Hashable, _Streak] = {}

    def presume(self, symptom: Hashable) -> Cause | None:
        """The cause to take on trust, or `None` if it is time for a replay."""
        streak = self._streaks.get(symptom)
        if streak is None or not streak.wait or not self._history.find(streak.cause):
            return None
        streak.wait -= 1
        return streak.cause

    def note(self, symptom: Hashable, cause: Cause) -> None:
        streak, incident = self._streaks.get(symptom), self._history.find(cause)
        if streak is not None and incident is not None and incident is self._history.find(streak.cause):
            streak.confirmations += 1
            streak.wait = int(2 ** (streak.confirmations - _REPLAYS_BEFORE_BACKOFF))
            return
        self._streaks[symptom] = _Streak(cause)
        if len(self._streaks) > _SYMPTOMS_KEPT:
            del self._streaks[next(iter(self._streaks))]
