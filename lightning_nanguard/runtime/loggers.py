"""Where a run's scalars, reports and records for the tab go."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING

from lightning_nanguard.core import files, tags, wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.runtime import internals

_MOST_HYPERPARAMETERS = 200


class Logger:
    """One that takes scalars, through `log(values, step)`."""

    def __init__(self, name: str, log: Callable[[dict[str, float], int], object] | None = None) -> None:
        self.name, self._log = name, log

    def scalars(self, step: int, common: Mapping[str, float], per_parameter: Mapping[str, float]) -> None:
        if self._log is not None:
            self._log(dict(common), step)

    def text(self, tag: str, text: str, step: int) -> None:
        """Show plain text, if it can."""

    def close(self) -> None:
        """Write what is pending, so that no value of ours can make the loop's own logging raise later."""


class Board(Logger):
    """A `SummaryWriter`, which `writer` gives. With `log`, scalars go through that."""

    def __init__(self, name: str, writer: Callable[[], Any], prefix: str = "", log: Any = None) -> None:
        super().__init__(name, log)
        self._writer, self._prefix = writer, prefix

    @property
    def log_dir(self) -> str:
        return str(self._writer().get_logdir())

    def scalars(self, step: int, common: Mapping[str, float], per_parameter: Mapping[str, float]) -> None:
        if self._log is not None:
            self._log({**common, **per_parameter}, step)
            return
        summary = Summary()  # One event for all the values costs an eighth of one event each.
        for tag, value in (*common.items(), *per_parameter.items()):
            summary.value.add(tag=self._prefix + tag, simple_value=value)
        internals.add_summary(self._writer(), summary, step)

    def text(self, tag: str, text: str, step: int) -> None:
        self._writer().add_text(tag, wording.fenced(text), step)

    def records(self, summary: Summary, step: int) -> None:
        """A local file is flushed, so that a live run shows. Elsewhere that would be an upload to wait for."""
        internals.add_summary(writer := self._writer(), summary, step)
        if files.is_local(self.log_dir):
            writer.flush()

    def close(self) -> None:
        try:
            (writer := self._writer()).flush()
        except OSError:  # Its thread has died, as on a full disk.
            writer.all_writers = writer.file_writer = None
            raise


class Loggers:
    """It is false where there are none. A logger that raises costs one warning, and never the others their values."""

    def __init__(
        self, console: Console, loggers: Sequence[Logger] = (), every: int = 50, settings: Callable[[], Any] = dict
    ) -> None:
        """Scalars are due `every` so many steps. `settings` gives the run's hyperparameters."""
        self._console, self._all, self._settings, self.every = console, loggers, settings, every
        self._boards = [logger for logger in loggers if isinstance(logger, Board)]
        self.has_tensorboard = bool(self._boards)

    def __bool__(self) -> bool:
        return bool(self._all)

    def _send(self, loggers: Sequence[Logger], method: str, *arguments: Any) -> None:
        for logger in loggers:
            with self._console.attempt(f"log to {logger.name}"):
                getattr(logger, method)(*arguments)

    def scalars(self, step: int, common: Mapping[str, float], tensorboard_only: Mapping[str, float]) -> None:
        self._send(self._all, "scalars", step, common, tensorboard_only)

    def text(self, tag: str, text: str, step: int) -> None:
        self._send(self._all, "text", tag, text, step)

    def records(self, by_tag: Mapping[str, bytes], step: int) -> None:
        """Write records for the NanGuard tab."""
        metadata = SummaryMetadata(data_class="DATA_CLASS_TENSOR", plugin_data={"plugin_name": tags.PLUGIN})
        summary = Summary()
        for tag, data in by_tag.items():
            summary.value.add(tag=tag, metadata=metadata, tensor=TensorProto(dtype=DT_STRING, string_val=[data]))
        self._send(self._boards, "records", summary, step)

    def close(self) -> None:
        self._send(self._all, "close")

    def hyperparameters(self) -> dict[str, bool | int | float | str]:
        """As JSON can hold them."""
        found = {}
        with self._console.attempt("read the hyperparameters"):
            found = self._settings()
        plain = [(str(key), value) for key, value in found.items() if type(value) in (bool, int, float, str)]
        return {
            key: value if not isinstance(value, str) and abs(value) < math.inf else f"{value!s:.100}"
            for key, value in plain[:_MOST_HYPERPARAMETERS]
        }
