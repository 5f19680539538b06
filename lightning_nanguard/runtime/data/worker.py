"""A forked copy of this process that is thrown away, so that what the user's code does there has no effect here."""

import io
import multiprocessing
import os
import pickle
import signal
import stat
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch

from lightning_nanguard.runtime import containers

_POLL_SECONDS = 0.05
_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}


class WorkerError(RuntimeError):
    """The worker has died, or cannot send what it was asked for."""


class Worker:
    """Calls functions on its own copy of `subject`."""

    def __init__(self, subject: object) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with warnings.catch_warnings(action="ignore"):  # Of threads, as when a `DataLoader` starts its workers.
            child = os.fork()
        if not child:
            try:
                _serve(theirs, subject)
            finally:
                os._exit(0)
        theirs.close()
        self.close = weakref.finalize(self, _kill, os.getpid(), child)

    def call(self, check: Callable[[], None], function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(subject, *arguments)`. While it waits, `check` may raise, which is the end of the worker."""
        try:
            self._pipe.send_bytes(_dumps((function, arguments)))
            while not self._pipe.poll(_POLL_SECONDS):
                check()
            result, error = _Unpickler(io.BytesIO(self._pipe.recv_bytes())).load()
        except BaseException as failure:
            self.close()
            if isinstance(failure, Exception):
                raise WorkerError(f"the process that fetches samples failed with {failure!r}") from None
            raise
        if error is not None:
            raise error
        return result


def _kill(parent: int, child: int) -> None:
    if os.getpid() == parent:  # A loader's workers inherit this too.
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(pipe: Any, subject: object) -> None:
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # A handler may save a checkpoint.
            signal.signal(number, signal.SIG_IGN)
    _unshare_files(but=pipe.fileno())
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    while True:
        function, arguments = _Unpickler(io.BytesIO(pipe.recv_bytes())).load()
        try:
            answer: tuple[Any, BaseException | None] = function(subject, *arguments), None
        except BaseException as error:
            answer = None, error
        pipe.send_bytes(_dumps(answer))


def _unshare_files(but: int) -> None:
    """A fork shares each file's position and each connection. Reopen files for reading, and cut off all else."""
    paths = {file.fd: file.path for file in psutil.Process().open_files()}
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {but}:
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and descriptor > 2:
                own = os.open(paths.get(descriptor, f"/dev/fd/{descriptor}"), os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                own = os.open(os.devnull, os.O_RDWR)
            os.dup2(own, descriptor)
            os.close(own)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        """A class that a function has defined has no name to be found by, but both processes have it."""
        return id(value) if isinstance(value, type) and "<locals>" in value.__qualname__ else None

    def reducer_override(self, value: Any) -> Any:
        """A batch's own methods may refuse to fill it. A loader without workers has never asked them to."""
        kind = type(value)
        pickles_itself = any(_HOOKS & vars(base).keys() for base in kind.__mro__ if base is not object)
        is_plain = not (pickles_itself or isinstance(value, list) or getattr(value, "__dict__", None) is value)
        if not (is_plain and (items := containers.children(value)) and containers.can_be_blank(kind)):
            return NotImplemented
        return containers.blank, (kind,), items, None, None, containers.fill


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, identity: Any) -> type:
        classes: list[type] = [object]
        for each in classes:
            if id(each) == identity:
                return each
            classes += type.__subclasses__(each)
        raise pickle.UnpicklingError("a sample's class was defined while it was fetched")


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
