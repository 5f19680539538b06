"""What the callbacks have in common."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_nanguard.core.history import Ledger
from lightning_nanguard.monitor import Watch
from lightning_nanguard.runtime import compat, shadow
from lightning_nanguard.runtime.capture import MAX_MICRO_BATCHES

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    import pytorch_lightning

    class Callback(pl.Callback, pytorch_lightning.Callback):
        """Serves the Trainers of both namespaces."""


class Watcher(Callback):
    """A callback that measures every training step, and keeps its totals through a checkpoint."""

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._watch: Watch | None = None
        self._stage = "fit"

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._release()
        self._stage = stage
        if stage != "fit":
            return
        if compat.is_a(trainer.strategy, "DeepSpeedStrategy"):
            raise ValueError(
                f"{type(self).__name__} does not support DeepSpeed, whose engine scales, clips and steps out of a"
                " callback's sight. Remove the callback, or shard with FSDP."
            )
        if trainer.fit_loop.total_batch_idx < 0:  # A new run. If it resumes one, the checkpoint is loaded after this.
            self._reset()

    def _reset(self) -> None:
        self._ledger = Ledger()

    def _begin(self, watch: Watch, pl_module: pl.LightningModule) -> None:
        self._watch = watch
        if (
            not pl_module.automatic_optimization
        ):  # These hooks run inside `training_step`, where Dynamo would trace them.
            for hook in ("on_before_backward", "on_after_backward", "on_before_optimizer_step"):
                watch.installed.enter_context(shadow.replaced(self, hook, torch.compiler.disable(getattr(self, hook))))

    def _release(self) -> None:
        if self._watch is not None:
            self._watch.installed.close()
            self._watch = None

    def _may_scan_early(self, trainer: pl.Trainer) -> bool:
        """Whether gradients stay as they are from `on_after_backward` until this callback judges them."""
        callbacks = compat.callbacks(trainer)
        position = callbacks.index(self)
        later = [*callbacks[position + 1 :], trainer.lightning_module]
        between = [(other, "on_after_backward") for other in later]
        between += [(other, "on_before_optimizer_step") for other in callbacks[:position]]
        return not any(compat.overrides(other, hook) for other, hook in between if not isinstance(other, Watcher))

    @override
    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._watch is not None:
            self._watch.before_backward(loss)

    @override
    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._watch is not None:
            self._watch.meter.after_backward()

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._release()

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._ledger.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `test(ckpt_path=...)` must not turn the totals back, nor a learning rate finder in mid-run.
        if self._stage == "fit" and self._watch is None:
            self._load(state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._ledger = Ledger.from_state_dict(state_dict)


class Monitor(Watcher):
    """A watcher that only observes. It stands down beside a guard, which logs the same values."""

    _logs_gradients: bool

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        watchers = [callback for callback in compat.callbacks(trainer) if isinstance(callback, Watcher)]
        if all(isinstance(watcher, Monitor) for watcher in watchers):
            watch = Watch(
                trainer,
                self._ledger,
                scale=not self._logs_gradients,
                gradients=self._logs_gradients,
                timeline=self is watchers[0],
                scan_early=self._may_scan_early(trainer),
            )
            self._begin(watch, pl_module)

    @override
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._watch is not None:
            self._watch.read(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (watch := self._watch) is None:
            return
        if len(watch.meter.losses) >= MAX_MICRO_BATCHES:
            watch.read(None)
        if (reading := watch.reading) is not None:
            watch.count(reading, skipped=reading.skipped_by_scaler)
            watch.report(reading)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._watch is not None:
            self._watch.flush("finished")

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if self._watch is not None:
            self._watch.flush("failed")
        self._release()
