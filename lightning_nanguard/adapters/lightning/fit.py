"""Translates a Trainer's fit for the engine: its hooks, and its methods where Lightning has no hook."""

import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.adapters.lightning import data_internals, internals, lost_device
from lightning_nanguard.adapters.lightning.checkpoints import LightningCheckpoints
from lightning_nanguard.adapters.lightning.loaders import LoaderTracker, source_of
from lightning_nanguard.adapters.lightning.loop import loop_of
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.records import Incident
from lightning_nanguard.core.trouble import Verdict
from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.engine.observer import Observer
from lightning_nanguard.engine.probes import Clipping
from lightning_nanguard.engine.step import Phase, Step
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.patching import Wrapper, around_compiled_code, nothing, patch


def _without_overflow(loss: Tensor) -> Tensor:
    """`on_before_backward` gets the scaled loss. In fp16 that may overflow where the loss itself does not."""
    return loss.nan_to_num(math.nan) if loss.dtype is torch.float16 and loss.dim() else loss


def _as_it_is(function: Wrapper) -> Wrapper:
    return function


def _overrides(module: object, hook: str) -> bool:
    return str(getattr(type(module), hook).__qualname__) != f"LightningModule.{hook}"


class MonitoredFit(Observer):
    """Under manual optimization its hooks run within `training_step`, which may be compiled."""

    def __init__(self, trainer: Trainer, history: RunHistory, gradients: bool, timeline: bool) -> None:
        super().__init__(loop_of(trainer), history, gradients, timeline)

    @torch.compiler.disable
    def before_backward(self, loss: Tensor) -> None:
        super().before_backward(_without_overflow(loss))

    after_backward = torch.compiler.disable(Observer.after_backward)
    before_update = torch.compiler.disable(Observer.before_update)
    close = nothing


class GuardedFit:
    """Lives from `on_train_start` until the last checkpoint could be written."""

    def __init__(
        self,
        trainer: Trainer,
        history: RunHistory,
        policy: Policy,
        notify: Callable[[Incident], None],
        loaders: LoaderTracker | None,
    ) -> None:
        self._trainer, self._loaders, self._module = trainer, loaders, trainer.lightning_module
        self.loop = loop = loop_of(trainer)
        self._checkpoints = LightningCheckpoints(trainer, loop.ranks, loop.console, history, policy.config.folder)
        loop.checkpoints = self._checkpoints
        self.engine = engine = Engine(loop, history, policy, notify)
        self._automatic = loop.runner.automatic
        self._has_own_clipping = self._automatic and _overrides(self._module, "configure_gradient_clipping")
        self._steps_directly = not self._automatic or _overrides(self._module, "optimizer_step")
        self._until_next_batch: ExitStack | None = None

        # Under manual optimization these run within `training_step`, which may be compiled.
        around = _as_it_is if self._automatic else around_compiled_code
        apart = _as_it_is if self._automatic else torch.compiler.disable
        self.before_backward = apart(self._before_backward)
        self.after_backward = apart(engine.after_backward)
        self._patches = stack = ExitStack()
        stack.callback(engine.close)
        patch(stack, trainer.strategy, self._training_step, "training_step")
        patch(stack, trainer.precision_plugin, around(self._optimizer_step), "optimizer_step")
        patch(stack, trainer.precision_plugin, apart(self._clip_gradients), internals.CLIP_GRADIENTS)
        if self._automatic:
            patch(stack, trainer.strategy, self._backward, "backward")
        if loop.ranks.size > 1:  # An exception must not pass through DDP's forward, which prepares backward at its end.
            patch(stack, self._module, around_compiled_code(engine.errors.run), "training_step")
        for callback in internals.callbacks(trainer):
            if is_a(callback, "BaseFinetuning"):  # It derives the rates of new groups from the first one's.
                patch(stack, callback, engine.recovery.rates.without_cut, "on_train_epoch_start")
        self._can_retry = False
        self._prepare_retries()
        patch(stack, trainer, self._save_checkpoint, "save_checkpoint")
        patch(stack, trainer.strategy, self._close_after, "on_exception")  # No `teardown` follows an exception.
        self._checkpoints.follow_savers(stack)

    # One batch

    def begin_batch(self) -> None:
        if self._until_next_batch is not None:
            self._forget_batch()
        if self._steps_directly:
            self.engine.updates.watch_optimizers()
        self.engine.begin_batch()

    def _training_step(self, original: Wrapper, *arguments: Any) -> Any:
        """It follows every hook that could change the batch or the RNGs."""
        engine = self.engine
        if not engine.step.in_batch:  # A tuner runs the loop without the callbacks.
            return original(*arguments)
        arguments = engine.record(arguments, source_of(self._loaders, arguments))
        output = engine.errors.run(original, *arguments) if self.loop.ranks.size == 1 else original(*arguments)
        if not self._automatic:
            if engine.step.phase is Phase.JUDGED and engine.step.losses:  # A backward pass came after the last update.
                engine.judge_so_far()
            engine.updates.undo()
        return output

    def _before_backward(self, loss: Tensor) -> None:
        if self.engine.step.in_batch:  # A rank that waits in the guard's all-reduce cannot join another's handler.
            self.loop.signals.hold()
            self.engine.before_backward(_without_overflow(loss))

    def _backward(self, original: Wrapper, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(loss, *args, **kwargs)
        except Exception as error:
            if not self.engine.errors.caught_in_backward(error):
                raise
        return loss.detach()

    def _optimizer_step(self, original: Wrapper, optimizer: Optimizer, closure: Any, **kwargs: Any) -> Any:
        hook = internals.current_hook(self._module)  # A skip leaves the hooks by an exception, and this note stale.
        output = self.engine.updates.run(optimizer, partial(original, optimizer, **kwargs), closure)
        if self.engine.step.plan.skip:
            internals.set_current_hook(self._module, hook)
        return output

    def _clip_gradients(self, original: Wrapper, model: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """A callback's `on_before_optimizer_step` is too early, since the module's own may still clean gradients."""
        trainer, clipping = self._trainer, None
        if self._has_own_clipping or (self._automatic and trainer.gradient_clip_val):
            is_by_norm = not self._has_own_clipping and trainer.gradient_clip_algorithm != "value"
            clip = partial(original, model, optimizer, *args, **kwargs)
            clipping = Clipping(clip, trainer.gradient_clip_val if is_by_norm else None, self._has_own_clipping)
        self.engine.updates.judge(optimizer, clipping)

    def _prepare_retries(self) -> None:
        """A run without bad samples is spared these patches."""
        if not self._can_retry and self._loaders is not None and self.engine.policy.replaces_samples:
            self._can_retry = True
            self._loaders.follow_transfer()
            patch(self._patches, data_internals.batch_runner(self._trainer), self._run_batch, "run")

    def _run_batch(self, original: Wrapper, *arguments: Any) -> Any:
        """Wraps `training_step`, backward and, if it is due, the optimizer."""
        output = original(*arguments)
        if self.engine.step.plan.skip:
            return self.engine.samples.retry(partial(self._run_again, original), output)
        return output

    def _run_again(self, original: Wrapper, micro_batch: MicroBatch, of_step: list[MicroBatch]) -> Any:
        trainer, batch = self._trainer, micro_batch.batch
        if micro_batch is of_step[0]:
            self._forget_batch()
            data_internals.take_back_steps(trainer, of_step[-1].position.global_step)
            internals.mark_averaged(trainer, trainer.global_step)
        assert self._loaders is not None
        self._loaders.hand_out_again(micro_batch.source)
        data_internals.set_logged_batch(trainer, batch)
        arguments = OrderedDict(enumerate((batch, *micro_batch.arguments)))
        more = (trainer.optimizers[0], micro_batch.position.batch_idx) if self._automatic else ()
        if micro_batch is not of_step[-1]:
            with data_internals.at_earlier_batch(trainer, micro_batch):
                return original(*more, arguments)

        def with_batch(place: int, hook: Wrapper, *args: Any) -> None:
            hook(*args[:place], batch, *args[place + 1 :])

        for owner in (*internals.callbacks(trainer), self._module):  # They get the batch that the outputs belong to.
            self._follow_batch_end(owner, partial(with_batch, 1 if owner is self._module else 3))
        return original(*more, arguments)

    def end_batch(self) -> None:
        step = self.engine.end_batch()
        if step.plan.verdict > Verdict.HEALTHY:  # The module's own hook runs after every callback's.
            self._follow_batch_end(self._module, partial(self._then_undo_traces, step))
            self._prepare_retries()

    def _then_undo_traces(self, step: Step, original: Wrapper, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.engine.undo_traces(step)

    def _follow_batch_end(self, owner: object, hook: Wrapper) -> None:
        self._until_next_batch = self._until_next_batch or ExitStack()
        patch(self._until_next_batch, owner, hook, "on_train_batch_end")

    def _forget_batch(self) -> None:
        if self._until_next_batch is not None:
            self._until_next_batch.close()
            self._until_next_batch = None

    # Between batches

    def check(self) -> bool:
        trainer, most_epochs = self._trainer, self._trainer.max_epochs or -1
        is_last_batch = trainer.is_last_batch and 0 < most_epochs <= trainer.current_epoch + 1
        return self.engine.check(at_end=is_last_batch or 0 <= trainer.max_steps <= trainer.global_step)

    def end_epoch(self) -> None:
        engine = self.engine
        engine.updates.release_schedulers()
        if engine.step.in_batch:  # The module's `on_train_batch_start` cut the epoch short.
            engine.step.phase = Phase.ACCUMULATING
        self.check()
        engine.incidents.samples.save()
        if self._automatic:  # Lightning drops what has accumulated.
            engine.close_step()

    def _save_checkpoint(self, original: Wrapper, filepath: Any, *args: Any, **kwargs: Any) -> None:
        engine, save = self.engine, partial(original, filepath, *args, **kwargs)
        with engine.recovery.rates.lifted(), ExitStack() as stack:
            if engine.may_act:
                why = self._checkpoints.check_before_saving(self.check)
            else:
                why = stack.enter_context(engine.saving_unchecked()) if engine.config.intervenes else ""
            if why:
                self._checkpoints.refuse(save, filepath, why)
                return
            save()
        self._checkpoints.written(filepath, weights_only=bool(args[0] if args else kwargs.get("weights_only")))

    # The end

    def finish(self, error: BaseException | None = None) -> None:
        self._forget_batch()
        if error is not None:
            return self._fail(error)
        self.engine.check(at_end=True)
        return patch(self._patches, self._trainer.strategy, self._finish_last, "on_train_end")

    def _finish_last(self, original: Wrapper) -> None:
        """A later hook may have put other weights into the model, such as an average of its own."""
        self.engine.check(at_end=True)
        self.engine.finish()
        original()

    def _fail(self, error: BaseException) -> None:
        engine = self.engine
        if (failure := lost_device.find(self.loop.state.device)) is not None:
            engine.step.phase = Phase.CLOSED  # Its batches are kept, since freeing pinned memory would now raise.
            error.add_note(lost_device.report(self._trainer, engine, failure))
        had_started = engine.status != "starting"
        engine.finish(error)
        if failure is not None or (had_started and engine.is_unfit_after(error)):
            for saver in self._trainer.checkpoint_callbacks:
                if getattr(saver, "save_on_exception", False):
                    patch(self._patches, saver, nothing, "on_exception")

    def _close_after(self, original: Wrapper, error: BaseException) -> None:
        self.close()
        original(error)

    def close(self) -> None:
        self._forget_batch()
        self._patches.close()
