"""Judges each update. It skips one by never entering it, which holds for any optimizer and any clipping."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from lightning_nanguard.core.step_rules import fault
from lightning_nanguard.core.trouble import Plan, Verdict
from lightning_nanguard.engine.errors import Errors
from lightning_nanguard.engine.probes import Clipping, StepProbes
from lightning_nanguard.engine.stages import Stages
from lightning_nanguard.engine.trouble import TroubleHandler
from lightning_nanguard.measure import outliers
from lightning_nanguard.recovery import scale
from lightning_nanguard.recovery.update import Rewind
from lightning_nanguard.runtime import internals
from lightning_nanguard.runtime.optimizers import drop_gradients
from lightning_nanguard.runtime.patching import Wrapper, around_compiled_code, patch, without_patches
from lightning_nanguard.runtime.runner import hold_scheduler

Closure = Callable[[], Any]


class _Skip(Exception):
    """Leaves the loop's update from within `judge`."""


@dataclass(slots=True)
class _Update:
    """The one that is under way."""

    optimizer: Optimizer
    closure: Closure | None
    rewind: Rewind | None
    result: Any = None
    calls: int = 0
    plan: Plan | None = None
    is_in_hooks: bool = False
    """Whether it is between the closure and `judge`."""

    def run_closure(self) -> Any:
        self.calls += 1
        self.result = None if self.closure is None else self.closure()
        self.is_in_hooks = True
        return self.result


class Updates:
    """A manual step calls these from code that may be compiled. Dynamo stays out, and compiles their callees."""

    def __init__(self, stages: Stages, handler: TroubleHandler, errors: Errors) -> None:
        self._stages, self._handler, self._errors = stages, handler, errors
        self._loop, self._state = stages.loop, stages.loop.state
        self._update: _Update | None = None
        self._call_closure_again: tuple[type, ...] = (LBFGS,)
        """The kinds of optimizer that have been seen to call their closure more than once."""
        self._limits: dict[int, float] = {}
        self._holds: ExitStack | None = None
        self._watched: list[Optimizer] = []
        self._patches, self._optimizer_patches = ExitStack(), ExitStack()
        self._cleared: Optimizer | None = None
        if (scaler := self._state.scaler) is not None and type(scaler).step is GradScaler.step:
            patch(self._patches, scaler, self._scaler_step, "step")
        if not self._loop.runner.automatic:
            vars(self).update(run=around_compiled_code(self.run))
            for name in ("_begin", "judge", "_skip", "_end"):
                vars(self)[name] = torch.compiler.disable(getattr(self, name))

    def run(self, optimizer: Optimizer, update: Wrapper, closure: Closure | None = None) -> Any:
        """Call `update(closure=closure)`: the loop's own code, which calls `judge` once the gradients are ready."""
        if (present := self._begin(optimizer, closure)) is None:
            return update(closure=closure)
        try:
            try:
                return update(closure=present.run_closure)
            except Exception as error:
                errors = self._errors
                if present.is_in_hooks and (errors.caught_in_backward(error) or errors.caught_in_hook(error)):
                    self.judge(optimizer)
                raise
        except _Skip:
            return self._skip(present)
        finally:
            self._end(present)

    def _begin(self, optimizer: Optimizer, closure: Closure | None) -> _Update | None:
        if self._update is not None or not self._stages.step.is_watched:
            return None
        rewind = Rewind(optimizer) if isinstance(optimizer, self._call_closure_again) else None
        self._update = _Update(optimizer, closure, rewind)
        return self._update

    def judge(self, optimizer: Optimizer, clipping: Clipping | None = None) -> None:
        """Return if `optimizer` may update. This applies the `clipping`, and waits for the device."""
        stages, update = self._stages, self._update
        step = stages.step
        if update is None:
            if clipping is not None:
                clipping.apply()
            return
        update.is_in_hooks = False
        self._loop.signals.hold()  # Until the end of the batch, so that no handler runs between the collectives.
        if step.error is None:
            plan = self._plan(optimizer, clipping, is_trial=update.calls > 1)
        else:  # A step that raised on one of several ranks is running again, under a mode that hides NaNs.
            with internals.unseen_by_modes():
                plan = self._plan(optimizer, clipping, is_trial=update.calls > 1)
        self._follow(update, plan)
        if clipping is not None:
            clipping.apply()
            step.was_clipped = True
            if clipping.may_spoil and (reading := stages.meter.read([], optimizer)).gradients:
                if step.plan.is_applied:
                    step.add(reading, fault(stages.config)._replace(by_clipping=True))
                self._follow(update, step.plan)
        stages.recovery.rates.renew()  # The step or a hook may have set the rate.

    def _plan(self, optimizer: Optimizer, clipping: Clipping | None, is_trial: bool) -> Plan:
        stages, loop, step = self._stages, self._loop, self._stages.step
        losses, weight = step.take_losses(loop.accumulation() if loop.runner.automatic else None)
        reading = stages.meter.read(losses, optimizer, step.error is not None, weight)
        if stages.meter.weights is not stages.known_weights:
            stages.refresh()
        if step.plan.undo:  # After a fault, none of the step's other optimizers steps.
            plan = fault(stages.config)
        else:
            if (limit := self._limits.get(id(optimizer))) is None:
                limit = self._limits[id(optimizer)] = outliers.limit(optimizer)
            plan = stages.policy.judge(reading, StepProbes(stages, reading, optimizer, limit, clipping), is_trial)
            plan = plan._replace(in_trial=True) if is_trial and plan.verdict is Verdict.FAULT else plan
        step.add(reading, plan)
        if plan.skip:
            return plan
        if plan.is_trouble and step.diagnosis is None and not stages.policy.state.state_is_nonfinite:
            step.diagnosis = self._handler.explain(self._handler.gather(reading, plan))  # The update ends the evidence.
        if plan.is_applied:
            stages.diagnoser.state.note_update(optimizer, step.micro_batches)
            self._cleared = optimizer if reading.passes_scaler else None
        return plan

    def _follow(self, update: _Update, plan: Plan) -> None:
        if plan.hold_schedulers:
            self._holds = self._holds or ExitStack()
            for scheduler in self._state.step_schedulers(update.optimizer):
                hold_scheduler(self._holds, scheduler)
        if plan.skip:
            update.plan = plan
            raise _Skip

    def _skip(self, update: _Update) -> Any:
        assert update.plan is not None
        if update.rewind is not None:
            update.rewind.restore()
        elif update.calls > 1:
            self._stages.step.updates += 1  # It has moved the weights, and nobody knew that it would.
        if (scaler := self._state.scaler) is not None:
            is_overflow = update.plan.verdict is Verdict.OVERFLOW
            scale.end_skipped_step(scaler, update.optimizer, is_overflow, update.plan.set_scale)
        drop_gradients(update.optimizer)
        if self._loop.runner.automatic:
            self.undo()
        return update.result

    def _end(self, update: _Update) -> None:
        self._update = None
        self._stages.step.updates += update.plan is None
        if update.calls > 1 and update.rewind is None:
            self._call_closure_again += (type(update.optimizer),)

    def undo(self) -> None:
        """If the step is a fault, put back what it has changed. That comes before any hook can see its traces."""
        if self._stages.step.plan.undo:
            self._stages.before_step.restore()
            self._stages.snapshots.mend_attributes()
            self._state.after_skip()

    def release_schedulers(self) -> None:
        if self._holds is not None:
            self._holds.close()
            self._holds = None

    @around_compiled_code
    def _scaler_step(self, original: Wrapper, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """`GradScaler.step` would wait for the device again, only to learn what `judge` has just read."""
        cleared, self._cleared = self._cleared, None
        return optimizer.step(*args, **kwargs) if optimizer is cleared else original(optimizer, *args, **kwargs)

    def watch_optimizers(self) -> None:
        """For a loop in which the user may call `optimizer.step` directly."""
        if self._watched != (optimizers := list(self._state.optimizers)):
            self._watched = optimizers
            self._optimizer_patches.close()
            for optimizer in optimizers:
                patch(self._optimizer_patches, optimizer, partial(self._direct_step, optimizer), "step")
                patch(self._optimizer_patches, optimizer, without_patches, "state_dict")  # It may be its attributes.

    @around_compiled_code
    def _direct_step(self, optimizer: Optimizer, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        if self._update is not None:
            return original(*args, **kwargs)
        closure = kwargs.get("closure", args[0] if args and callable(args[0]) else None)
        step = partial(original, *args[closure is not None :], **kwargs)
        return self.run(optimizer, partial(self._judge_and_step, optimizer, step, closure is not None), closure)

    @around_compiled_code
    def _judge_and_step(self, optimizer: Optimizer, step: Wrapper, has_closure: bool, closure: Closure | None) -> Any:
        def judged() -> Any:
            result = closure() if closure else None
            self.judge(optimizer)
            return result

        if has_closure:
            return step(closure=judged)
        judged()
        return step()

    def close(self) -> None:
        self.release_schedulers()
        self._optimizer_patches.close()
        self._patches.close()
