"""Which non-finite gradients the user's clipping or optimizer makes harmless, after the guard's check."""

import math

from lightning_nanguard.core.trouble import Reading


class Cleaning:
    """Code that cleans one gradient may leave another alone, and code that cleans Inf may leave NaN."""

    def __init__(self) -> None:
        self._tried: set[tuple[str, bool]] = set()
        self._cleaned: set[tuple[str, bool]] = set()

    def covers(self, reading: Reading) -> bool:
        return reading.only_gradients_are_bad and _kinds(reading) <= self._cleaned

    def is_untried(self, reading: Reading) -> bool:
        return reading.only_gradients_are_bad and not _kinds(reading) <= self._tried

    def note(self, reading: Reading, was_cleaned: bool) -> None:
        self._tried |= _kinds(reading)
        if was_cleaned:
            self._cleaned |= _kinds(reading)


def _kinds(reading: Reading) -> set[tuple[str, bool]]:
    return {(name, math.isnan(reading.grad_norm)) for name in reading.gradients}
