"""What makes two exceptions the same."""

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
