"""What makes two exceptions the same."""

import textwrap
import traceback
from typing import NamedTuple

from lightning_nanguard.runtime import source


class Signature(NamedTuple):
    kind: type[BaseException]
    line: tuple[str, int] | None
    """The innermost one outside torch and Lightning. An error of Lightning's own call of backward has none."""


def signature(error: BaseException) -> Signature:
    return Signature(type(error), source.raised_at(error))


def came_from_compiled_code(error: BaseException) -> bool:
    """Then it has another line in eager mode, and an `assert` has another type."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(mark in file for file in files for mark in ("inductor", "_functorch", "<eval_with_key"))


def describe(error: BaseException) -> str:
    """Its first line, and where it was raised. Libraries go on to print whole tensors."""
    first = str(error).strip().partition("\n")[0]
    return source.name_error(error) + (f": {textwrap.shorten(first, 200, placeholder=' ...')}" if first else "")
