"""Sends scalars to every logger, reports to those that can show text, and the tab's records to TensorBoard."""

import html
import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING

from lightning_nanguard.core import files, tags, wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.integration import internals
from lightning_nanguard.runtime.internals import is_a

_MOST_HYPERPARAMETERS = 200


def _for_json(value: bool | int | float | str) -> bool | int | float | str:
    return value if not isinstance(value, str) and abs(value) < math.inf else f"{value!s:.100}"


class LightningLoggers:
    """Implements `runtime.loop.Loggers`."""

    def __init__(self, trainer: Trainer, console: Console) -> None:
        self._trainer, self._console = trainer, console
        self._all: list[Any] = list(trainer.loggers) if trainer.is_global_zero else []
        self._boards = [logger for logger in self._all if is_a(logger, "TensorBoardLogger")]
        self.has_tensorboard = bool(self._boards)

    def __bool__(self) -> bool:
        return bool(self._all)

    def scalars(self, step: int, common: dict[str, float], tensorboard_only: Mapping[str, float]) -> None:
        for logger in self._all:
            with self._console.attempt(f"log to {type(logger).__name__}"):
                if logger not in self._boards:
                    logger.log_metrics(dict(common), step)
                elif logger.log_metrics.__module__.endswith(".loggers.tensorboard"):
                    # One event for all the values costs an eighth of one event each.
                    prefix, summary = internals.logger_prefix(logger), Summary()
                    for tag, value in (*common.items(), *tensorboard_only.items()):
                        summary.value.add(tag=prefix + tag, simple_value=value)
                    internals.add_summary(logger, summary, step)
                else:
                    logger.log_metrics({**common, **tensorboard_only}, step)

    def close(self) -> None:
        """A write that has failed, as on a full disk, would raise again when Lightning finalizes the logger."""
        for logger in self._all:
            if logger in self._boards or is_a(logger, "CSVLogger"):
                try:
                    internals.write_pending(logger)
                except OSError as error:
                    internals.drop_pending(logger)
                    self._console.failed(f"log to {type(logger).__name__}", error, "")

    def hyperparameters(self) -> dict[str, bool | int | float | str]:
        trainer, found = self._trainer, dict[str, Any]()
        with self._console.attempt("read the hyperparameters"):
            for optimizer in trainer.optimizers[:1]:
                found = {"optimizer": type(optimizer).__name__, "lr": optimizer.defaults.get("lr")}
            found |= {"precision": str(trainer.precision)} | internals.logged_hyperparameters(trainer)
        plain = {str(key): value for key, value in found.items() if type(value) in (bool, int, float, str)}
        return {key: _for_json(plain[key]) for key in list(plain)[:_MOST_HYPERPARAMETERS]}

    def text(self, tag: str, text: str, step: int) -> None:
        for logger in self._all:
            with self._console.attempt(f"log to {type(logger).__name__}"):
                if logger in self._boards:
                    logger.experiment.add_text(tag, wording.fenced(text), step)
                elif is_a(logger, "WandbLogger"):
                    page = import_module("wandb").Html(f"<pre>{html.escape(text)}</pre>")
                    # It goes out with the next values, and so does not advance W&B's own step.
                    logger.experiment.log({internals.logger_prefix(logger) + tag: page}, commit=False)
                elif is_a(logger, "MLFlowLogger"):
                    logger.experiment.log_text(logger.run_id, text, f"{tag}.txt")

    def records(self, by_tag: Mapping[str, bytes], step: int) -> None:
        """Write records for the NanGuard tab. A local file is flushed, so that a live run shows."""
        metadata = SummaryMetadata(data_class="DATA_CLASS_TENSOR", plugin_data={"plugin_name": tags.PLUGIN})
        summary = Summary()
        for tag, data in by_tag.items():
            summary.value.add(tag=tag, metadata=metadata, tensor=TensorProto(dtype=DT_STRING, string_val=[data]))
        for logger in self._boards:
            with self._console.attempt(f"log to {type(logger).__name__}"):
                internals.add_summary(logger, summary, step)
                if files.is_local(logger.log_dir):  # Elsewhere that would be an upload for the step to wait for.
                    logger.experiment.flush()
