"""Spares faults that keep having the same cause most of their replays."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from lightning_nanguard.core.records import Cause, is_same

_TRIES_BEFORE_BACKOFF = 3
_SYMPTOMS_KEPT = 200


@dataclass
class Backoff:
    """The more often some work has shown nothing new, the longer it is left out."""

    _in_vain: int = 0
    _wait: int = 0

    def skips(self) -> bool:
        """Whether to leave it out this time."""
        self._wait -= 1
        return self._wait >= 0

    def note_in_vain(self) -> None:
        self._in_vain += 1
        self._wait = int(2 ** (self._in_vain - _TRIES_BEFORE_BACKOFF))


class Repeats:
    """A symptom is what a fault looks like without a replay. The more often it had one cause, the rarer the next."""

    def __init__(self, is_known: Callable[[Cause], object]) -> None:
        self._is_known = is_known
        self._streaks: dict[Hashable, tuple[Cause, Backoff]] = {}

    def presume(self, symptom: Hashable) -> Cause | None:
        """The cause to take on trust, or `None` if it is time for a replay."""
        cause, backoff = self._streaks.get(symptom, (None, Backoff()))
        return cause if cause is not None and self._is_known(cause) and backoff.skips() else None

    def note(self, symptom: Hashable, cause: Cause) -> None:
        earlier, backoff = self._streaks.get(symptom, (None, Backoff()))
        if earlier is not None and is_same(earlier, cause) and self._is_known(cause):
            backoff.note_in_vain()
        else:
            self._streaks[symptom] = cause, Backoff()
        if len(self._streaks) > _SYMPTOMS_KEPT:
            del self._streaks[next(iter(self._streaks))]
