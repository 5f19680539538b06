"""Matches the table's patterns against the user's expressions, through the variables that hold their parts.

A pattern is a Python expression. A name in it stands for any expression, and for the same one each time that it occurs;
`p_` stands for another occurrence of `p`. `*rest` takes the other arguments, `anything(...)` is any call or operator,
and `a|b(...)` at the start is either op. The names in `_CONSTANTS` stand only for numbers of a kind.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from lightning_nanguard.diagnosis.repairs.source_file import Edit, Text
from lightning_nanguard.diagnosis.repairs.syntax import Node, Scope, Term, expression, is_same

_CONSTANTS: dict[str, Callable[[float], bool]] = {
    "minus_inf": lambda number: number < -65504,
    "zero": lambda number: number == 0,
    "one": lambda number: number == 1,
    "minus_one": lambda number: number == -1,
    "small": lambda number: 0 < number <= 1e-3,
    "almost_one": lambda number: 0.999 <= number < 1,
}
_NO_SCOPE = Scope(Text(""), ast.Pass())

Reader = Callable[[Scope, ast.AST, str], Term | None]
"""Reads an expression as the op of a given name, which it does not spell out."""


@dataclass(frozen=True)
class Match:
    parts: dict[str, Node] = field(default_factory=dict)
    """What each name of the pattern stands for. `whole` is the expression itself."""
    rests: dict[str, list[tuple[str | None, ast.expr]]] = field(default_factory=dict)
    moved: tuple[Edit, ...] = ()


@functools.cache
def _parse(pattern: str) -> list[ast.expr]:
    either = re.fullmatch(r"(\w+(?:\|\w+)+)(\(.*)", pattern)
    return [expression(name + either[2]) for name in either[1].split("|")] if either else [expression(pattern)]


def match(pattern: str, node: Node, scope: Scope, reader: Reader | None = None) -> Match | None:
    start = Match({"whole": node} | ({"callee": node.func} if isinstance(node, ast.Call) else {}))
    matches = (found for each in _parse(pattern) for found in _Matcher(scope, reader).matches(each, node, start))
    return next(matches, None)


@dataclass(frozen=True)
class _Matcher:
    scope: Scope
    reader: Reader | None

    def matches(self, pattern: ast.expr, node: Node, found: Match) -> Iterator[Match]:
        if isinstance(pattern, ast.Name):
            if self._may_stand_for(pattern.id, node, found):
                yield replace(found, parts={pattern.id: node} | found.parts)
        elif (number := _NO_SCOPE.number(pattern)) is not None:
            if self.scope.number(node) == number:
                yield found
        elif (wanted := _NO_SCOPE.term(pattern)) is None:
            if is_same(pattern, node):
                yield found
        else:
            while (earlier := self.scope.definition(node)) is not None:
                node = earlier
            for term in (self.scope.term(node), self.reader and self.reader(self.scope, node, wanted.name)):
                if term is not None and wanted.name in (term.name, "anything"):
                    yield from self._arguments(wanted, term, replace(found, moved=found.moved + term.moved))

    def _may_stand_for(self, name: str, node: Node, found: Match) -> bool:
        if name in _CONSTANTS:
            number = self.scope.number(self.scope.definition(node) or node)
            return number is not None and _CONSTANTS[name](number)
        others = [part for key, part in found.parts.items() if key.rstrip("_") == name.rstrip("_")]
        return not isinstance(node, ast.Starred) and all(is_same(other, node) for other in others)

    def _arguments(self, wanted: Term, term: Term, found: Match) -> Iterator[Match]:
        """A name in the pattern also takes the keyword argument of that name."""
        swaps = wanted.name in ("add", "mul")
        for args in [term.args, term.args[::-1]] if swaps else [term.args]:
            args, keywords, rest = list(args), dict(term.keywords), None
            pairs: list[tuple[ast.expr, ast.expr | None]] = []
            for part in wanted.args:
                if isinstance(part, ast.Starred):
                    rest = ast.unparse(part.value)
                else:
                    pairs.append((part, args.pop(0) if args else keywords.pop(ast.unparse(part), None)))
            pairs += [(part, keywords.pop(name, None)) for name, part in wanted.keywords.items()]
            others: list[tuple[str | None, ast.expr]] = [*((None, arg) for arg in args), *keywords.items()]
            if rest is not None:
                yield from self._all(pairs, replace(found, rests=found.rests | {rest: others}))
            elif not others:
                yield from self._all(pairs, found)

    def _all(self, pairs: list[tuple[ast.expr, ast.expr | None]], found: Match) -> Iterator[Match]:
        if not pairs:
            yield found
        elif (node := pairs[0][1]) is not None:
            for further in self.matches(pairs[0][0], node, found):
                yield from self._all(pairs[1:], further)
