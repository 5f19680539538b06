"""Spares faults that keep having the same cause most of their replays."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from lightning_nanguard.core.records import Cause, is_same

_REPLAYS_BEFORE_BACKOFF = 3
_SYMPTOMS_KEPT = 200


@dataclass
class _Streak:
    cause: Cause
    confirmations: int = 0
    wait: int = 0


class Repeats:
    """A symptom is what a fault looks like without a replay. The more often it had one cause, the rarer the next."""

    def __init__(self, is_known: Callable[[Cause], object]) -> None:
        self._is_known = is_known
        self._streaks: dict[Hashable, _Streak] = {}

    def presume(self, symptom: Hashable) -> Cause | None:
        """The cause to take on trust, or `None` if it is time for a replay."""
        streak = self._streaks.get(symptom)
        if streak is None or not streak.wait or not self._is_known(streak.cause):
            return None
        streak.wait -= 1
        return streak.cause

    def note(self, symptom: Hashable, cause: Cause) -> None:
        streak = self._streaks.get(symptom)
        if streak is not None and is_same(streak.cause, cause) and self._is_known(cause):
            streak.confirmations += 1
            streak.wait = int(2 ** (streak.confirmations - _REPLAYS_BEFORE_BACKOFF))
            return
        self._streaks[symptom] = _Streak(cause)
        if len(self._streaks) > _SYMPTOMS_KEPT:
            del self._streaks[next(iter(self._streaks))]
