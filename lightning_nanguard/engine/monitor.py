"""Counts and logs each step, for a guard and for a monitor alone."""

import math
import uuid
from contextlib import suppress
from typing import Any

from lightning_nanguard.core.formats import events
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.levels import LOSS_WINDOW, median
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.trouble import NonFiniteState, Plan, Reading, Verdict
from lightning_nanguard.measure.meter import Meter
from lightning_nanguard.reporting.notices import Notices
from lightning_nanguard.reporting.scalars import Scalars
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.optimizers import has_one_falling_loss, learning_rates, rates_as_set


class Monitor:
    """Lives for one fit. Without a guard's `policy`, it takes its verdict from one that only watches."""

    def __init__(
        self,
        loop: Loop,
        history: RunHistory,
        meter: Meter,
        policy: Policy | None,
        scale: bool = True,
        gradients: bool = True,
        timeline: bool = True,
    ) -> None:
        self._loop, self._history, self._meter = loop, history, meter
        self._policy, self._is_guarded = policy or Policy.watching(), policy is not None
        self._policy.follows_loss = has_one_falling_loss(loop.state.optimizers)
        self._explains_overflows = scale
        self.step_number = loop.step_number()
        """Of the step that was counted last, on the loggers' axis."""
        self.notices = Notices(history, loop.console)
        self._scalars = Scalars(loop.loggers, history, scale, gradients)
        self._last: tuple[Reading, Verdict] | None = None
        self._interventions: object = (history.rollbacks, history.retried_steps, None)
        self._logged_weights: object = None
        self._is_blown_up = False
        self.fit_id = loop.ranks.broadcast(uuid.uuid4().hex[:12])
        self.timeline = None
        if timeline and loop.loggers.has_tensorboard:
            records = Records(loop.loggers, self.fit_id, history.lineage, self.step_number)
            self.timeline = Timeline(records, history, loop.loggers.hyperparameters() | self._optimizer_settings())
            self.flush()  # A run that is killed or still compiling is guarded all the same.
        history.lineage.append(self.fit_id)

    def _optimizer_settings(self) -> dict[str, Any]:
        state, settings = self._loop.state, dict[str, Any]()
        with suppress(Exception):
            settings["optimizer"] = ", ".join(dict.fromkeys(type(each).__name__ for each in state.optimizers))
            settings["lr"] = max(filter(math.isfinite, rates_as_set(state.optimizers, state.schedulers).values()))
        return settings

    def count(self, step_number: int, reading: Reading, plan: Plan, replaced: float = 0.0) -> None:
        """`replaced` is the share of the step's samples that were."""
        self.step_number = step_number
        self._history.count(step_number, plan.verdict, skipped=plan.undo or reading.skipped_by_scaler)
        self._policy.observe(step_number, reading, plan, replaced)
        if reading.scale is not None and self._explains_overflows:
            self.notices.follow_overflows(step_number, reading, plan.verdict)

    def note_state(self, state: NonFiniteState | None) -> None:
        """Take note of what a check of the training state has found."""
        self._history.health.note_state(self.step_number, state.names if state else ())
        if state is not None:
            self._meter.weight_norms.due_at = 0  # So that the tab shows the weights' return.
            if self.timeline:
                self._follow_parameters()
                self.timeline.add_nonfinite_weights(self.step_number, state.weights)

    def mark_spike(self) -> None:
        if self.timeline:
            self.timeline.mark(self.step_number, events.SPIKE)

    def log(self, reading: Reading, plan: Plan) -> None:
        """Log the step that was just counted."""
        number, history, loggers = self.step_number, self._history, self._loop.loggers
        if not loggers:
            return
        self._last = reading, plan.verdict
        interventions = history.rollbacks, history.retried_steps, reading.scale
        is_unusual = plan.verdict > Verdict.HEALTHY or interventions != self._interventions
        self._interventions = interventions
        try:
            if self._meter.weights is not self._logged_weights:
                self._follow_parameters()
            if loggers.every and (is_unusual or (number + 1) % loggers.every == 0):
                self.write_scalars()
            if self.timeline:
                self._add_to_timeline(self.timeline, reading, plan)
        except Exception as error:
            self._loop.console.failed("log a step", error)

    def _add_to_timeline(self, timeline: Timeline, reading: Reading, plan: Plan) -> None:
        was_blown_up = self._is_blown_up
        self._is_blown_up = plan.verdict is Verdict.HEALTHY and self._policy.state.levels.is_blown_up(reading.loss)
        if self._is_blown_up and not was_blown_up and self._policy.follows_loss:
            self.mark_spike()
        timeline.add(self.step_number, reading, plan.verdict)
        if self.step_number % (health := self._history.health).stride == 0:
            latest = self._policy.state.levels.losses[-min(health.stride, LOSS_WINDOW) :]
            health.add_to_curve(median(latest) if latest and math.isfinite(reading.loss) else None)
        if timeline.is_due(self.step_number):
            self.flush()

    def _follow_parameters(self) -> None:
        if self._meter.weights is self._logged_weights:
            return
        if self._logged_weights is not None:
            self.flush()
        self._logged_weights = weights = self._meter.weights
        self._scalars.set_parameters(list(weights))
        if self.timeline:
            self.timeline.set_parameters(list(weights))

    def write_scalars(self) -> None:
        if self._last is not None:
            self._scalars.write(self.step_number, *self._last, self._policy.lr_factor if self._is_guarded else None)

    def flush(self, status: str = "running", error: BaseException | None = None) -> None:
        health = self._history.health
        self._policy.update_health(health)
        if self.timeline:
            with suppress(Exception):  # A rate may be a tensor on a device that has failed.
                rate = max(max(learning_rates(each)) for each in self._loop.state.optimizers)
                health.rate = rate if math.isfinite(rate) else None
            with self._loop.console.attempt("write the NanGuard tab's data"):
                self.timeline.flush(status, error)
        if status != "running":
            self._loop.loggers.close()
