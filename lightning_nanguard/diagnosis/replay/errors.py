"""What makes two exceptions the same."""

import os
import textwrap
import traceback
from typing import NamedTuple

from lightning_nanguard.runtime import source


class Signature(NamedTuple):
    kind: type[BaseException]
    line: tuple[str, int] | None
    """The innermost one outside torch and Lightning. An error of Lightning's own call of backward has none."""


def signature(error: BaseException) -> Signature:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return Signature(
        type(error), next((line for line in reversed(lines) if source.owner(line[0]) != "framework"), None)
    )


def came_from_compiled_code(error: BaseException) -> bool:
    """Then it has another line in eager mode, and an `assert` has another type."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(mark in file for file in files for mark in ("inductor", "_functorch", "<eval_with_key"))


def describe(error: BaseException) -> str:
    """Its first line, and where it was raised. Libraries go on to print whole tensors."""
    line, first = signature(error).line, str(error).strip().partition("\n")[0]
    where = f" at {os.path.basename(line[0])}:{line[1]}" if line else ""
    return f"{type(error).__name__}{where}" + (f": {textwrap.shorten(first, 200, placeholder=' ...')}" if first else "")
