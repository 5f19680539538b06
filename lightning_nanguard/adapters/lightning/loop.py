"""A Trainer, as the engine sees it."""

import os
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.adapters.lightning.logged_values import LightningLoggedValues
from lightning_nanguard.adapters.lightning.loggers import loggers_of
from lightning_nanguard.adapters.lightning.runner import LightningStepRunner
from lightning_nanguard.core import files
from lightning_nanguard.core.console import Console
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import TrainingState

_HOLD_NO_WEIGHTS = ("Checkpoint", "SpikeDetection", "StepCallback")


class LightningState(TrainingState):
    framework_attributes = frozenset({*vars(LightningModule()), *internals.LATER_ATTRIBUTES})

    def __init__(self, trainer: Trainer) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        super().__init__(trainer.lightning_module, trainer.strategy.root_device, scaler, trainer.model)
        self._trainer, self.logged = trainer, LightningLoggedValues(trainer)

    @property
    def optimizers(self) -> Sequence[Optimizer]:  # type: ignore[override]
        return self._trainer.optimizers

    @property
    def schedulers(self) -> Sequence[Any]:  # type: ignore[override]
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def step_schedulers(self, optimizer: Optimizer) -> Sequence[Any]:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return [config.scheduler for config in trainer.lr_scheduler_configs if config.interval == "step"]
        # Only its count tells whether the user steps a scheduler every batch or at the end of an epoch.
        own = (each for each in self.schedulers if getattr(each, "optimizer", optimizer) is optimizer)
        return [
            each for each in own if not trainer.is_last_batch or getattr(each, "last_epoch", 0) > trainer.current_epoch
        ]

    def averages(self) -> dict[str, Tensor]:
        return {
            f"{type(callback).__name__}[{index}].{name}": tensor
            for index, callback in enumerate(internals.averaging_callbacks(self._trainer))
            for name, tensor in internals.averaged_tensors(callback).items()
        }

    def callbacks(self) -> dict[str, Any]:
        averaging = internals.averaging_callbacks(self._trainer)  # Their `state_dict` holds no weights.
        return {
            f"{type(callback).__name__}[{index}]": callback
            for index, callback in enumerate(internals.callbacks(self._trainer))
            if callback not in averaging and not any(is_a(callback, name) for name in _HOLD_NO_WEIGHTS)
        }

    def after_skip(self) -> None:
        is_counted_later = self._trainer.lightning_module.automatic_optimization
        internals.mark_averaged(self._trainer, self._trainer.global_step + is_counted_later)

    def after_error(self) -> None:
        internals.untoggle(self._trainer.lightning_module)

    def after_restore(self) -> None:
        for stopper in self._trainer.early_stopping_callbacks:
            stopper.wait_count = 0
        for callback in internals.averaging_callbacks(self._trainer):
            internals.seed_empty_average(callback, self._trainer.lightning_module)


def _log_dir(trainer: Trainer, fit_id: str) -> str:
    """The logger's folder for this run or, where it has none, a new one."""
    for logger in trainer.loggers:
        if is_a(logger, "TensorBoardLogger") or is_a(logger, "CSVLogger"):
            return os.fspath(logger.log_dir or "")
    return files.join(
        os.fspath(trainer.default_root_dir), f"nanguard_runs/{time.strftime('%Y%m%d-%H%M%S')}-{fit_id[:6]}"
    )


def loop_of(trainer: Trainer) -> Loop:
    state, console = LightningState(trainer), Console(trainer.is_global_zero)
    ranks = Ranks(state.wrapped, state.device, trainer.global_rank, trainer.world_size, trainer.num_nodes)
    return Loop(
        state,
        LightningStepRunner(trainer, state, ranks.sharded),
        ranks,
        console,
        loggers_of(trainer, console),
        position=internals.position_reader(trainer),
        step_number=partial(internals.logger_step, trainer),
        log_dir=partial(_log_dir, trainer),
        accumulation=partial(getattr, trainer, "accumulate_grad_batches"),
        reports_scaled_losses=True,
    )
