"""A Trainer's loggers."""

import html
import uuid
from functools import partial
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.loggers import Board, Logger, Loggers


class _Other(Logger):
    def __init__(self, logger: Any) -> None:
        super().__init__(type(logger).__name__, logger.log_metrics)
        self._logger = logger

    def text(self, tag: str, text: str, step: int) -> None:
        if is_a(logger := self._logger, "WandbLogger"):
            page = import_module("wandb").Html(f"<pre>{html.escape(text)}</pre>")
            # It goes out with the next values, and so does not advance W&B's own step.
            logger.experiment.log({internals.logger_prefix(logger) + tag: page}, commit=False)
        elif is_a(logger, "MLFlowLogger"):
            logger.experiment.log_text(logger.run_id, text, f"{tag}.txt")

    def close(self) -> None:
        if is_a(self._logger, "CSVLogger"):
            try:
                self._logger.save()
            except OSError:
                self._logger.experiment.metrics.clear()
                raise


def _adapt(logger: Any) -> Logger:
    if not is_a(logger, "TensorBoardLogger"):
        return _Other(logger)
    own = None if logger.log_metrics.__module__.endswith(".loggers.tensorboard") else logger.log_metrics
    return Board(type(logger).__name__, lambda: logger.experiment, internals.logger_prefix(logger), own)


def _settings(trainer: Trainer) -> dict[str, Any]:
    return {"precision": str(trainer.precision)} | internals.logged_hyperparameters(trainer)


def loggers_of(trainer: Trainer, console: Console) -> Loggers:
    loggers = list(map(_adapt, trainer.loggers)) if trainer.is_global_zero else []
    return Loggers(console, loggers, trainer.log_every_n_steps, partial(_settings, trainer))  # type: ignore[attr-defined]


def record_outside_fit(trainer: Trainer, history: RunHistory, error: BaseException | None) -> None:
    """Tell the tab of the start of the sanity check, or of an exception. It makes no collective call."""
    console = Console(trainer.is_global_zero)
    with console.attempt("write the NanGuard tab's data", ""):
        if (loggers := loggers_of(trainer, console)).has_tensorboard:
            records = Records(loggers, uuid.uuid4().hex[:12], history.lineage, internals.logger_step(trainer))
            status, during = "failed" if error else "running", trainer.state.fn and trainer.state.fn.value
            Timeline(records, history, loggers.hyperparameters()).flush(status, error, during)
