"""Turns a fit into one pass over its training data with no update, which names every bad sample."""

import os
import uuid
from contextlib import ExitStack, suppress
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers.logger import DummyLogger
from typing_extensions import override

from lightning_nanguard.adapters.lightning import internals, namespaces
from lightning_nanguard.callbacks.base import StepCallback
from lightning_nanguard.callbacks.nan_guard import NanGuardCallback
from lightning_nanguard.core import files, wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.formats import bad_samples, incidents
from lightning_nanguard.core.policy import ScanPolicy
from lightning_nanguard.core.records import Incident, TrainingHaltedError
from lightning_nanguard.core.samples import SampleId
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents
from lightning_nanguard.runtime import checkpoint_files
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.patching import nothing, patch

_LEFT_OUT = ("Checkpoint", "EarlyStopping", "Timer", "LearningRateFinder", "BatchSizeFinder")


class Scan(NanGuardCallback):
    """With `exits`, the process ends with the scan. `checkpoint` holds the weights to scan with."""

    _policy_type = ScanPolicy

    def __init__(
        self, root: str, sample_id: SampleId | None, checkpoint: dict[str, Any] | None = None, exits: bool = False
    ) -> None:
        self.folder = files.join(root, f"nanguard_runs/scan-{uuid.uuid4().hex[:8]}")
        # Only the batch without its bad samples shows whether it has others, of another cause.
        super().__init__(on_bad_samples="replace", max_snapshot_gb=0, dirpath=self.folder, sample_id=sample_id)
        self._checkpoint, self._exits, self._max_steps = checkpoint, exits, -1

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        trainer.callbacks = [  # type: ignore[attr-defined]
            each
            for each in internals.callbacks(trainer)
            if each is self or not (isinstance(each, StepCallback) or any(is_a(each, name) for name in _LEFT_OUT))
        ]
        trainer.loggers = [DummyLogger() for _ in trainer.loggers]
        trainer.limit_val_batches = trainer.num_sanity_val_steps = 0
        self.folder = trainer.strategy.broadcast(self.folder)
        patch(ExitStack(), trainer, nothing, "save_checkpoint")  # This Trainer is not used again.
        trainer.fit_loop.epoch_loop.update_lr_schedulers = nothing  # type: ignore[method-assign]
        super().setup(trainer, pl_module, stage)
        self._reset()

    @override
    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.pop("loops", None)  # Or only the rest of its epoch would be scanned.

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._checkpoint is not None:
            pl_module.on_load_checkpoint(self._checkpoint)
            pl_module.load_state_dict(self._checkpoint["state_dict"], strict=pl_module.strict_loading)
            internals.set_progress(trainer, self._checkpoint.get("epoch", 0), self._checkpoint.get("global_step", 0))
        loop, self._max_steps = trainer.fit_loop, trainer.max_steps
        loop.max_epochs = loop.epoch_loop.max_steps = -1

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.fit_loop.max_epochs = trainer.current_epoch + 1
        if trainer.num_training_batches == float("inf") and self._max_steps >= 0:
            trainer.fit_loop.epoch_loop.max_steps = trainer.global_step + self._max_steps
        super().on_train_start(trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if self._exits:  # Ahead of the script's own hooks, which may save what they take for a trained model.
            raise SystemExit(int(bool(self.incidents)))
        self._report(trainer)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._report(trainer, is_whole=self._exits and isinstance(exception, SystemExit) and exception.code in (0, 1))

    def _report(self, trainer: pl.Trainer, is_whole: bool = True) -> None:
        history, found = self._history, self.incidents
        scanned = f"{wording.count(history.samples, 'sample')} in " * bool(history.samples)
        last = f"NanGuard: {'scanned' if is_whole else 'the scan stopped after'} {scanned}"
        last += f"{wording.count(history.steps, 'step')}, and found {wording.count(len(found), 'cause')}."
        if count := len(history.bad_samples):
            last += f" {files.join(self.folder, bad_samples.FILE)} lists {wording.count(count, 'bad sample')}."
        Console(trainer.is_global_zero).say(wording.printable("\n\n".join(["", *map(str, found), last])[1:]))


def scan(
    model: pl.LightningModule,
    data: Any,
    *,
    ckpt_path: str | os.PathLike[str] | None = None,
    sample_id: SampleId | None = None,
    **trainer_arguments: Any,
) -> list[Incident]:
    """Run ``training_step`` and backward over a whole dataset with no update, and name every bad sample.

    It prints a report for each cause, writes ``bad_samples.jsonl``, and leaves ``model`` as it was.

    Args:
        model: The LightningModule.
        data: A loader or a datamodule, as for ``trainer.fit``.
        ckpt_path: A checkpoint whose weights to scan with, such as the last one of a run that has died.
        sample_id: As for :class:`NanGuardCallback`.
        trainer_arguments: For the ``Trainer``, such as the run's ``precision``. By default it uses one device.

    Returns:
        One incident for each cause. The list is empty if all is finite.

    Raises:
        ValueError: If ``ckpt_path`` cannot be read.
    """
    checkpoint = None if ckpt_path is None else checkpoint_files.load(os.fspath(ckpt_path))
    if checkpoint is not None and "state_dict" not in checkpoint:
        checkpoint = {"state_dict": checkpoint}
    root = os.fspath(trainer_arguments.get("default_root_dir") or os.getcwd())
    callback, others = Scan(root, sample_id, checkpoint), trainer_arguments.pop("callbacks", None) or []
    defaults = {"devices": 1, "max_epochs": 1, "logger": False, "enable_model_summary": False}
    namespace = pl if isinstance(model, pl.LightningModule) else namespaces.legacy
    trainer = namespace.Trainer(
        callbacks=[callback, *(others if isinstance(others, list) else [others])], **defaults | trainer_arguments
    )
    contents = ModuleContents(model)
    for tensor in contents.tensors.values():
        contents.before_write(tensor)
    with ExitStack() as stack, suppress(TrainingHaltedError):
        stack.callback(contents.restore)
        stack.callback(setattr, model, "trainer", internals.attached_trainer(model))
        for weight in model.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        trainer.fit(model, data)
    if callback.incidents or not files.exists(callback.folder):
        return callback.incidents
    return list(map(incidents.read, incidents.find(callback.folder)))  # Only the files of spawned ranks tell.
