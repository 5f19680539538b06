import os
from pathlib import Path
from typing import Any, Literal, Self

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_nanguard.callbacks.base import StepCallback
from lightning_nanguard.core import config
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.records import Incident, Stats
from lightning_nanguard.integration import internals
from lightning_nanguard.integration.adapters import GuardedFit


class NanGuardCallback(StepCallback):
    """Skips steps whose loss or gradients are not finite, rolls back or halts if that persists, and names the cause.

    A *fault* is a step with a non-finite loss, gradient or buffer. The AMP scaler's routine overflows are not faults:
    they are counted and otherwise left alone. The guard also logs all that :class:`LossScaleMonitor` and
    :class:`GradientMonitor` do.

    Args:
        action: What to do about persistent faults. ``"halt"`` keeps no snapshots. ``"warn"`` reports, and never
            skips or intervenes.
        patience: This many faults in a row are persistent.
        max_fault_rate: So are more than ``max_fault_rate * fault_window`` faults in the last ``fault_window`` steps.
        fault_window: See ``max_fault_rate``.
        min_loss_scale: A loss scale that sinks to this is persistent too. The scale is clamped to this minimum.
        max_rollbacks: After this many rollbacks, halt.
        rollback_lr_factor: Multiplies the learning rate at each rollback from the second on.
        rollback_reset_steps: This many applied steps after a rollback lift the cut and reset the count of rollbacks.
        rollback_on_spike: Treat a finite spike of the loss or gradient norm by orders of magnitude as persistent.
            Otherwise it only warns.
        snapshot_every_n_steps: How many applied steps lie between snapshots.
        max_snapshot_gb: Host memory for snapshots, per process. By default a quarter of what is available, shared by
            the node's ranks.
        hold_scheduler_on_overflow: Hold step schedulers on routine overflows as well as on faults.
        diagnose: Replay a faulty step to find its cause. ``False`` never replays your code.
        diagnosis_timeout: Seconds for one diagnosis, checked between ops.
        save_reproductions: How many incidents also save their batch, RNG state and weights for :func:`replay`.
            0 writes no training data.
        dirpath: The folder or fsspec URL for incidents and the halt checkpoint. By default ``nanguard/`` in a folder
            that is this run's alone.

    Raises:
        ValueError: If a value is out of range.

    Example::

        trainer = Trainer(callbacks=[NanGuardCallback()])
    """

    def __init__(
        self,
        *,
        action: Literal["rollback", "halt", "warn"] = "rollback",
        patience: int = 10,
        max_fault_rate: float = 0.5,
        fault_window: int = 100,
        min_loss_scale: float = 1e-4,
        max_rollbacks: int = 3,
        rollback_lr_factor: float = 0.5,
        rollback_reset_steps: int = 1000,
        rollback_on_spike: bool = False,
        snapshot_every_n_steps: int = 100,
        max_snapshot_gb: float | None = None,
        hold_scheduler_on_overflow: bool = False,
        diagnose: bool = True,
        diagnosis_timeout: float = 60,
        save_reproductions: int = 1,
        dirpath: str | Path | None = None,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name in config.Config.model_fields}
        super().__init__()
        self._config = config.validate(keywords, type(self).__name__)
        self._policy = Policy(self._config)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Build a guard from a YAML file whose keys are the constructor's keywords. ``overrides`` win over the file.

        Raises:
            ValueError: For an unknown or duplicate key, a value out of range, or a file over 1 MB.
        """
        config.validate(overrides, f"{cls.__name__}.from_yaml")
        return cls(**config.read_yaml(path) | overrides)

    @property
    def stats(self) -> Stats:
        """The run's counts of ``steps``, ``faults``, ``overflows``, ``skipped_steps`` and ``rollbacks``."""
        return self._history.stats

    @property
    def incidents(self) -> list[Incident]:
        """The run's first 10 and latest 90 incidents, oldest first."""
        return list(self._history.incidents)

    def on_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        """Override this to send an alert.

        It is called on every rank, for a new incident and again whenever one leads to a rollback or a halt.
        """

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and (internals.detects_anomalies(trainer) or torch.is_anomaly_enabled()):
            Console(trainer.is_global_zero).warn(
                "`detect_anomaly=True` raises at the first NaN in backward, even at a routine fp16 overflow, before"
                " the guard can skip or diagnose the step. Turn it off to let the guard work."
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_config": self._config.model_dump(), "_policy": self._policy.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._config = config.validate(state["_config"], type(self).__name__)
        self._policy = Policy(self._config)
        self._policy.load_state_dict(state["_policy"])

    @override
    def _attach(self, trainer: pl.Trainer) -> GuardedFit | None:
        """Of several guards the first acts. The others show its totals and hear of its incidents."""
        first, *others = [each for each in internals.callbacks(trainer) if isinstance(each, NanGuardCallback)]
        if self is not first:
            return None
        for other in others:
            other._follow(self, Console(trainer.is_global_zero))

        def notify(incident: Incident) -> None:
            for guard in (self, *others):
                guard.on_incident(trainer, incident)

        return GuardedFit(trainer, self._config, self._history, self._policy, notify)

    def _follow(self, first: "NanGuardCallback", console: Console) -> None:
        self._history, self._policy = first._history, first._policy
        if self._config != first._config:
            console.warn(
                f"there are several guards. The first acts, and the keywords of {type(self).__name__} are ignored."
            )

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"policy": self._policy.state_dict()}

    @override
    def _load(self, state_dict: dict[str, Any]) -> None:
        super()._load(state_dict)
        self._policy.load_state_dict(state_dict.get("policy", {}))

    @override
    def _reset(self) -> None:
        super()._reset()
        self._policy = Policy(self._config)
