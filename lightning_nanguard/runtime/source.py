"""Whose code a file or a frame of the stack is."""

import functools
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from importlib import resources
from types import FrameType
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_PACKAGE = os.path.join(str(resources.files("lightning_nanguard")), "")
_FRAMEWORKS = ("torch", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning")


@functools.cache
def owner(file: str) -> Literal["framework", "library", "user"]:
    def home(package: str) -> tuple[str, ...]:
        return tuple(folder + os.sep for folder in getattr(sys.modules.get(package), "__path__", ()))

    if file.startswith(home("lightning_nanguard.demo")):
        return "user"
    if file.startswith((_PACKAGE, "<frozen", "<eval_with_key")) or any(file.startswith(home(n)) for n in _FRAMEWORKS):
        return "framework"
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return "library"
    return "framework" if file.startswith(sysconfig.get_path("stdlib") + os.sep) else "user"


def raised_at(error: BaseException) -> tuple[str, int] | None:
    """The innermost line of its traceback outside torch and Lightning."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if owner(line[0]) != "framework"), None)


def signature(error: BaseException) -> tuple[object, ...]:
    """What makes two exceptions the same. One that Lightning's own call of backward raises has no line."""
    return type(error), raised_at(error)


def name_error(error: BaseException) -> str:
    """Its type and place. Its message may quote a sample."""
    line = raised_at(error)
    return type(error).__name__ + (f" at {os.path.basename(line[0])}:{line[1]}" if line else "")


def as_outermost(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function`, hiding everything further out from `frames`."""
    return function(*args, **kwargs)


def frames() -> Iterator[FrameType]:
    """The stack from the inside out, as far as the nearest `as_outermost`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not as_outermost.__code__:
        yield frame
        frame = frame.f_back
