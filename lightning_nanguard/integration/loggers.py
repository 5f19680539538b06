"""Sends scalars to every logger, and TensorBoard's extras to those that are TensorBoard."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING

from lightning_nanguard.core import tags
from lightning_nanguard.core.console import Console
from lightning_nanguard.integration import internals
from lightning_nanguard.runtime.internals import is_a


class LightningLoggers:
    """Implements `runtime.loop.Loggers`."""

    def __init__(self, trainer: Trainer, console: Console) -> None:
        self._console = console
        self._all = list(trainer.loggers) if trainer.is_global_zero else []
        self._boards: list[Any] = [logger for logger in self._all if is_a(logger, "TensorBoardLogger")]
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

    def text(self, tag: str, markdown: str, step: int) -> None:
        for logger in self._boards:
            with self._console.attempt(f"log to {type(logger).__name__}"):
                logger.experiment.add_text(tag, markdown, step)

    def record(self, tag: str, data: bytes, step: int) -> None:
        """Write one record for the NanGuard tab, and flush it so that a live run shows."""
        metadata = SummaryMetadata(data_class="DATA_CLASS_TENSOR", plugin_data={"plugin_name": tags.PLUGIN})
        value = Summary.Value(tag=tag, metadata=metadata, tensor=TensorProto(dtype=DT_STRING, string_val=[data]))
        for logger in self._boards:
            with self._console.attempt(f"log to {type(logger).__name__}"):
                internals.add_summary(logger, Summary(value=[value]), step)
                logger.experiment.flush()
