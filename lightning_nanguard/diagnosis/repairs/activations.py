"""Finds the logits behind a softmax or sigmoid that is written by hand, or that lies in a module or function."""

import ast
import inspect

from torch import nn

from lightning_nanguard.diagnosis.repairs.editor import Editor
from lightning_nanguard.diagnosis.repairs.patterns import Match, match
from lightning_nanguard.diagnosis.repairs.source_file import Edit, SourceFile
from lightning_nanguard.diagnosis.repairs.syntax import Scope, Term, expression, is_same

_SHIFTED = ("logits - amax(logits_, *rest)", "logits - max(logits_, *rest)[0]", "logits")
_TOTALS = ("sum({}, dim, keepdim)", "unsqueeze(sum({}, dim), dim)", "sum({}, dim)[:, None]")
BY_HAND = {
    "softmax": [f"exp({x}) / {total.format(f'exp({x})')}" for x in _SHIFTED for total in _TOTALS],
    "sigmoid": ["1 / (1 + exp(-logits))", "exp(logits) / (1 + exp(logits))", "reciprocal(1 + exp(-logits))"],
}
_BUILT_IN = {"softmax": "softmax(logits, dim)", "sigmoid": "sigmoid(logits)"}
_MODULES = {"softmax": nn.Softmax, "sigmoid": nn.Sigmoid}


def read(scope: Scope, node: ast.AST, name: str) -> Term | None:
    """Read `node` as `softmax(logits, dim)` or as `sigmoid(logits)`, whichever `name` is."""
    if name not in BY_HAND or not isinstance(node, ast.expr):
        return None
    if (found := _first_match(BY_HAND[name], node, scope)) is not None:
        return Term(name, _arguments(found))
    if not isinstance(node, ast.Call):
        return None
    callee = scope.resolve(node.func)
    last = callee[-1] if isinstance(callee, nn.Sequential) and len(callee) else callee
    if type(last) is not _MODULES[name]:
        return _behind_call(scope, node, callee, name)
    dims: list[ast.expr] = [ast.Constant(last.dim)] if isinstance(last, nn.Softmax) else []
    if last is callee:
        return Term(name, [*node.args, *dims])
    all_but_last = Edit(*scope.source.span(node.func), f"{ast.unparse(node.func)}[:-1]")
    return Term(name, [node, *dims], moved=(all_but_last, _applied_after(node, scope, name, dims)))


def _applied_after(call: ast.Call, scope: Scope, name: str, dims: list[ast.expr]) -> Edit:
    end = scope.source.span(call)[1]
    return Edit(end, end, f".{name}({', '.join(map(ast.unparse, dims))})")


def _first_match(patterns: list[str], node: ast.expr, scope: Scope) -> Match | None:
    return next(filter(None, (match(pattern, node, scope) for pattern in patterns)), None)


def _arguments(found: Match) -> list[ast.expr]:
    return [part for name in ("logits", "dim") if isinstance(part := found.parts.get(name), ast.expr)]


def _behind_call(scope: Scope, call: ast.Call, callee: object, name: str) -> Term | None:
    """A function that does more than the activation has to return the logits, and its callers take that over."""
    is_module = isinstance(callee, nn.Module)
    if (inner := _scope_of(type(callee).forward if isinstance(callee, nn.Module) else callee, scope)) is None:
        return None
    if is_module:
        inner = Scope(inner.source, inner.function, inner.names, callee)
    returns = [node.value for node in ast.walk(inner.function) if isinstance(node, ast.Return)]
    if len(returns) != 1 or returns[0] is None:
        return None
    found = _first_match([_BUILT_IN[name], *BY_HAND[name]], returns[0], inner)
    if found is None and isinstance(last := inner.definition(returns[0]) or returns[0], ast.Call):
        module = inner.resolve(last.func)
        ends_in_it = type(module[-1] if isinstance(module, nn.Sequential) and len(module) else module) is _MODULES[name]
        found = match(_BUILT_IN[name], returns[0], inner, read) if ends_in_it else None
    if found is None:
        return None
    logits, *dim = (_in_terms_of_call(part, inner, call) for part in _arguments(found))
    if None in dim:
        return None
    dims = [each for each in dim if each is not None]
    if logits is not None:
        return Term(name, [logits, *dims])
    editor = Editor(inner)
    editor.rewrite(found, {"whole": "logits"})
    callers = [_applied_after(other, scope, name, dims) for other in _calls_like(call, scope)]
    return Term(name, [call, *dims], moved=(*editor.edits(), *callers))


def _scope_of(function: object, caller: Scope) -> Scope | None:
    """That of a function in the same file."""
    source = caller.source
    if not inspect.isfunction(function) or not isinstance(source, SourceFile):
        return None
    code = function.__code__
    for node in source.parents if code.co_filename == source.name else ():
        if isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == (code.co_name, code.co_firstlineno):
            return Scope(source, node, function.__globals__, caller.instance)
    return None


def _in_terms_of_call(part: ast.expr, inner: Scope, call: ast.Call) -> ast.expr | None:
    """What a number or an untouched parameter of the function is, at its call."""
    if inner.number(part) is not None:
        return expression(repr(inner.number(part)))
    assert isinstance(inner.function, ast.FunctionDef)
    signature = inner.function.args
    names = [parameter.arg for parameter in signature.args if parameter.arg != "self"]
    assigned = {
        node.id for node in ast.walk(inner.function) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
    }
    given: dict[str | None, ast.expr] = dict(zip(reversed(names), reversed(signature.defaults), strict=False))
    given.update(zip(names, call.args, strict=False))
    given.update((keyword.arg, keyword.value) for keyword in call.keywords)
    return given.get(part.id) if isinstance(part, ast.Name) and part.id not in assigned else None


def _calls_like(call: ast.Call, scope: Scope) -> list[ast.Call]:
    """The calls of the same module or method in the class, or of the same function in the file."""
    outers = list(scope.source.around(call))
    classes = [outer for outer in outers if isinstance(outer, ast.ClassDef) and "self" in ast.unparse(call.func)]
    calls = [node for node in ast.walk(next(iter(classes), outers[-1])) if isinstance(node, ast.Call)]
    plain = expression(ast.unparse(call.func).removesuffix(".forward"))
    return [each for each in calls if is_same(expression(ast.unparse(each.func).removesuffix(".forward")), plain)]
