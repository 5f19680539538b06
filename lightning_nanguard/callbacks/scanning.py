"""Turns a fit into one pass over its training data with no update."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers.logger import DummyLogger
from typing_extensions import override

from lightning_nanguard.adapters.lightning import internals, namespaces
from lightning_nanguard.adapters.lightning.checkpoints import SAVING_HOOKS
from lightning_nanguard.adapters.lightning.runner import ScratchLogger
from lightning_nanguard.callbacks.base import StepCallback
from lightning_nanguard.callbacks.nan_guard import NanGuardCallback
from lightning_nanguard.core.policy import ScanPolicy
from lightning_nanguard.core.samples import SampleId
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.patching import nothing, patch

_LEFT_OUT = ("EarlyStopping", "Timer", "LearningRateFinder", "BatchSizeFinder")
_EMPTY_LOG_BYTES = 100


class Scan(NanGuardCallback):
    """To the user's code it looks like their own fit, but its loggers and savers write nothing.

    With `exits`, the process ends with the scan. `checkpoint` holds the weights to scan with.
    """

    _policy_type = ScanPolicy

    def __init__(
        self, folder: str, sample_id: SampleId | None, checkpoint: dict[str, Any] | None = None, exits: bool = False
    ) -> None:
        super().__init__(dirpath=folder, sample_id=sample_id, **ScanPolicy.keywords)
        self._checkpoint, self._exits = checkpoint, exits
        self._patches = ExitStack()

    def run(self, model: Any, data: Any, callbacks: Any = None, logger: Any = True, **arguments: Any) -> None:
        defaults = {"devices": 1, "max_epochs": -1 if "max_steps" in arguments else 1000, "enable_model_summary": False}
        others = callbacks if isinstance(callbacks, list) else [*filter(None, [callbacks])]
        namespace = pl if isinstance(model, pl.LightningModule) else namespaces.legacy
        trainer = namespace.Trainer(
            callbacks=[self, *others], logger=bool(logger) and DummyLogger(), **defaults | arguments
        )
        attached = internals.attached_trainer(model)
        try:
            trainer.fit(model, data)
        finally:
            model.trainer = attached
            self._patches.close()

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        trainer.callbacks = [  # type: ignore[attr-defined]
            each
            for each in internals.callbacks(trainer)
            if each is self or not (isinstance(each, StepCallback) or any(is_a(each, name) for name in _LEFT_OUT))
        ]
        super().setup(trainer, pl_module, stage)
        self._reset()
        stack = self._patches
        for logger in trainer.loggers:
            if is_a(logger, "TensorBoardLogger") and trainer.is_global_zero:
                _take_back_empty_log(logger)
        trainer.loggers = [ScratchLogger(stack) for _ in trainer.loggers]
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        patch(stack, trainer, nothing, "save_checkpoint")
        patch(stack, trainer.fit_loop.epoch_loop, nothing, "update_lr_schedulers")
        for saver in trainer.checkpoint_callbacks:
            patch(stack, saver, nothing, *SAVING_HOOKS)

    @override
    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.pop("loops", None)  # Or only the rest of its epoch would be scanned.
        checkpoint["epoch"], checkpoint["global_step"] = _within_the_run(trainer, checkpoint)

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._checkpoint is not None:
            pl_module.on_load_checkpoint(self._checkpoint)
            pl_module.load_state_dict(self._checkpoint["state_dict"], strict=pl_module.strict_loading)
            internals.set_progress(trainer, *_within_the_run(trainer, self._checkpoint))

    @override
    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, *args, **kwargs)
        if trainer.num_training_batches == float("inf") and 0 <= trainer.max_steps <= self._history.steps:
            trainer.should_stop = True
        internals.step_counter(trainer).completed = _within_the_run(trainer, {"global_step": trainer.global_step})[1]

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        trainer.should_stop = True
        if self._exits and self._fit:  # Ahead of the script's own hooks, which may save what they take for trained.
            self._fit.engine.finish()
            raise SystemExit(int(bool(self.incidents)))


def _take_back_empty_log(logger: Any) -> None:
    """Lightning has opened an event file ahead of any callback, and with it a new `version_N`."""
    logger.experiment.close()
    with suppress(OSError):
        for path in Path(logger.log_dir).glob(f"events.out.tfevents.*.{os.getpid()}.*"):
            if path.stat().st_size < _EMPTY_LOG_BYTES:
                path.unlink()
        os.rmdir(logger.log_dir)  # Only if it is empty.


def _within_the_run(trainer: pl.Trainer, progress: dict[str, Any]) -> tuple[int, int]:
    """The epoch and the step stay short of the run's end, so that a whole epoch is scanned on a schedule in range."""
    limits = {"epoch": trainer.max_epochs or -1, "global_step": trainer.max_steps}
    epoch, step = (min(progress.get(key, 0), most - 1 if most > 0 else 2**62) for key, most in limits.items())
    return epoch, step
