"""Messages for the terminal that leave the progress bar whole."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from lightning_nanguard.core import wording

log = logging.getLogger("lightning_nanguard")


class _DefaultHandler(logging.Handler):
    """Prints unless the application has set up logging. It looks up stderr anew, since Rich's bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers and len(log.handlers) == 1:
            with suppress(OSError, ValueError):
                print(self.format(record), file=sys.stderr)


log.addHandler(_DefaultHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


class Console:
    """Speaks on rank 0, and stays silent on the others."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._said: set[str] = set()

    def say(self, text: str, level: int = logging.INFO) -> None:
        if self._speaks:
            with tqdm.external_write_mode(file=sys.stderr):
                log.log(level, "%s", text)

    def warn(self, text: str) -> None:
        if self._speaks:
            with tqdm.external_write_mode(file=sys.stderr):
                try:
                    warnings.warn(f"NanGuard: {text}", stacklevel=2)
                except UserWarning:  # Warnings are errors here, and one raised on a single rank would hang the rest.
                    log.warning("NanGuard: %s", text)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.warn(text)

    def failed(self, task: str, error: Exception) -> None:
        self.warn_once(task, f"could not {task} ({wording.error_summary(error)}). Training goes on.")

    @contextmanager
    def attempt(self, task: str) -> Iterator[None]:
        """Turn a failure of `task` into one warning, however often it recurs."""
        try:
            yield
        except Exception as error:
            self.failed(task, error)
