"""Messages for the terminal that leave the progress bar whole."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from lightning_nanguard.core import device_errors, wording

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


class UnguardedWarning(UserWarning):
    """The guard could not measure, copy, replay or report something."""


class Console:
    """Speaks on rank 0. The other ranks only say what has failed on them."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._said: set[str] = set()

    def say(self, text: str, level: int = logging.INFO) -> None:
        if self._speaks:
            with tqdm.external_write_mode(file=sys.stderr):
                log.log(level, "%s", text)

    def warn(self, text: str) -> None:
        if self._speaks:
            _warn(text, UserWarning)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.warn(text)

    def unguarded(self, topic: str, text: str) -> None:
        if device_errors.is_fatal(sys.exception()):  # A kernel's failure shows at any later call, also at one of ours.
            raise
        if topic not in self._said:
            self._said.add(topic)
            log.debug("NanGuard: %s", text, exc_info=True)
            _warn(text, UnguardedWarning)

    def failed(self, task: str, error: Exception, consequence: str = "Training goes on.") -> None:
        self.unguarded(task, f"could not {task} ({wording.error_summary(error)}). {consequence}")

    @contextmanager
    def attempt(self, task: str, consequence: str = "Training goes on.") -> Iterator[None]:
        """Turn a failure of `task` into one warning, however often it recurs."""
        try:
            yield
        except Exception as error:
            self.failed(task, error, consequence)


def _warn(text: str, category: type[UserWarning]) -> None:
    with tqdm.external_write_mode(file=sys.stderr):
        try:
            warnings.warn(f"NanGuard: {text}", category, stacklevel=3)
        except UserWarning:  # Warnings are errors here, and one raised on a single rank would hang the rest.
            log.warning("NanGuard: %s", text)
