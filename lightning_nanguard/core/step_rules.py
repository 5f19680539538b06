"""The first table: what to do with one step. Every rank feeds it the same numbers, and so decides alike."""

import math
from typing import Protocol

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.run_state import RunState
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
    return _applied(reading)


def _applied(reading: Reading) -> Plan:
    return _PLAIN[Verdict.HARMLESS if reading.bad_loss else Verdict.IDLE if reading.is_idle else Verdict.HEALTHY]


def fault(config: Config) -> Plan:
    return Plan(Verdict.FAULT, skip=config.intervenes, hold_schedulers=config.intervenes)


def heeds_spikes(config: Config, state: RunState) -> bool:
    """By default only a run that has been rolled back is touched for what is finite."""
    return state.has_rolled_back if config.rollback_on_spike is None else config.rollback_on_spike


def judge(config: Config, state: RunState, reading: Reading, probes: Probes, is_trial: bool = False) -> Plan:
    """`is_trial` says that the optimizer has called its closure again, at weights that it may well reject."""
    if reading.buffers or reading.raised:
        return fault(config)
    if reading.skipped_by_scaler:
        return _judge_overflow(config, state, reading, probes)
    usual, bound = state.levels.top_norm, math.inf
    may_skip = usual and not is_trial and state.outsized_in_a_row < config.patience
    if may_skip and heeds_spikes(config, state) and config.intervenes:
        bound = OUTSIZED * usual
    if reading.gradients or reading.grad_norm > bound or reading.grad_norm > probes.optimizer_limit:
        gradient = probes.clipped()
        if math.isnan(gradient.norm):
            return fault(config)
        if gradient.overflows or gradient.norm > bound:
            return fault(config)._replace(outlier=Outlier(gradient, usual or None))
    return _applied(reading)


def _judge_overflow(config: Config, state: RunState, reading: Reading, probes: Probes) -> Plan:
    scale, floor = reading.scale or 0, config.min_loss_scale
    if not scale > floor * (1 + 1e-6):  # The scaler rounds the floor to fp32.
        return fault(config)
    has_sunk = scale <= max(1, (state.settled_scale or 0) / _SUNK)
    fails = None
    if has_sunk or state.replays_overflows or reading.bad_loss:
        small = max(1, floor) if scale > 1 else floor  # A summed loss may need a scale under 1.
        fails = probes.fails_at(small)
        if reading.bad_loss and fails is not False:
            return fault(config)
        if fails:
            put_back = state.settled_scale or state.first_scale or scale
            return fault(config)._replace(failed_at_scale=small, set_scale=put_back)
    return Plan(
        Verdict.OVERFLOW,
        skip=config.intervenes and not probes.scaler_can_skip,
        hold_schedulers=config.intervenes and config.hold_scheduler_on_overflow,
        needs_lower_scale=has_sunk and fails is False,
    )


def observe(state: RunState, reading: Reading, plan: Plan) -> None:
    """Take note of a step that is over. Only an ordinary gradient ends a streak of outsized ones."""
    if plan.outlier is not None:
        state.outsized_in_a_row += 1
    elif state.outsized_in_a_row and plan.is_applied and reading.grad_norm <= OUTSIZED * state.levels.top_norm:
        state.outsized_in_a_row = 0
    if reading.scale is None:
        return
    state.first_scale = state.first_scale or reading.scale
    state.replays_overflows |= plan.failed_at_scale is not None
    if plan.needs_lower_scale:
        state.settled_scale = None
    elif plan.is_applied:
        state.settled_scale = max(reading.scale, state.settled_scale or 0)
