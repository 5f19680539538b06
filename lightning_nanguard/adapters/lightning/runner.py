"""Calls a LightningModule's step outside Lightning's loop, for a replay."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.core.records import Stage
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.runtime import containers, precision, results
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.patching import nothing, patch, restored
from lightning_nanguard.runtime.runner import StepRunner, only_closure
from lightning_nanguard.runtime.state import TrainingState

_DEFAULT_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}


class ScratchLogger(DummyLogger):
    """Logs nothing. Code that writes into its folder gets one that is removed when `stack` is closed."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._folder = functools.cache(lambda: stack.enter_context(tempfile.TemporaryDirectory()))

    @property
    def log_dir(self) -> str:
        return self._folder()

    save_dir = root_dir = log_dir


class LightningStepRunner(StepRunner):
    def __init__(self, trainer: Trainer, state: TrainingState, sharded: bool = False) -> None:
        super().__init__(state, sharded)
        self._trainer, self._module = trainer, trainer.lightning_module
        self.automatic = self._module.automatic_optimization
        self.autocast_dtype = precision.AUTOCAST_DTYPES.get(trainer.precision)
        self.default_dtype = _DEFAULT_DTYPES.get(trainer.precision, self.default_dtype)

    def detach(self, stack: ExitStack, position: Position) -> None:
        trainer, self.has_synchronized = self._trainer, False
        for module in self._module.modules():
            if is_a(module, "LightningModule"):
                patch(stack, module, self._log, "log")
                patch(stack, module, nothing, "print")
        patch(stack, trainer, nothing, "save_checkpoint")
        patch(stack, trainer.strategy, only_closure, "optimizer_step")
        stack.callback(setattr, trainer, "should_stop", trainer.should_stop)
        stack.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [ScratchLogger(stack) for _ in trainer.loggers]
        self._go_back(stack, position)

    def _go_back(self, stack: ExitStack, position: Position) -> None:
        trainer = self._trainer
        stack.enter_context(internals.at_position(trainer, position))
        stack.callback(internals.set_current_hook, self._module, internals.current_hook(self._module))
        internals.set_current_hook(self._module, "training_step")
        internals.untoggle(self._module)
        stack.enter_context(restored(trainer.state))
        trainer.training = True

    def _log(self, original: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self.has_synchronized |= bool(kwargs.get("sync_dist"))

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._trainer.precision_plugin.train_step_context()

    def run(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> Any:
        def manual_backward(original: Any, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            backward(loss, *args, **kwargs)

        strategy = self._trainer.strategy
        with ExitStack() as stack:
            patch(stack, strategy, manual_backward, "backward")
            # Pass by DDP's wrapper, which would communicate, but not by FSDP's, which gathers the weights.
            if self.sharded:
                return type(strategy).training_step(strategy, *arguments)
            return self._module.training_step(*arguments)

    def before_backward(self, loss: Tensor) -> None:
        self._module.on_before_backward(loss)

    def after_backward(self) -> None:
        self._module.on_after_backward()
        if self.automatic:
            for optimizer in self._trainer.optimizers:
                self._module.on_before_optimizer_step(optimizer)


class LightningEvaluationRunner(LightningStepRunner):
    """Repeats the validation step that has just run, so eval mode and inference mode are still as that found them."""

    def __init__(self, trainer: Trainer, state: TrainingState, stage: Stage, sharded: bool) -> None:
        super().__init__(trainer, state, sharded)
        self.stage = stage
        self._logged: dict[str, Tensor] = {}
        self._metrics = results.metrics_of(self._module)
        self._spoiled = results.find_bad(results.of_state(self._module, self._metrics))

    def gathered(self) -> dict[str, Tensor]:
        """What the module holds for the end of the loop, but for that which was not finite when the loop began."""
        return {k: v for k, v in results.of_state(self._module, self._metrics).items() if k not in self._spoiled}

    def _go_back(self, stack: ExitStack, position: Position) -> None:
        stack.callback(self._logged.clear)

    def _log(self, original: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._logged.update(results.of_logged(name, value))

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._trainer.precision_plugin.val_step_context()

    def run(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> dict[str, Tensor]:
        given = containers.tensors_in(arguments[0])  # The step may add its results to the batch.
        output = self._module.validation_step(*arguments)
        return self._logged | results.of_output(output, given) | self.gathered()
