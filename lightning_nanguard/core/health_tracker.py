"""Keeps a run's `Health` up to date, step by step."""

import math

from lightning_nanguard.core.health import WINDOW, Health
from lightning_nanguard.core.trend import Trend
from lightning_nanguard.core.trouble import Verdict

_BLOW_UP = 1e4
_STEPS_TO_RISE = 3
_STEPS_TO_SETTLE = 5


class HealthTracker:
    """A `Trend` takes any level for usual in time. Here the loss is high until it is back under the old limit."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._start_trend()

    def _start_trend(self) -> None:
        self._trend, self._restore = Trend("loss", floor=1.0), self._health.last_restore
        self._over = self._under = 0

    def add(self, step: int, verdict: Verdict, skipped: bool, loss: float) -> bool:
        """Return whether the loss has just turned out to be high."""
        health = self._health
        health.last_step = step
        if verdict is Verdict.IDLE:
            return False
        health.skips_in_a_row = health.skips_in_a_row + 1 if skipped else 0
        health.faults_in_a_row = health.faults_in_a_row + 1 if verdict is Verdict.FAULT else 0
        if verdict is Verdict.FAULT:
            health.note_trouble(step)
            health.recent_faults = _with(health.recent_faults, step)
        elif verdict is Verdict.OVERFLOW:
            health.recent_overflows = _with(health.recent_overflows, step)
        elif verdict is Verdict.HARMLESS:
            health.harmless += 1
            health.note_first_trouble(step)
        return math.isfinite(loss) and self._add_loss(step, loss)

    def finish(self) -> None:
        """No step is left to show whether the last losses, if they were high, would have come down again."""
        if self._over and self._health.last_restore == self._restore:
            self._health.note_spike(self._health.last_step)

    def _add_loss(self, step: int, loss: float) -> bool:
        health = self._health
        if health.last_restore != self._restore:
            self._start_trend()
        if health.high_loss:
            since, limit, _ = health.high_loss
            self._under = 0 if loss > limit else self._under + 1
            if loss > limit:
                health.high_loss = since, limit, loss
            elif self._under >= _STEPS_TO_SETTLE:
                health.high_loss = None
            return False
        health.first_loss = health.first_loss or abs(loss)
        # A run can blow up before the trend has a usual level.
        limit = self._trend.limit if self._trend.limit < math.inf else _BLOW_UP * max(health.first_loss, 1)
        self._over = self._over + 1 if loss > limit else 0
        if not self._over:
            self._trend.add(step, loss)
        if self._over < _STEPS_TO_RISE:
            return False
        health.high_loss, self._over, self._under = (step - _STEPS_TO_RISE + 1, limit, loss), 0, 0
        health.note_first_trouble(step - _STEPS_TO_RISE + 1)
        health.note_spike(step)
        return True


def _with(steps: list[int], step: int) -> list[int]:
    return [*(earlier for earlier in steps if step - WINDOW < earlier < step), step]
