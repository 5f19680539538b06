"""One of the user's files or notebook cells: its syntax tree, its diffs, and running an edited copy of it."""

import ast
import difflib
import gc
import io
import linecache
import os
import time
import tokenize
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

from lightning_nanguard.diagnosis.repairs.flow import Place

_CALLS_OPS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.AugAssign, ast.Compare)


class Unpatchable(Exception):
    """Its text says why a file gets no patch."""


class Edit(NamedTuple):
    """Offsets count UTF-8 bytes, as the syntax tree's columns do."""

    start: int
    end: int
    text: str


class Text:
    """Python source, with its syntax tree."""

    def __init__(self, text: str) -> None:
        self.text, self._bytes = text, text.encode()
        self.tree = parse(text)
        self._line_starts = [0, *accumulate(map(len, self._bytes.splitlines(keepends=True)))]
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self.newline = "\r\n" if "\r\n" in text else "\n"

    def span(self, node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
        start = self._line_starts[node.lineno - 1] + node.col_offset
        return start, self._line_starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)

    def line_span(self, node: ast.stmt) -> tuple[int, int]:
        return self._line_starts[node.lineno - 1], self._line_starts[node.end_lineno or 0]

    def between(self, start: int, end: int, edits: Iterable[Edit] = ()) -> str:
        """A part of the text, with the edits that lie in it. One that lies within another is dropped."""
        parts, done = [], start
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.start != edit.end, -edit.end)):
            if done <= edit.start and edit.end <= end:
                parts += [self._bytes[done : edit.start].decode(), edit.text]
                done = edit.end
        return "".join([*parts, self._bytes[done:end].decode()])

    def edited(self, edits: Iterable[Edit]) -> str:
        return self.between(0, len(self._bytes), edits)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """A node and those that hold it, from the inside out."""
        yield node
        while node in self.parents:
            yield (node := self.parents[node])

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in self.around(node) if isinstance(outer, ast.stmt))


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


class SourceFile(Text):
    """`running` is the code from it that the step ran. It is read, and never written or executed."""

    def __init__(self, name: str, running: list[CodeType], unchanged_since: float) -> None:
        self.name, self._running = name, running
        self.is_file = os.path.isfile(name) and not Path(name).parent.name.startswith("ipykernel_")
        self._encoding = "utf-8"
        changed = Unpatchable(f"{os.path.basename(name)} has changed since it was imported")
        try:
            super().__init__(self._read())
            if self.is_file and unchanged_since < os.path.getmtime(name) <= time.time():
                raise changed
            # A notebook compiles each statement on its own, which can give other bytecode.
            for self._by_statement in (False, True):
                compiled = self._compile(self.text)
                self._keys = {code: key for key, code in compiled.items() if code in running}
                if all(code in self._keys for code in running):
                    break
            else:
                raise changed
        except (SyntaxError, ValueError):
            raise changed from None
        if not self._functions:
            raise Unpatchable("the functions to edit cannot be found, as after `gc.freeze()`")

    def _read(self) -> str:
        if not self.is_file:
            if not (lines := linecache.getlines(self.name)):
                raise Unpatchable(f"the source of {self.name} is not at hand")
            return "".join(lines)
        data = Path(self.name).read_bytes()
        self._encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        return data.decode(self._encoding)

    def node_at(self, place: Place) -> ast.expr | ast.AugAssign | None:
        """Of a method call over several lines, Python keeps only the end."""
        line, end_line, column, end_column = place.span
        ending = self._by_end.get((end_line, end_column), [])
        exact = [node for node in ending if (node.lineno, node.col_offset) == (line, column)]
        return next(iter(exact or [node for node in ending if isinstance(node, ast.Call)]), None)

    @cached_property
    def _by_end(self) -> dict[tuple[int | None, int | None], list[ast.expr | ast.AugAssign]]:
        found: dict[tuple[int | None, int | None], list[ast.expr | ast.AugAssign]] = {}
        for node in self.parents:
            if isinstance(node, _CALLS_OPS):
                found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return found

    def _compile(self, text: str) -> dict[tuple[str, int], CodeType]:
        """Every function's code, by its qualified name and its number among those of that name."""
        modules: Sequence[ast.Module | str] = [text]
        if self._by_statement:
            modules = [ast.Module([statement], []) for statement in parse(text).body]
        with warnings.catch_warnings(action="ignore"):
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            codes = [compile(module, self.name, "exec", flags, dont_inherit=True) for module in modules]
        found: dict[tuple[str, int], CodeType] = {}
        counts: Counter[str] = Counter()
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            counts[code.co_qualname] += 1
            found[code.co_qualname, counts[code.co_qualname]] = code
        return found

    @cached_property
    def _functions(self) -> list[FunctionType]:
        holders = gc.get_referrers(*self._running)
        return [holder for holder in holders if type(holder) is FunctionType and holder.__code__ in self._keys]

    @contextmanager
    def swapped(self, text: str) -> Iterator[None]:
        """Within this, the file's functions run as they are written in `text`."""
        compiled = self._compile(text)
        with ExitStack() as stack:
            for function in self._functions:
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = compiled[self._keys[function.__code__]]
            yield

    @cached_property
    def root(self) -> Path:
        """Where the diff applies: the repository's root, or else the working directory, or else the file's folder."""
        path = Path(self.name).resolve()
        homes = [folder for folder in path.parents if (folder / ".git").exists()]
        return next(iter(homes + [folder for folder in path.parents if folder == Path.cwd()]), path.parent)

    def diff(self, text: str) -> str | None:
        """A unified diff from the file to `text`. There is none for a cell, or where UTF-8 cannot spell the lines."""
        if not self.is_file:
            return None
        path = Path(self.name).resolve().relative_to(self.root).as_posix()
        path += "\t" * (" " in path)  # The tab tells `patch` where the name ends.
        old, new = (io.BytesIO(each.encode(self._encoding)).readlines() for each in (self.text, text))
        names = (os.fsencode(f"{side}/{path}") for side in "ab")
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, *names)  # type: ignore[arg-type]
        ended = (line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
        try:
            return b"".join(ended).decode()
        except UnicodeDecodeError:
            return None
