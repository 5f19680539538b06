"""Reads an expression as an op and its arguments, however it is spelled."""

import ast
import inspect
import math
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import nn

from lightning_nanguard.diagnosis.repairs.source_file import Edit, Text

Node = ast.expr | ast.AugAssign

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("cos", "sin", "tanh", "cosh", "tan2")},
    **dict.fromkeys(("divide", "true_divide"), "div"),
    **dict.fromkeys(("vector_norm", "linalg_vector_norm", "linalg_norm"), "norm"),
    "multiply": "mul",
    "subtract": "sub",
    "clip": "clamp",
    "expit": "sigmoid",
}
_POWERS = {0.5: "sqrt", 2: "square", -0.5: "rsqrt", -1: "reciprocal"}
_OPERANDS = ("input", "other", "exponent")
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


@dataclass(frozen=True)
class Term:
    """`a / b`, `a.div(b)` and `torch.div(a, b)` are all `div` of `a` and `b`. A module goes by its class's name."""

    name: str
    args: list[ast.expr]
    keywords: dict[str, ast.expr] = field(default_factory=dict)
    moved: tuple[Edit, ...] = ()
    """Edits of other functions, without which the expression cannot be read this way."""


@dataclass(frozen=True, eq=False)
class Scope:
    """A function's source, and the globals and the `self` that it ran with."""

    source: Text
    function: ast.AST
    names: dict[str, Any] = field(default_factory=dict)
    instance: object = None

    def resolve(self, node: ast.AST) -> object:
        """What a dotted name stands for, as far as that can be told without running anything."""
        if isinstance(node, ast.Name):
            if node.id == "self":
                return self.instance
            return None if node.id in self.variables else self.names.get(node.id)
        if not isinstance(node, ast.Attribute) or (owner := self.resolve(node.value)) is None:
            return None
        children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
        return children[node.attr] if node.attr in children else inspect.getattr_static(owner, node.attr, None)

    @cached_property
    def variables(self) -> set[str]:
        nodes = list(ast.walk(self.function))
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        return assigned | {node.arg for node in nodes if isinstance(node, ast.arg)}

    def spell(self, module: ModuleType) -> str:
        """How this file refers to a module."""
        for known in (module, nn, torch):
            name = next((name for name, value in self.names.items() if value is known), None)
            if name is not None and module.__name__.startswith(known.__name__):
                return name + module.__name__.removeprefix(known.__name__)
        return module.__name__

    def number(self, node: ast.AST) -> float | None:
        match node:
            case ast.Constant(value=int() | float() as value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=operand) if (number := self.number(operand)) is not None:
                return -number
            case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str() as word)]) if "inf" in word.lower():
                return -math.inf if "-" in word else math.inf
        found = self.resolve(node)
        return found if isinstance(found, float) else None

    def term(self, node: ast.AST) -> Term | None:
        term = self._as_written(node)
        if term is None or len(term.args) != 2:
            return term
        first, second = term.args
        if term.name == "pow" and (exponent := self.number(second)) in _POWERS:
            return Term(_POWERS[exponent], [first])
        return Term("square", [first]) if term.name == "mul" and is_same(first, second) else term

    def _as_written(self, node: ast.AST) -> Term | None:
        match node:
            case ast.BinOp(left=left, op=op, right=right) | ast.AugAssign(target=left, op=op, value=right):
                return Term(_OPERATORS.get(type(op), ""), [left, right])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return Term("neg", [operand])
            case ast.Subscript(value=value, slice=index, ctx=ast.Store()):
                assignment = self.source.parents[node]
                return Term("setitem", [value, index, assignment.value]) if type(assignment) is ast.Assign else None
            case ast.Subscript(value=value, slice=index):
                return Term("index", [value, index])
            case ast.Attribute(value=value, attr="values"):
                return Term("index", [value, ast.Constant(0)])
            case ast.Call(func=callee, args=args, keywords=given):
                keywords = {_KEYWORDS.get(each.arg or "", each.arg or "**"): each.value for each in given}
                if isinstance(module := self.resolve(callee), nn.Module):
                    return Term(type(module).__name__, args, keywords)
                name, receivers = getattr(callee, "id", ""), []
                if isinstance(callee, ast.Attribute):
                    name, owner = callee.attr.removesuffix("_"), self.resolve(callee.value)
                    if not isinstance(owner, ModuleType | nn.Module):
                        receivers = [callee.value]
                operands = [keywords.pop(key) for key in _OPERANDS if key in keywords]
                return Term(_ALIASES.get(name, name), [*receivers, *args, *operands], keywords)
        return None

    def definition(self, node: ast.AST) -> ast.expr | None:
        """The expression that a variable was given, where only one assignment can have been the last."""
        if not isinstance(node, ast.Name) or node not in self.source.parents:
            return None
        use = self.source.statement(node)
        stores = [store for store in self._stores(node.id) if store.lineno < use.lineno]
        if not stores:
            return None
        assignment = self.source.statement(store := max(stores, key=lambda store: store.lineno))
        if self.source.parents[assignment] not in self.source.around(use) or not isinstance(assignment, ast.Assign):
            return None
        match assignment:
            case ast.Assign(targets=[target], value=value) if target is store:
                return value
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if store in targets:
                return values[targets.index(store)] if len(values) == len(targets) else None
        return None

    def is_reassigned(self, node: ast.expr, until: ast.stmt) -> bool:
        """Whether a variable in `node` gets another value between its statement and a later one."""
        since = self.source.statement(node).lineno
        return any(since <= store.lineno < until.lineno for name in names_in(node) for store in self._stores(name))

    def _stores(self, name: str) -> list[ast.expr]:
        """Where a variable is assigned or edited in place."""
        found: list[ast.expr] = []
        for node in ast.walk(self.function):
            if isinstance(node, ast.Name) and node.id == name:
                outer = self.source.parents[node]
                is_indexed = isinstance(outer, ast.Subscript) and outer.value is node and type(outer.ctx) is ast.Store
                is_edited = isinstance(outer, ast.Attribute) and outer.attr.endswith("_")
                if isinstance(node.ctx, ast.Store) or is_indexed or is_edited:
                    found.append(node)
        return found


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def is_same(first: ast.AST, second: ast.AST) -> bool:
    return ast.unparse(first) == ast.unparse(second)


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
