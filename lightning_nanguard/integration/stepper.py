"""Stands around the optimizer step, to call it off or to take it at a lower learning rate."""

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from lightning_nanguard.runtime import compat, shadow, state


class _CalledOff(Exception):
    """Leaves `optimizer.step` from within its closure, before clipping and before any update."""


class Stepper:
    """Skips a step by never entering the optimizer's update, which holds for any optimizer and any clipping."""

    def __init__(self, trainer: Trainer, scaler: GradScaler | None) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._scaler = scaler
        self._blame_scale = False
        self._for_this_step = ExitStack()
        self._for_this_batch = ExitStack()
        self._until_next_batch = ExitStack()
        self.holding = False
        self._closure: Callable[[], Any] = shadow.do_nothing
        self._result: Any = None
        self._rewind: Callable[[], None] | None = None
        self._hook: str | None = None
        self.stepping = False
        self.lr_factor = 1.0

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Wraps `Precision.optimizer_step`."""
        self._closure = closure
        self._enter(optimizer)
        try:
            return original(optimizer, model=model, closure=self._run_closure, **kwargs)
        except _CalledOff:
            return self._skip(optimizer)
        finally:
            self._leave()

    def _run_closure(self) -> Any:
        self._result = self._closure()
        return self._result

    def _enter(self, optimizer: Optimizer) -> None:
        self.stepping = True
        self._hook = compat.current_hook(self._module)
        self._rewind = _keep_iterate(optimizer) if isinstance(optimizer, LBFGS) else None
        if self.lr_factor != 1:
            # The cut is for the update alone. No scheduler sees it, so none can undo or compound it.
            for group in optimizer.param_groups:
                if group.get("lr") is not None:
                    self._for_this_step.enter_context(shadow.replaced_item(group, "lr", group["lr"] * self.lr_factor))

    def _skip(self, optimizer: Optimizer) -> Any:
        self._for_this_step.close()
        compat.set_current_hook(self._module, self._hook)
        if self._rewind is not None:
            self._rewind()
        self._settle_scaler(optimizer)
        optimizer.zero_grad(set_to_none=True)
        return self._result

    def _leave(self) -> None:
        self.stepping = False
        self._closure, self._result, self._rewind = shadow.do_nothing, None, None
        if self.lr_factor != 1:
            self._for_this_step.close()

    def uncompiled_step(self) -> Callable[..., Any]:
        """`optimizer_step` for a compiled `training_step`. Dynamo leaves our part alone, and compiles the update."""
        for name in ("_enter", "_skip", "_leave"):
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        return partial(torch.compiler.disable(Stepper.optimizer_step, recursive=False), self)

    def call_off(self, optimizer: Optimizer, blame_scale: bool) -> None:
        """Skip the step that is under way, once every `on_before_optimizer_step` has seen its gradients.

        With `blame_scale` the scaler backs off as it would have; otherwise it stays as it is.
        """
        if not self.stepping:  # The step went to the optimizer directly, which then passes over what has no gradient.
            optimizer.zero_grad(set_to_none=True)
            return

        @torch.compiler.disable
        def then_leave(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            raise _CalledOff

        self._blame_scale = blame_scale
        self._for_this_step.enter_context(shadow.wrapped(self._module, "on_before_optimizer_step", then_leave))

    def _settle_scaler(self, optimizer: Optimizer) -> None:
        if self._scaler is None or compat.scale_tensor(self._scaler) is None:
            return
        if self._blame_scale:
            if not compat.is_unscaled(self._scaler, optimizer):
                self._scaler.unscale_(optimizer)
            self._scaler.update()
        else:
            self._scaler.update(self._scaler.get_scale())  # This only forgets the step's record of Infs.

    def hold_schedulers(self, optimizer: Optimizer) -> None:
        """Keep the optimizer's step schedulers where they are for this batch."""
        trainer = self._trainer
        for config in trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            if self._module.automatic_optimization:
                if config.interval == "step":
                    self._until_next_batch.enter_context(shadow.replaced(config, "frequency", sys.maxsize))
                continue
            # Only its count tells whether the user steps a scheduler every batch or at the end of an epoch.
            per_step = not trainer.is_last_batch or getattr(scheduler, "last_epoch", 0) > trainer.current_epoch
            if per_step and getattr(scheduler, "optimizer", optimizer) is optimizer:
                self._for_this_batch.enter_context(shadow.replaced(scheduler, "step", shadow.do_nothing))
        self.holding = True

    def end_batch(self) -> None:
        """Let go of the manual schedulers, before a checkpoint saves their attributes."""
        self._for_this_batch.close()

    def release(self) -> None:
        """Let go of everything. Plateau schedulers step after validation, so this waits for the next batch."""
        if self.holding:
            self.holding = False
            self._for_this_batch.close()
            self._until_next_batch.close()

    def close(self) -> None:
        self._for_this_step.close()
        self.release()


def _keep_iterate(optimizer: Optimizer) -> Callable[[], None]:
    """LBFGS moves the weights between the calls of its closure, so a skip has to take them back."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    saved_weights = [weight.detach().clone() for weight in weights]
    saved_state = {
        weight: {key: value.clone() if torch.is_tensor(value) else copy.copy(value) for key, value in entries.items()}
        for weight, entries in optimizer.state.items()
    }

    def rewind() -> None:
        for weight, saved in zip(weights, saved_weights, strict=True):
            state.overwrite(weight, saved)
        optimizer.state.clear()
        optimizer.state.update(saved_state)

    return rewind
