"""Turns the table's rows into edited copies of the user's file, for the expressions around the culprit."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product

import torch

from lightning_nanguard.diagnosis.repairs import activations, patterns
from lightning_nanguard.diagnosis.repairs.conditions import Evidence
from lightning_nanguard.diagnosis.repairs.editor import Editor
from lightning_nanguard.diagnosis.repairs.flow import Flow, Op, Place
from lightning_nanguard.diagnosis.repairs.patterns import Match
from lightning_nanguard.diagnosis.repairs.source_file import SourceFile, Unpatchable
from lightning_nanguard.diagnosis.repairs.syntax import Node, Scope, names_in
from lightning_nanguard.diagnosis.repairs.table import REPAIRS, Kind, Repair

_OPS_UPSTREAM, _OPS_DOWNSTREAM = 16, 8
_MASKS = {"where": "where(mask, a, b)", "masked_fill": "masked_fill(x, mask, value)", "index": "x[mask]"}


@dataclass(frozen=True)
class Candidate:
    file: SourceFile
    text: str
    kind: Kind
    moves_activation: bool
    """Whether a function returns logits in it, where it returned probabilities."""
    follows_exp: bool
    """Whether the culprit is an `exp`, or comes just after one."""


@dataclass(frozen=True)
class _Site:
    """The user's expression that called an op."""

    evidence: Evidence
    file: SourceFile
    node: Node
    scope: Scope

    def fit(self, repair: Repair) -> "_Fit | None":
        if repair.for_numpy != bool(self.evidence.op.numpy_error) or not repair.when(self.evidence):
            return None
        match = patterns.match(repair.pattern, self.node, self.scope, activations.read)
        return None if match is None else _Fit(repair, self, match)


@dataclass(frozen=True)
class _Fit:
    """A row of the table, at an expression that it matches."""

    repair: Repair
    site: _Site
    match: Match

    @property
    def bounds(self) -> list[str]:
        return self.repair.eps[torch.float16 in self.site.evidence.dtypes].split() or [""]

    @property
    def variables(self) -> set[str]:
        names = {name for part in self.repair.changes for name in names_in(self.match.parts[part])}
        return names & self.site.scope.variables - {"self"}

    def write(self, editor: Editor, eps: str | None, kept: str) -> None:
        op = self.site.evidence.op
        words = {
            "eps": eps or self.bounds[0],
            "kept": kept,
            "ignore_index": str(op.numbers.get("ignore_index", -100)),
            "result_dtype": str(op.result.dtype).replace("torch", self.site.scope.spell(torch)),
        }
        editor.rewrite(self.match, self.repair.changes, words)


class Candidates:
    """`usual` is the flow of a healthy batch. Raises `Unpatchable` if the culprit's file is not what is running."""

    def __init__(
        self, flow: Flow, culprits: list[Op], usual: Flow | None, loss_is_finite: bool, unchanged_since: float
    ) -> None:
        self._flow, self._loss_is_finite, self._unchanged_since = flow, loss_is_finite, unchanged_since
        self._usual = {(op.place, op.name): op for op in usual.ops} if usual else {}
        self._files: dict[str, SourceFile] = {}
        culprit = culprits[0]
        assert culprit.place is not None
        self._file(culprit.place)
        self._follows_exp = any(op.name == "exp" for op in (culprit, *culprit.upstream(4)))
        self._own = self._sites(culprits)
        self._before = self._sites(culprit.upstream(_OPS_UPSTREAM) + culprit.nonfinite_upstream(_OPS_UPSTREAM))
        self._after = self._sites(culprit.downstream(_OPS_DOWNSTREAM))

    def __iter__(self) -> Iterator[Candidate]:
        seen = set()
        for candidate in chain(self._one_weakness(), self._several_weaknesses()):
            if candidate is not None and candidate.text not in seen and candidate.text != candidate.file.text:
                seen.add(candidate.text)
                yield candidate

    def _file(self, place: Place) -> SourceFile:
        if (name := place.code.co_filename) not in self._files:
            running = [code for code in self._flow.namespaces if code.co_filename == name]
            self._files[name] = SourceFile(name, running, self._unchanged_since)
        return self._files[name]

    def _sites(self, ops: list[Op]) -> list[_Site]:
        by_place: dict[Place | None, Op] = {}
        for op in ops:
            by_place.setdefault(op.place, op)
        sites = []
        for op in by_place.values():
            with suppress(Unpatchable):
                sites.append(self._site(op))
        return [site for site in sites if site is not None]

    def _site(self, op: Op) -> _Site | None:
        if op.place is None or (node := (file := self._file(op.place)).node_at(op.place)) is None:
            return None
        function = next((outer for outer in file.around(node) if isinstance(outer, ast.FunctionDef)), None)
        if function is None:
            return None
        scope = Scope(file, function, *self._flow.namespaces[op.place.code])
        called = term.name if isinstance(node, ast.Call) and (term := scope.term(node)) else None
        if called in ("max", "min") and isinstance(outer := file.parents[node], ast.Attribute | ast.Subscript):
            node = outer  # Its values, without its indices.
        evidence = Evidence(op, self._usual.get((op.place, op.name)), called, self._loss_is_finite)
        return _Site(evidence, file, node, scope)

    def _one_weakness(self) -> Iterator[Candidate | None]:
        """With the expressions that share it, such as `log(1 - p)` beside `log(p)`, and then alone."""
        for repair in REPAIRS:
            sites = self._own + self._after * repair.downstream + self._before * repair.upstream
            for fit in filter(None, (site.fit(repair) for site in sites)):
                if any("kept" in template for template in repair.changes.values()):
                    yield from (self._edit([fit], kept=kept) for kept in _masks(fit.site, self._after))
                else:
                    groups = [[fit, *twins], [fit]] if (twins := self._twins(fit)) else [[fit]]
                    yield from (self._edit(group, eps) for group, eps in product(groups, fit.bounds))

    def _twins(self, fit: _Fit) -> list[_Fit]:
        """Other calls of the op in its function: in the same statement, on the same variable, or failing too."""
        site, op, is_rewrite = fit.site, fit.site.evidence.op, fit.repair.kind == "rewrite"
        rows = [row for row in REPAIRS if row.kind == "rewrite"] if is_rewrite else [fit.repair]
        names = ("log", "log1p") if is_rewrite else (op.name,)
        same = [each for each in self._flow.ops if each.name in names and each.place and op.place]
        others = [other for other in self._sites(same) if other.scope.function is site.scope.function]
        twins = []
        for other, row in product(others, rows):
            if other.node is not site.node and (twin := other.fit(row)) is not None:
                is_close = site.file.statement(other.node) is site.file.statement(site.node) and op.name != "div"
                if is_close or fit.variables & twin.variables or not other.evidence.op.result.are_finite:
                    twins.append(twin)
        return twins

    def _several_weaknesses(self) -> Iterator[Candidate | None]:
        """One 0 may break different ops at once. Each gets the first bound that fits it."""
        broken = [op for op in self._flow.ops if op.makes_nonfinite or (op.name == "sqrt" and op.result.zeros)]
        bounds = [row for row in REPAIRS if row.kind == "bound" and not row.is_for_masks]
        sites = [site for site in self._sites(broken[:_OPS_UPSTREAM]) if self._own and site.file is self._own[0].file]
        fits = [fit for site in sites if (fit := next(filter(None, map(site.fit, bounds)), None)) is not None]
        if len(fits) > 1:
            yield self._edit(fits)

    def _edit(self, fits: list[_Fit], eps: str | None = None, kept: str = "") -> Candidate | None:
        editors = {fit.site.scope.function: Editor(fit.site.scope) for fit in fits}
        for fit in fits:
            fit.write(editors[fit.site.scope.function], eps, kept)
        try:
            edits = [edit for editor in editors.values() for edit in editor.edits()]
        except SyntaxError:
            return None
        file = fits[0].site.file
        return Candidate(file, file.edited(edits), fits[0].repair.kind, len(edits) > len(editors), self._follows_exp)


def _masks(site: _Site, after: list[_Site]) -> list[str]:
    """For each mask that the op's result meets later in its function, an expression for the entries that are kept."""
    op, found = site.evidence.op, []
    reached = {op, *op.downstream(_OPS_DOWNSTREAM)}
    for later in after:
        masking = later.evidence.op
        if masking not in reached or masking.name not in _MASKS or later.scope.function is not site.scope.function:
            continue
        if (match := patterns.match(_MASKS[masking.name], later.node, later.scope)) is None:
            continue
        mask = match.parts["mask"]
        definition = later.scope.definition(mask)
        if definition is not None and definition.lineno > site.node.lineno:
            mask = definition
        is_kept = masking.inputs[1].producer in reached if masking.name == "where" else masking.name == "index"
        text = ast.unparse(mask)
        found.append(text if is_kept else f"~{text}" if isinstance(mask, ast.Name) else f"~({text})")
    return found
