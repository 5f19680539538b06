"""The engine. Every rank gets the same readings, so all of them take the same way through here."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.records import Incident, TrainingHaltedError
from lightning_nanguard.core.step_rules import OUTSIZED, as_measured, fault
from lightning_nanguard.core.trouble import Plan, Reading, Trouble, Verdict
from lightning_nanguard.diagnosis.repairs.repairer import HEALTHY_BATCHES
from lightning_nanguard.engine.errors import Errors
from lightning_nanguard.engine.samples import BadSamples
from lightning_nanguard.engine.stages import Stages
from lightning_nanguard.engine.step import Phase, Step
from lightning_nanguard.engine.trouble import TroubleHandler
from lightning_nanguard.engine.updates import Updates
from lightning_nanguard.recovery import scale
from lightning_nanguard.runtime.data.loaders import Source
from lightning_nanguard.runtime.loop import Loop

Status = Literal["starting", "running", "finished", "halted", "failed"]


class Engine(Stages):
    """Guards one fit. A loop drives it so::

        engine.begin_batch()
        loss = engine.errors.run(step, *engine.record((batch,), source))
        engine.before_backward(loss)
        loss.backward()
        engine.after_backward()
        engine.updates.run(optimizer, update)  # `update` calls `engine.updates.judge`, and then steps.
        engine.end_batch()

    It leaves the update out while it accumulates, calls `check` before it uses the weights, and `finish` at its end.
    A healthy step waits for the device once, in `judge`.
    """

    def __init__(self, loop: Loop, history: RunHistory, policy: Policy, notify: Callable[[Incident], None]) -> None:
        super().__init__(loop, history, policy, notify)
        self.status: Status = "starting"
        self.handler = TroubleHandler(self)
        self.errors = Errors(self, self.handler)
        self.updates = Updates(self, self.handler, self.errors)
        self.samples = BadSamples(self, self.handler, self.updates)
        self.recovery.rates.apply(policy.lr_factor)  # A resumed run's loggers may come ahead of its first step.

    # One step

    def begin_batch(self) -> None:
        self.updates.release_schedulers()
        if self.status == "starting":  # Not before now, since the loop's hooks may load weights.
            self._start()
        if self.step.phase is Phase.CLOSED:
            if self.snapshots.is_due() and not self.policy.is_waiting:
                self._take_snapshot()
            self.before_step.capture()
        self.recovery.rates.renew()
        self.step.phase = Phase.OPEN
        self.step.batches += 1

    def record(self, arguments: tuple[Any, ...], source: Source | None) -> tuple[Any, ...]:
        """Keep the step's arguments for a replay, and return those to call it with. The first is the batch."""
        self.step.position = self.loop.position()
        self.recovery.rates.renew()  # A hook may have set the rate, and the step may log it.
        return self.recorder.record(self.step.micro_batches, self.step.position, arguments, source)

    def before_backward(self, loss: Tensor) -> None:
        if self.step.is_watched:
            self.step.add_loss(loss)

    def after_backward(self) -> None:
        step = self.step
        if (
            self.before_step.written.is_looking
            and step.is_watched
            and not (step.had_backward or self.loop.ranks.sharded)
        ):
            self.before_step.look_for_writes()
        step.had_backward = True

    def end_batch(self) -> Step:
        """Conclude the step if it ends here, and return it. This may roll back, or raise `TrainingHaltedError`."""
        step = self.step
        if step.end_batch():
            if step.reading is None and self.before_step.has_buffers:  # No backward pass, but one may have gone bad.
                self.judge_so_far()
            try:
                if step.reading is not None:
                    self._conclude(step, step.reading, step.plan)
            finally:
                self.close_step()
            if self.diagnoser.too_early and self.history.healthy_steps >= HEALTHY_BATCHES:
                self.handler.try_again()
        self.loop.signals.release()
        return step

    def _conclude(self, step: Step, reading: Reading, plan: Plan) -> None:
        """Undo, count, and then have the handler decide, explain, act and report."""
        if plan.verdict > Verdict.HEALTHY:
            self.undo_traces(step)
        if plan.undo:
            self.loop.state.zero_grad()
        elif plan.verdict is Verdict.OVERFLOW and self.config.intervenes:
            self.before_step.restore_communication_memory()
            if (scaler := self.loop.state.scaler) is not None:
                scale.clamp(scaler, self.config.min_loss_scale)
        trouble = self.handler.gather(reading, plan) if plan.is_trouble else None
        self._count(step, reading, plan)
        try:
            diagnosis = trouble and self.handler.handle(trouble, step.diagnosis)
            if step.replaced or (diagnosis and diagnosis.failing_samples and plan.undo):
                self.policy.note_bad_samples()
            if plan.verdict is not Verdict.FAULT and self.policy.may_be_due:
                self.handler.handle(Trouble())
        finally:
            self.monitor.log(reading, plan)

    def _count(self, step: Step, reading: Reading, plan: Plan) -> None:
        monitor, policy = self.monitor, self.policy
        lr_factor = policy.state.lr_factor
        monitor.count(self.loop.step_number(), reading, plan, self.samples.count(step))
        if plan.is_applied:
            if reading.gradients:
                monitor.notices.left_to_clipping(tuple(reading.gradients))
            elif 0 < OUTSIZED * policy.state.levels.top_norm < reading.grad_norm and not step.was_clipped:
                monitor.mark_spike()
            if not self.snapshots.points.updates:
                self.state_check.note_placeholders()
            self.snapshots.points.count_update(reading.loss)
        elif plan.verdict is Verdict.FAULT and policy.trains:
            monitor.notices.fault_rate()
        if plan.verdict is Verdict.HEALTHY or (plan.verdict is Verdict.FAULT and step.updates):
            self.handler.question.last = None
        if policy.state.lr_factor != lr_factor:
            monitor.notices.lifted_cut(monitor.step_number, policy.lr_factor)
            self.handler.publish_rollbacks()
            self.recovery.rates.apply(policy.lr_factor)
        self.recovery.rates.renew()

    def close_step(self) -> None:
        """Also for a loop that drops what has accumulated."""
        step, self.step = self.step, Step()
        is_healthy = step.plan.verdict is Verdict.HEALTHY
        self.before_step.attributes.note_changes()
        self.recorder.end_step(step.micro_batches, is_healthy, self.policy.is_waiting)
        if is_healthy and step.reading is not None and not step.reading.gradients:
            self.diagnoser.repairer.note_usual(step.reading.loss, step.reading.grad_norm)

    def judge_so_far(self) -> None:
        """Where no optimizer has asked to step, a bad buffer or loss is all that there is to go by."""
        reading = self.meter.read(self.step.losses, None, self.step.error is not None)
        if as_measured(reading).verdict is Verdict.FAULT:
            self.step.add(reading, fault(self.config))
        self.updates.undo()

    def undo_traces(self, step: Step) -> None:
        """Take a step that is over out of metrics and logged values. Call it again if hooks go on logging about it."""
        if step.plan.undo:
            self.before_step.restore_metrics()
        elif step.reading is not None and step.reading.bad_loss and self.config.intervenes:
            self.before_step.restore_metrics(only_nonfinite=True)

    # Between steps

    def _start(self) -> None:
        self.status = "running"
        self.loop.signals.intercept()
        self.refresh()
        self.known_weights = None  # Lazy modules get their weights in the first step, so that one refreshes.
        self.handler.publish_rollbacks()
        if cut := self.recovery.describe_cut(goes_on=True, advises=False):
            self.loop.console.say(f"NanGuard: this run had been rolled back.{cut}")
        self.monitor.step_number = self.loop.step_number()
        scaler = self.loop.state.scaler if self.config.intervenes else None
        if scaler is not None and (scales := scale.restart_if_collapsed(scaler, self.config.min_loss_scale)):
            self.monitor.notices.restarted_scale(*scales)
        self.state_check.note_placeholders()
        if (state := self.state_check.find()) is not None:
            self.monitor.note_state(state)
            self.handler.handle(Trouble(state=state, at_start=True))
            return
        self.snapshots.take(self.loop.step_number(), self.policy.state.levels)
        self.loop.checkpoints.trust_start()

    def _take_snapshot(self) -> None:
        with self.loop.signals.held(), self.recovery.rates.lifted():
            if self._check(before_use=False):
                self.snapshots.take(self.loop.step_number(), self.policy.state.levels)
            else:
                self.snapshots.postpone()

    def begin_epoch(self) -> None:
        """The loop's hooks may have changed anything since the last step."""
        self.loop.signals.intercept()
        if self.status == "running":
            self.put_back_buffers()
            self.refresh()
            self.before_step.written.look_again()
        if self.step.phase is not Phase.CLOSED:
            self.before_step.capture_metrics()

    def put_back_buffers(self) -> None:
        """A score that a hook keeps in a buffer may turn NaN. That must not cost the weights. All ranks call this."""
        is_between_steps = self.status == "running" and self.step.phase is Phase.CLOSED
        if is_between_steps and self.config.intervenes and self.before_step.has_buffers:
            self.handler.put_back_buffers()

    def check(self, at_end: bool = False) -> bool:
        """Make sure that what is about to be validated, saved or handed back is sound. All ranks call this.

        Return whether the weights are still the ones that it found.
        """
        rollbacks = self.history.rollbacks
        if self.status != "starting":
            with self.loop.signals.held():  # No handler may run between the collectives.
                self.samples.add_up()
                self._check(before_use=True, at_end=at_end)
        return self.history.rollbacks == rollbacks

    def _check(self, before_use: bool, at_end: bool = False) -> bool:
        """Return whether the state was finite."""
        self.put_back_buffers()
        if self.step.losses:
            reading = self.meter.read(self.step.losses, None, self.step.error is not None)
            if reading.buffers:  # The step is lost. It is undone now, and skipped when it comes.
                self.step.add(reading, fault(self.config))
            elif reading.bad_loss and self.config.intervenes:  # The gradients will show whether that is harmless.
                self.before_step.restore_metrics(only_nonfinite=True)
        self.updates.undo()
        if before_use:
            self.policy.note_use(at_end)
        rollbacks, state = self.history.rollbacks, self.state_check.find()
        self.monitor.note_state(state)
        try:
            self.handler.handle(Trouble(state=state, before_use=before_use, at_end=at_end))
        finally:
            if self.history.rollbacks != rollbacks:
                self.monitor.write_scalars()
        self.handler.publish_rollbacks()
        return state is None

    @property
    def may_act(self) -> bool:
        """Not within a batch or a signal handler, and not once it has halted."""
        is_running = self.status == "running" and not self.handler.why_halt_saved_nothing
        return is_running and not self.step.in_batch and not self.loop.signals.in_handler

    @contextmanager
    def saving_unchecked(self) -> Iterator[str]:
        """For a save where it may not act. Yield why the state is unfit to save, if it is.

        The other ranks may not be here, so this asks them only if they have to take part in the save anyway.
        """
        with ExitStack() as stack:
            if self.step.phase is not Phase.CLOSED and self.buffers.turned_nonfinite():
                stack.enter_context(self.before_step.as_before())
            state = self.state_check.find() if self.loop.ranks.sharded else self.state_check.find_local()
            if state is not None:
                yield f"{wording.listing(state.names)} not finite"
            elif self.policy.state.streak and (answer := self.handler.question.last) and answer.is_lost:
                yield "the last steps were faults, and in a replay the weights have lost what a snapshot had"
            else:
                yield self.handler.why_halt_saved_nothing

    def finish(self, error: BaseException | None = None) -> None:
        """Write all that is pending, say the totals, and lift any cut. `error` is what has ended it."""
        if self.status in ("starting", "running"):
            if error is not None and self.step.phase is not Phase.CLOSED and self.config.intervenes:
                with self.loop.console.attempt("check the buffers after an exception"):
                    if self.buffers.turned_nonfinite():
                        self.before_step.buffers.restore()
            has_halted = isinstance(error, TrainingHaltedError)
            self.status = "finished" if error is None else "halted" if has_halted else "failed"
            self.incidents.save()
            self.monitor.flush(self.status, error)
            if not self.policy.trains:
                self.monitor.notices.scan_totals(self.status, self.incidents.dirpath)
            elif self.status != "failed":
                self.monitor.notices.totals(self.status)
        self.recovery.rates.apply(1)

    def is_unfit_after(self, error: BaseException) -> bool:
        """Whether the state must not be saved. The other ranks may not be here, so shards go unchecked."""
        if self.config.intervenes and not isinstance(error, TrainingHaltedError) and not self.loop.ranks.sharded:
            with self.loop.console.attempt("check the weights after an exception"):
                return self.state_check.find_local() is not None
        return self.config.intervenes and isinstance(error, TrainingHaltedError)

    def close(self) -> None:
        """Take off every patch."""
        self.updates.close()
        self.recovery.rates.apply(1)
        self.loop.signals.close()
