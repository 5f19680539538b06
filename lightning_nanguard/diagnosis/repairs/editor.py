"""Writes a repair into a function the way a person would: no call made twice, no dead line, no idle parentheses."""

import ast
import re
from collections.abc import Mapping
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F

from lightning_nanguard.diagnosis.repairs.patterns import Match
from lightning_nanguard.diagnosis.repairs.source_file import Edit, Text, parse
from lightning_nanguard.diagnosis.repairs.syntax import Node, Scope, names_in

# Parentheses that stay only if they change the meaning.
_OPEN, _CLOSE = "\x01", "\x02"
_NAME = re.compile(r"(, )?\*\b(\w*rest)\b|(?<![\w.\"])([A-Za-z_]\w*)\b(?!=[^=])")
_EVALUATED_LATER = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
_SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)


class Editor:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._source = scope, scope.source
        self._edits: list[Edit] = []
        self._replaced: list[tuple[int, int]] = []
        self._variables: dict[Node, str] = {}
        self._moved: dict[Edit, None] = {}

    def rewrite(self, found: Match, changes: Mapping[str, str], words: Mapping[str, str] | None = None) -> None:
        """Replace some parts of a match by templates, unless one of them has been replaced already.

        A template may use the match's names, `torch`, `F`, `np` and the keys of `words`.
        """
        spans = [self._source.span(found.parts[name]) for name in changes]
        if any(start < other[1] and other[0] < end for start, end in spans for other in self._replaced):
            return
        self._replaced += spans
        self._moved |= dict.fromkeys(found.moved)
        words = {
            "torch": self._scope.spell(torch),
            "F": self._scope.spell(F),
            "np": self._scope.spell(np),
            **(words or {}),
        }
        for name, template in changes.items():
            target = found.parts[name]
            used = [each[3] for each in _NAME.finditer(template)]
            for part in dict.fromkeys(used):
                if part in found.parts and part != "callee":
                    node = found.parts[part]
                    is_gone = target in self._source.around(node) and (name == part or name not in used)
                    self._name_if_needed(part, node, target, used.count(part) + (not is_gone))
            self._replace(target, _NAME.sub(lambda each: self._fill(each, found, words), template))

    def _fill(self, word: re.Match[str], found: Match, words: Mapping[str, str]) -> str:
        if word[2] is not None:
            texts = [{None: "", "**": "**"}.get(key, f"{key}=") + self._text(arg) for key, arg in found.rests[word[2]]]
            return (word[1] or "") + ", ".join(texts) if texts else ""
        return self._text(found.parts[word[3]]) if word[3] in found.parts else words.get(word[3], word[3])

    def _text(self, node: Node) -> str:
        if node not in self._source.parents:
            return ast.unparse(node)
        replacements = [edit for edit in (*self._edits, *self._moved) if edit.start != edit.end]
        text = self._source.between(*self._source.span(node), replacements)
        needs_none = isinstance(node, ast.Name | ast.Constant | ast.Starred | ast.Slice | ast.Tuple)
        return self._variables.get(node) or (text if needs_none else _OPEN + text + _CLOSE)

    def _replace(self, node: Node, text: str) -> None:
        start, end = span = self._source.span(node)
        self._edits = [edit for edit in self._edits if edit[:2] != span]
        outer = self._source.parents[node]
        is_argument = isinstance(outer, ast.Call) and node in outer.args
        is_bracketed = self._source.between(*self._source.span(self._source.statement(node)), [Edit(*span, "\0")])
        if "(\0)" in is_bracketed and not is_argument:
            start, end = start - 1, end + 1
        self._edits.append(Edit(start, end, _OPEN + text.replace("(, ", "(") + _CLOSE))

    def _name_if_needed(self, name: str, node: Node, target: Node, uses: int) -> None:
        """Give a part a variable of its own if it would be computed twice, or has another value by `target`."""
        source = self._source
        if node in self._variables or node not in source.parents or not isinstance(node, ast.expr):
            return
        statement = source.statement(node)
        calls = any(isinstance(inner, ast.Call) for inner in ast.walk(node)) and self._scope.number(node) is None
        if not (calls and uses > 1) and not self._scope.is_reassigned(node, source.statement(target)):
            return
        line_start = source.line_span(statement)[0]
        indent = source.between(line_start, source.span(statement)[0])
        is_deferred = any(isinstance(outer, _EVALUATED_LATER) for outer in list(source.around(node))[1:])
        stands_alone = isinstance(statement, _SIMPLE_STATEMENTS) and not indent.strip()
        if is_deferred or not stands_alone or isinstance(node, ast.Tuple | ast.Slice):
            return
        taken = names_in(self._scope.function) | self._scope.variables | set(self._variables.values())
        spellings = (name.rstrip("_") + (f"_{number}" if number > 1 else "") for number in count(1))
        variable = next(each for each in spellings if each not in taken)
        self._edits.append(Edit(line_start, line_start, f"{indent}{variable} = {self._text(node)}{source.newline}"))
        self._replace(node, variable)
        self._variables[node] = variable

    def edits(self) -> list[Edit]:
        """One for the whole function, and those that it needs elsewhere. Raises `SyntaxError` if they make no sense."""
        assert isinstance(self._scope.function, ast.stmt)
        start, end = self._source.line_span(self._scope.function)
        head = "if 1:\n" if self._scope.function.col_offset else ""
        before = Text(head + self._source.between(start, end))
        after = Text(_without_idle_parentheses(head + self._source.between(start, end, [*self._edits, *self._moved])))
        unused_before = set(_unused(before).values())
        while dead := [line for line, name in _unused(after).items() if name not in unused_before]:
            after = Text(after.edited(Edit(*after.line_span(statement), "") for statement in dead))
        elsewhere = [edit for edit in self._moved if not start <= edit.start < end]
        return [Edit(start, end, after.text.removeprefix(head)), *elsewhere]


def _without_idle_parentheses(text: str) -> str:
    def meaning(marked: str) -> str:
        return ast.dump(parse(marked.replace(_OPEN, "(").replace(_CLOSE, ")")))

    meant = meaning(text)
    while pair := re.search(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}", text):
        bare, bracketed = (text[: pair.start()] + each + text[pair.end() :] for each in (pair[1], f"({pair[1]})"))
        try:
            text = bare if meaning(bare) == meant else bracketed
        except SyntaxError:
            text = bracketed
    return text


def _unused(text: Text) -> dict[ast.stmt, str]:
    """The assignments to a variable that nothing reads afterwards, with its name."""
    reads = [node for node in text.parents if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    found: dict[ast.stmt, str] = {}
    for node in text.parents:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                repeats = any(isinstance(outer, ast.For | ast.While) for outer in text.around(node))
                since = 0 if repeats else text.span(node)[1]
                if not any(read.id == name and text.span(read)[0] > since for read in reads):
                    found[node] = name
    return found
