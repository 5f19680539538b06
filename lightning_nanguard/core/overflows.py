"""Tells the scaler's routine overflows from gradients that are not finite at any scale."""

from collections.abc import Callable

from lightning_nanguard.core.trouble import Reading, Verdict

FailsAt = Callable[[float], bool | None]
"""Replays the step at a loss scale. It returns `None` if there can be no replay."""

_LEAST_DROP = 1024


def no_replay(scale: float) -> None:
    return None


class Overflows:
    """An overflow is routine only if a smaller scale would cure it.

    Those of the first descent, and the first after the scale has grown, are taken on trust down to a scale of 1.
    """

    def __init__(self, floor: float) -> None:
        self._floor = floor
        self._is_descending = True
        self._has_grown = False
        self._follows_fault = False
        self._last_scale: float | None = None
        self.scale_before_trust: float | None = None
        """The scale before the overflows that were just taken on trust."""

    def classify(self, reading: Reading, fails_at: FailsAt) -> Verdict:
        """For a step of which only the gradients are not finite. It notes the scale at which a replay failed."""
        scale = reading.scale
        assert scale is not None
        if scale > 1 and (self._is_descending or self._has_grown or scale > (self._last_scale or scale)):
            self.scale_before_trust = self.scale_before_trust or scale
            return Verdict.OVERFLOW
        # Some runs settle far below 1, so faults in a row are tried at the lowest scale that the run may have.
        smaller = min(1, scale, self._floor if self._follows_fault else max(scale / _LEAST_DROP, self._floor))
        if (fails := fails_at(smaller)) is None:
            return reading.verdict
        if fails:
            reading.failed_at_scale = smaller
            return Verdict.FAULT
        self.scale_before_trust = None
        return Verdict.OVERFLOW if scale > 1 or fails_at(scale) else Verdict.FAULT

    def observe(self, reading: Reading) -> None:
        if reading.scale is None:
            return
        self._has_grown |= reading.scale > (self._last_scale or reading.scale)
        self._last_scale, self._follows_fault = reading.scale, reading.failed_at_scale is not None
        if reading.verdict is Verdict.OVERFLOW:
            self._has_grown = False
        elif not reading.bad_loss:
            if self._follows_fault:  # The scale has been put back, which is no growth.
                self._last_scale, self._has_grown = self.scale_before_trust or reading.scale, False
            self._is_descending, self.scale_before_trust = False, None
