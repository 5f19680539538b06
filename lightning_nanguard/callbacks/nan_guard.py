from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_nanguard.adapters.guard import Guard
from lightning_nanguard.adapters.lightning import internals, spawned
from lightning_nanguard.adapters.lightning.evaluation import GuardedEvaluation
from lightning_nanguard.adapters.lightning.fit import GuardedFit
from lightning_nanguard.adapters.lightning.loaders import LoaderTracker
from lightning_nanguard.callbacks.base import StepCallback, runs_on_xla
from lightning_nanguard.core import config
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.formats import callback_state
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Incident, Stage
from lightning_nanguard.core.samples import SampleId


class NanGuardCallback(Guard, StepCallback[GuardedFit]):
    """Skips bad steps, rolls back a run that has gone NaN, and names the cause. It leaves a finite run as it is.

    A *fault* is a step with a non-finite gradient or buffer, or an exception that a non-finite value caused. The AMP
    scaler's overflows are left to it. ``docs/decisions.md`` has the two tables by which the guard decides. It also logs
    all that :class:`LossScaleMonitor` and :class:`GradientMonitor` do.

    It waits for the device once per optimizer step, and a few more times for a snapshot, a validation or a checkpoint.

    Args:
        action: ``"halt"`` halts in place of a rollback, and at ``patience``. ``"warn"`` only reports.
        patience: After this many steps in a row with a fault or a non-finite loss, ask whether the weights cause it.
        max_fault_rate: Halt once over this share of the last ``fault_window`` steps was skipped or replaced.
        fault_window: See ``max_fault_rate``. In a younger run it is the steps so far, and 100 at least.
        min_loss_scale: The loss scale is clamped to this minimum, at which an overflow is a fault.
        max_rollbacks: After this many rollbacks, halt.
        rollback_lr_factor: A rollback multiplies the learning rate by this, unless the trouble was a one-off.
        rollback_reset_steps: This many applied steps without a rollback double a cut rate, and reset the count.
        rollback_on_spike: ``True`` skips outsized gradients, and rolls back a run that has looked lost for 75 steps.
            ``None`` does so only once the run has been rolled back, and ``False`` never does.
        snapshot_every_n_steps: Applied steps between snapshots. By default 100, or more for a large model.
        max_snapshot_gb: Host memory for snapshots, per process. By default a quarter of what is available, shared by
            the node's ranks. 0 keeps none.
        hold_scheduler_on_overflow: Hold step schedulers on overflows as well as on faults.
        catch_errors: Treat an exception as a fault if a replay ties it to a non-finite value. ``False`` raises it,
            with the report as a note.
        on_bad_samples: ``"replace"`` puts good samples in place of the bad ones and takes the step after all.
            ``"auto"`` does so from the fifth such step in 100 on. ``"skip_step"`` never does, and keeps no
            validation batch out of the means.
        diagnose: Replay a faulty step to find its cause. ``False`` never replays your code.
        diagnosis_timeout: Seconds for one diagnosis, checked between ops.
        save_reproductions: How many incidents also save their batch, RNG state and weights in their folder, for
            :func:`replay`. ``None`` saves one, without the batch's text, beside the Trainer's checkpoints if it writes
            any. With 0, no id of a sample is kept either.
        dirpath: The folder or fsspec URL for incidents. By default ``nanguard/`` in a folder that is this run's alone.
            If the Trainer writes no checkpoints, a halt writes one only if this is given.
        sample_id: ``(dataset, index) -> str``, your name for a bad sample. It gets the dataset behind any ``Subset``
            or ``ConcatDataset``, and the index into that. It is no key of a YAML file.

    Raises:
        ValueError: If a value is out of range.

    Example::

        trainer = Trainer(callbacks=[NanGuardCallback()])
    """

    _attachments = ("_fit", "_evaluation", "_loaders")

    def __init__(
        self,
        *,
        action: Literal["rollback", "halt", "warn"] = "rollback",
        patience: int = 10,
        max_fault_rate: float = 0.5,
        fault_window: int = 1000,
        min_loss_scale: float = 1e-4,
        max_rollbacks: int = 3,
        rollback_lr_factor: float = 0.1,
        rollback_reset_steps: int = 1000,
        rollback_on_spike: bool | None = None,
        snapshot_every_n_steps: int | None = None,
        max_snapshot_gb: float | None = None,
        hold_scheduler_on_overflow: bool = False,
        catch_errors: bool = True,
        on_bad_samples: Literal["auto", "skip_step", "replace"] = "auto",
        diagnose: bool = True,
        diagnosis_timeout: float = 60,
        save_reproductions: int | None = None,
        dirpath: str | Path | None = None,
        sample_id: SampleId | None = None,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name in config.Config.model_fields}
        super().__init__()
        self._configure(keywords, sample_id, type(self).__name__)
        self._spawned_state = spawned.new_path(self)
        self._evaluation: GuardedEvaluation | None = None
        self._loaders: LoaderTracker | None = None

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._follow_loaders(trainer, stage)
        if stage == "fit" and (internals.detects_anomalies(trainer) or torch.is_anomaly_enabled()):
            Console(trainer.is_global_zero).warn(
                "`detect_anomaly=True` raises at the first NaN in backward, even at an fp16 overflow, before"
                " the guard can skip or diagnose the step. Turn it off to let the guard work."
            )

    def _follow_loaders(self, trainer: pl.Trainer, stage: str) -> None:
        self._release_loaders()
        config = self._config
        if config.diagnose and not runs_on_xla(trainer) and self is _guards(trainer)[0]:
            self._loaders = LoaderTracker(trainer, config, self._samples_to_avoid, self._sample_id)
        if stage == "fit" and config.on_bad_samples == "replace" and not config.may_replace_samples:
            why = '`action="warn"` never intervenes' if config.diagnose else "`diagnose=False` finds no bad sample"
            Console(trainer.is_global_zero).warn(f'`on_bad_samples="replace"` does nothing, since {why}.')

    def _release_loaders(self) -> None:
        if self._loaders is not None:
            self._loaders.close()
            self._loaders = None

    @override
    def _latest_history(self) -> RunHistory:
        if (state := spawned.collect(self._spawned_state)) is not None:
            self._load(state)
        return self._history

    def __getstate__(self) -> dict[str, Any]:
        self._latest_history()
        return super().__getstate__() | {
            "_config": self._config.model_dump(),
            "_policy": callback_state.policy_to_dict(self._run),
            "_run": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_sample_id": None, "_spawned_state": ""} | state)
        self._config = config.Config.model_validate(state["_config"])
        self._run = callback_state.policy_from_dict(vars(self).pop("_policy"))

    @override
    def _attach(self, trainer: pl.Trainer) -> GuardedFit | None:
        notify = self._lead(trainer)
        policy = self._policy_type(self._config, self._run)
        return notify and GuardedFit(trainer, self._history, policy, notify, self._loaders)

    def _lead(self, trainer: pl.Trainer, warns: bool = True) -> Callable[[Incident], None] | None:
        """Of several guards the first acts, and gets a way to tell all of an incident. The others show its totals."""
        first, *others = _guards(trainer)
        if self is not first:
            return None
        for other in others:
            other._follow(self, Console(warns and trainer.is_global_zero))

        def notify(incident: Incident) -> None:
            for guard in (self, *others):
                guard.on_incident(trainer, incident)

        return notify

    def _follow(self, first: "NanGuardCallback", console: Console) -> None:
        self._history, self._run = first._history, first._run
        if self._config != first._config:
            console.warn(
                f"there are several guards. The first acts, and the keywords of {type(self).__name__} are ignored."
            )

    def _begin_evaluation(self, trainer: pl.Trainer, stage: Stage) -> None:
        self._drop_evaluation()
        if not runs_on_xla(trainer) and (notify := self._lead(trainer, warns=False)) is not None:
            self._evaluation = GuardedEvaluation(
                trainer,
                stage,
                self._config,
                self._history,
                notify,
                self._fit,
                self._loaders,
                not self._policy_type.trains,
            )

    def _drop_evaluation(self) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    @override
    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit is not None:
            self._fit.engine.begin_epoch()

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit is not None:
            self._fit.end_epoch()

    @override
    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit is not None:
            self._fit.check()
        self._begin_evaluation(trainer, "validate")

    @override
    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin_evaluation(trainer, "test")

    @override
    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin_evaluation(trainer, "predict")

    @override
    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.begin_batch(batch_idx, dataloader_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @override
    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._evaluation is not None:
            self._evaluation.before_means()

    @override
    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._evaluation is not None:
            self._evaluation.end()
        self._drop_evaluation()
        if self._fit is not None:
            self._fit.engine.put_back_buffers()

    on_test_end = on_predict_end = on_validation_end

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._drop_evaluation()
        self._release_loaders()
        super().on_exception(trainer, pl_module, exception)
        spawned.leave(trainer, self._spawned_state, self)

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._release_loaders()
        super().teardown(trainer, pl_module, stage)
        spawned.leave(trainer, self._spawned_state, self)


def _guards(trainer: pl.Trainer) -> list[NanGuardCallback]:
    return [each for each in internals.callbacks(trainer) if isinstance(each, NanGuardCallback)]
