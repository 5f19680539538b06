"""Measuring a step, counting it and logging it: all that the monitors do, and part of what the guard does."""

import math
import uuid
from contextlib import suppress

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core.formats import events
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.trouble import NonFiniteState, Plan, Reading, Verdict
from lightning_nanguard.measure.buffers import BufferCheck
from lightning_nanguard.measure.meter import Meter, as_scalar
from lightning_nanguard.measure.state_check import StateCheck
from lightning_nanguard.reporting.notices import Notices
from lightning_nanguard.reporting.scalars import Scalars
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.micro_batches import MAX_MICRO_BATCHES
from lightning_nanguard.runtime.optimizers import has_one_falling_loss, learning_rates
from lightning_nanguard.step import Phase, Step


class StepMonitor:
    """Lives for one fit, and holds the step that is under way."""

    def __init__(
        self,
        loop: Loop,
        history: RunHistory,
        *,
        scale: bool = True,
        gradients: bool = True,
        timeline: bool = True,
        policy: Policy | None = None,
        buffers: BufferCheck | None = None,
    ) -> None:
        self._loop, self._history, self._policy = loop, history, policy
        self._explains_overflows = scale
        self.step = Step()
        self.step_number = loop.step_number
        """Of the step that was counted last, on the loggers' axis."""
        self.meter = Meter(loop.state, loop.ranks, loop.console, buffers)
        self.notices = Notices(history, loop.console)
        self._scalars = Scalars(loop.loggers, history, scale, gradients)
        self._last: tuple[Reading, Verdict] | None = None
        self._interventions: object = (history.rollbacks, history.retried_steps, None)
        self._logged_weights: object = None
        self._judge = policy or Policy.watching()
        """A monitor on its own takes its verdict from a policy too."""
        self._error: BaseException | None = None
        self._is_blown_up = False

        self.fit_id = loop.ranks.broadcast(uuid.uuid4().hex[:12])
        self.timeline = None
        if timeline and loop.loggers.has_tensorboard:
            records = Records(loop.loggers, self.fit_id, history.lineage, self.step_number)
            self.timeline = Timeline(records, history, loop.loggers.hyperparameters())
        history.lineage.append(self.fit_id)

        self._state_check = None  # A guard makes its own checks, and calls `note_state`.
        if timeline and policy is None:
            self._state_check = StateCheck(loop.state, loop.ranks, loop.console)
            self._check_state(alone=True)  # It learns which Infs are masks.

    # Measure

    def begin_batch(self) -> None:
        self.step.phase = Phase.OPEN

    def before_backward(self, loss: Tensor) -> None:
        self.step.losses.append((self._loop.total_batch_idx, as_scalar(loss)))

    def read(self, optimizer: Optimizer) -> Reading:
        """Measure the update that `optimizer` is about to make. The caller adds the reading to the step."""
        step, loop = self.step, self._loop
        losses, step.losses, step.phase = step.losses, [], Phase.JUDGED
        # The loop has divided each loss by the full count, even in an epoch's last step, which may have fewer.
        is_counted = loop.automatic and 0 < len(losses) < MAX_MICRO_BATCHES
        weight = loop.accumulate_grad_batches / len(losses) if is_counted else 1
        return self.meter.read(loop.step_number, losses, optimizer, step.error is not None, weight)

    def peek(self, optimizer: Optimizer | None = None) -> Reading:
        """Measure the losses and buffers so far, and any gradients, without taking that for the step's reading."""
        return self.meter.read(self._loop.step_number, self.step.losses, optimizer, self.step.error is not None)

    def end_batch(self) -> bool:
        """Return whether the step ends with this batch."""
        step = self.step
        if step.phase is Phase.JUDGED or not step.losses:
            return True
        step.phase = Phase.ACCUMULATING
        if len(step.losses) > MAX_MICRO_BATCHES:
            (index, first), (_, second) = step.losses[:2]
            step.losses[:2] = [(index, first + second)]
        return False

    def close_step(self) -> None:
        self.step = Step()

    # Count

    def count(self, reading: Reading, plan: Plan) -> None:
        self.step_number, skipped = self._loop.step_number, plan.undo or reading.skipped_by_scaler
        self._history.count(plan.verdict, skipped)
        self._history.health.note_step(self.step_number, plan.verdict)
        if self._state_check is not None:
            self._watch_without_guard(reading, plan)
        if self._explains_overflows:
            self.notices.follow_overflows(self.step_number, reading, plan.verdict)

    def note_standing(self) -> None:
        self._judge.update_health(self._history.health)

    def _watch_without_guard(self, reading: Reading, plan: Plan) -> None:
        self._judge.follows_loss = has_one_falling_loss(self._loop.state.optimizers)
        self._judge.observe(self.step_number, reading, plan)
        if reading.weight_squares is not None:
            squares = zip(self.meter.weights.items(), reading.weight_squares, strict=False)
            bad = tuple(name for (name, weight), square in squares if math.isnan(square) and weight.requires_grad)
            self._history.health.note_state(self.step_number, bad)

    def _check_state(self, alone: bool) -> None:
        if (check := self._state_check) is not None:
            with self._loop.console.attempt("check the weights"):
                self.note_state(check.find_local() if alone else check.find())

    def note_state(self, state: NonFiniteState | None) -> None:
        """Take note of what a check of the training state has found."""
        self._history.health.note_state(self.step_number, state.names if state else ())
        if state is not None:
            self.meter.weight_norms.due_at = 0  # So that the tab shows the weights' return.
            if self.timeline:
                self._follow_parameters()
                self.timeline.add_nonfinite_weights(self.step_number, state.weights)

    def mark_spike(self) -> None:
        if self.timeline:
            self.timeline.mark(self.step_number, events.SPIKE)

    def note_error(self, error: BaseException) -> None:
        self._error = error

    # Log

    def log(self, reading: Reading, plan: Plan) -> None:
        """Log the step that was just counted."""
        was_blown_up = self._is_blown_up
        self._is_blown_up = plan.is_applied and self._judge.state.levels.is_blown_up(reading.loss)
        if self._is_blown_up and not (was_blown_up or reading.bad_loss) and self._judge.follows_loss:
            self.mark_spike()  # It may be over at once, and leave a model that learns nothing more.
        try:
            self._log(reading, plan.verdict)
        except Exception as error:
            self._loop.console.failed("log a step", error)

    def _log(self, reading: Reading, verdict: Verdict) -> None:
        number, self._last = self.step_number, (reading, verdict)
        self._follow_parameters()
        every = self._loop.log_every_n_steps
        interventions = (self._history.rollbacks, self._history.retried_steps, reading.scale)
        unusual, self._interventions = verdict > Verdict.HEALTHY or interventions != self._interventions, interventions
        if every and (unusual or (number + 1) % every == 0):
            self.write_scalars()
        if self.timeline:
            self.timeline.add(number, reading, verdict)
            if self.timeline.is_due(number):
                self.flush()

    def _follow_parameters(self) -> None:
        if self.meter.weights is self._logged_weights:
            return
        if self._logged_weights is not None:
            self.flush()
        self._logged_weights = weights = self.meter.weights
        self._scalars.set_parameters(list(weights))
        if self.timeline:
            self.timeline.set_parameters(list(weights))

    def write_scalars(self) -> None:
        if self._loop.loggers and self._last is not None:
            self._scalars.write(self.step_number, *self._last, self._policy.lr_factor if self._policy else None)

    def flush(self, status: str = "running") -> None:
        if status != "running":
            self._check_state(alone=status != "finished")  # After an exception the other ranks may not be here.
        self.note_standing()
        if self.timeline:
            health = self._history.health
            with suppress(Exception):  # A rate may be a tensor on a device that has failed.
                rate = max(max(learning_rates(each)) for each in self._loop.state.optimizers)
                health.rate = rate if math.isfinite(rate) else None
            with self._loop.console.attempt("write the NanGuard tab's data"):
                self.timeline.flush(status, self._error)
        if status != "running":
            self._loop.loggers.close()
