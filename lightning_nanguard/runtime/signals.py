"""Keeps signal handlers from running while the training state is not the run's own.

A SLURM job's handler saves a checkpoint, at any bytecode of the main thread. During a replay that would be cut off from
the disk, and during a rollback it would hold half of one state and half of another.
"""

import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGURG")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_Handler = Callable[[int, FrameType | None], Any]


class Signals:
    """Stands in front of the handlers that Python code has installed. It leaves the system's defaults alone."""

    def __init__(self) -> None:
        self._installed: dict[int, partial[None]] = {}
        self._waiting: dict[int, _Handler] = {}
        self._is_holding = False
        self.in_handler = False

    @property
    def are_waiting(self) -> bool:
        return bool(self._waiting)

    def intercept(self) -> None:
        """Take in any handlers that have been installed since the last call."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)) and handler is not self._installed.get(number):
                    self._installed[number] = partial(self._receive, handler)
                    signal.signal(number, self._installed[number])

    def _receive(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        insists = number == signal.SIGINT and number in self._waiting
        if self._is_holding and not insists:
            self._waiting[number] = handler
            return
        self._waiting.pop(number, None)
        was_in_handler, self.in_handler = self.in_handler, True
        try:
            handler(number, frame)
        finally:
            self.in_handler = was_in_handler

    def hold(self) -> None:
        self._is_holding = True

    def release(self) -> None:
        """Run the handlers of the signals that came while they were held."""
        self._is_holding = False
        for number, handler in self._waiting.copy().items():  # Another signal may come at any moment.
            self._receive(handler, number, inspect.currentframe())

    @contextmanager
    def held(self) -> Iterator[None]:
        self.intercept()
        was_holding, self._is_holding = self._is_holding, True
        try:
            yield
        finally:
            if not was_holding:
                self.release()

    def close(self) -> None:
        for number, ours in self._installed.items():
            original = ours.args[0]
            if signal.getsignal(number) is ours:
                signal.signal(number, original)
        self._installed.clear()
        self.release()
