"""The first table: what to do with one step. Every rank feeds it the same numbers, and so decides alike."""

import math
from typing import Protocol

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.trouble import Gradient, Outlier, Plan, Reading, Verdict

OUTSIZED = 100
_SUNK = 64
_PLAIN = {verdict: Plan(verdict) for verdict in Verdict}


class Probes(Protocol):
    """What costs something to find out about a step, and so is asked only of one that looks wrong."""

    @property
    def optimizer_limit(self) -> float:
        """No gradient with a norm under this can overflow the optimizer's state."""

    @property
    def scaler_can_skip(self) -> bool: ...

    def clipped(self) -> Gradient: ...

    def fails_at(self, scale: float) -> bool | None:
        """Replay the step at a loss scale. `None` if there can be no replay."""


def as_measured(reading: Reading) -> Plan:
    """The verdict that a reading gives by itself, with nothing to be done about it."""
    if reading.buffers or reading.raised or (reading.bad_loss and (reading.gradients or not reading.has_gradients)):
        return _PLAIN[Verdict.FAULT]
    if reading.gradients:
        return _PLAIN[Verdict.OVERFLOW if (reading.scale or 1) > 1 else Verdict.FAULT]
    return _PLAIN[Verdict.HARMLESS if reading.bad_loss else Verdict.IDLE if reading.is_idle else Verdict.HEALTHY]


class StepRules:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._skips = config.action != "warn"
        self._outsized_in_a_row = 0
        self._first_scale: float | None = None
        self._settled_scale: float | None = None
        """The highest at which a step was applied, since a replay last showed that it had to come down."""
        self._replays_overflows = False

    def judge(self, reading: Reading, top_norm: float, probes: Probes) -> Plan:
        """`top_norm` is the highest typical gradient norm so far, or 0 if there is none yet."""
        if reading.buffers or reading.raised:
            return self.fault()
        if reading.skipped_by_scaler:
            return self._judge_overflow(reading, probes)
        bound = OUTSIZED * top_norm if top_norm and self._config.acts_on_spikes else math.inf
        if reading.gradients or reading.grad_norm > min(bound, probes.optimizer_limit):
            gradient = probes.clipped()
            if math.isnan(gradient.norm):
                return self.fault()
            if (gradient.overflows or gradient.norm > bound) and self._outsized_in_a_row < self._config.patience:
                return self.fault(outlier=Outlier(gradient, top_norm or None))
        return _PLAIN[Verdict.HARMLESS if reading.bad_loss else Verdict.IDLE if reading.is_idle else Verdict.HEALTHY]

    def fault(self, outlier: Outlier | None = None, scale: float | None = None, by_clipping: bool = False) -> Plan:
        """`scale` is the one at which a replay failed too."""
        put_back = None if scale is None else self._settled_scale or self._first_scale
        return Plan(Verdict.FAULT, self._skips, self._skips, outlier, scale, put_back, by_clipping)

    def _judge_overflow(self, reading: Reading, probes: Probes) -> Plan:
        scale, floor = reading.scale or 0, self._config.min_loss_scale
        self._first_scale = self._first_scale or scale
        if not scale > floor * (1 + 1e-6):  # The scaler rounds the floor to fp32.
            return self.fault()
        has_sunk = scale <= max(1, (self._settled_scale or 0) / _SUNK)
        if has_sunk or self._replays_overflows or reading.bad_loss:
            small = max(1, floor) if scale > 1 else floor  # A summed loss may need a scale under 1.
            fails = probes.fails_at(small)
            if reading.bad_loss and fails is not False:
                return self.fault()
            if fails:
                self._replays_overflows = True
                return self.fault(scale=small)
            if has_sunk and fails is False:
                self._settled_scale = None
        hold = self._skips and self._config.hold_scheduler_on_overflow
        return Plan(Verdict.OVERFLOW, skip=self._skips and not probes.scaler_can_skip, hold_schedulers=hold)

    def observe(self, reading: Reading, plan: Plan, top_norm: float) -> None:
        """Take note of a step that is over. Only an ordinary gradient ends a streak of outsized ones."""
        if plan.outlier is not None:
            self._outsized_in_a_row += 1
        elif plan.is_applied:
            if reading.grad_norm <= OUTSIZED * (top_norm or math.inf):
                self._outsized_in_a_row = 0
            if reading.scale is not None:
                self._settled_scale = max(reading.scale, self._settled_scale or 0)

    def rolled_back(self) -> None:
        self._outsized_in_a_row, self._settled_scale = 0, None
