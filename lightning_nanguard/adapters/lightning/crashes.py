"""Gives the tab a record of what happens while no fit is being watched."""

import uuid

from lightning.pytorch import Trainer

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.adapters.lightning.loggers import loggers_of
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.reporting.timeline import Records, Timeline


def record(trainer: Trainer, history: RunHistory, error: BaseException | None) -> None:
    """The start of the sanity check, or an exception as in `configure_optimizers`. It makes no collective call."""
    console = Console(trainer.is_global_zero)
    with console.attempt("write the NanGuard tab's data", ""):
        if (loggers := loggers_of(trainer, console)).has_tensorboard:
            records = Records(loggers, uuid.uuid4().hex[:12], history.lineage, internals.logger_step(trainer))
            (timeline := Timeline(records, history, loggers.hyperparameters())).set_parameters([])
            timeline.flush("failed" if error else "running", error, during=trainer.state.fn and trainer.state.fn.value)
