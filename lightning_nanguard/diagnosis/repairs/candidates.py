"""Turns the table's rows into edited copies of the user's file, for the expressions around the culprit."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch

from lightning_nanguard.diagnosis.repairs import activations, patterns
from lightning_nanguard.diagnosis.repairs.editor import Editor
from lightning_nanguard.diagnosis.repairs.flow import Flow, Op, Place
from lightning_nanguard.diagnosis.repairs.patterns import Match
from lightning_nanguard.diagnosis.repairs.source_file import SourceFile
from lightning_nanguard.diagnosis.repairs.syntax import Node, Scope, names_in
from lightning_nanguard.diagnosis.repairs.table import REPAIRS, Evidence, Kind, Repair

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

    def match(self, repair: Repair) -> Match | None:
        if repair.for_numpy != bool(self.evidence.op.numpy_error) or not repair.when(self.evidence):
            return None
        return patterns.match(repair.pattern, self.node, self.scope, activations.read)


class Candidates:
    """`usual` is the flow of a healthy batch. Iterating raises `Unpatchable` if a file is not what is running."""

    def __init__(self, flow: Flow, culprits: list[Op], usual: Flow | None, unchanged_since: float) -> None:
        self._flow, self._culprits, self._unchanged_since = flow, culprits, unchanged_since
        self._usual = {(op.place, op.name): op for op in usual.ops} if usual else {}
        self._follows_exp = any(op.name == "exp" for op in (culprits[0], *culprits[0].upstream(4)))
        self._files: dict[str, SourceFile] = {}

    def __iter__(self) -> Iterator[Candidate]:
        culprit = self._culprits[0]
        own = self._sites(self._culprits)
        before, after = self._sites(culprit.upstream(_OPS_UPSTREAM)), self._sites(culprit.downstream(_OPS_DOWNSTREAM))
        seen = set()
        for repair in REPAIRS:
            sites = own + after * repair.looks_downstream
            for site in sites + before * repair.upstream:
                for candidate in self._apply(repair, site, after):
                    if candidate.text not in seen and candidate.text != candidate.file.text:
                        seen.add(candidate.text)
                        yield candidate

    def _file(self, place: Place) -> SourceFile:
        if (name := place.code.co_filename) not in self._files:
            running = [code for code in self._flow.namespaces if code.co_filename == name]
            self._files[name] = SourceFile(name, running, self._unchanged_since)
        return self._files[name]

    def _sites(self, ops: list[Op]) -> list[_Site]:
        sites: dict[Node, _Site] = {}
        for op in ops:
            if op.place is None or (node := (file := self._file(op.place)).node_at(op.place)) is None:
                continue
            function = next((outer for outer in file.around(node) if isinstance(outer, ast.FunctionDef)), None)
            if function is not None and node not in sites:
                scope = Scope(file, function, *self._flow.namespaces[op.place.code])
                called = term.name if isinstance(node, ast.Call) and (term := scope.term(node)) else None
                sites[node] = _Site(Evidence(op, self._usual.get((op.place, op.name)), called), file, node, scope)
        return list(sites.values())

    def _apply(self, repair: Repair, site: _Site, after: list[_Site]) -> Iterator[Candidate]:
        """With the expressions that have the same weakness, such as `log(1 - p)` beside `log(p)`, and then alone."""
        if (found := site.match(repair)) is None:
            return
        op = site.evidence.op
        bounds = repair.eps[torch.float16 in site.evidence.dtypes].split() or [""]
        masks = _masks(site, after) if any(re.search(r"\bkept\b", new) for new in repair.changes.values()) else [""]
        twins = self._twins(repair, site, found) if masks == [""] else []
        for others, eps, kept in product([twins, []] if twins else [[]], bounds, masks):
            words = {"eps": eps, "kept": kept, "ignore_index": str(op.numbers.get("ignore_index", -100))}
            words["result_dtype"] = str(op.result.dtype).replace("torch", site.scope.spell(torch))
            editor = Editor(site.scope)
            for each, match in [(repair, found), *others]:
                editor.rewrite(match, each.changes, words)
            try:
                edits = editor.edits()
            except SyntaxError:
                continue
            yield Candidate(site.file, site.file.edited(edits), repair.kind, len(edits) > 1, self._follows_exp)

    def _twins(self, repair: Repair, site: _Site, found: Match) -> list[tuple[Repair, Match]]:
        """Other calls of the same op, in the same statement, on the same variable, or with the same result."""
        op, statement = site.evidence.op, site.file.statement(site.node)
        rows = [row for row in REPAIRS if row.kind == "rewrite"] if repair.kind == "rewrite" else [repair]
        same = [each for each in self._flow.ops if each.place and op.place and each.place.code is op.place.code]
        names = ("log", "log1p") if repair.kind == "rewrite" else (op.name,)
        variables = _variables(site, repair, found)
        twins = []
        for other, row in product(self._sites([each for each in same if each.name in names]), rows):
            if other.node is not site.node and (match := other.match(row)) is not None:
                is_close = site.file.statement(other.node) is statement and op.name != "div"
                fails_too = not other.evidence.op.result.are_finite
                if is_close or fails_too or variables & _variables(other, row, match):
                    twins.append((row, match))
        return twins


def _variables(site: _Site, repair: Repair, found: Match) -> set[str]:
    return {name for part in repair.changes for name in names_in(found.parts[part])} & site.scope.variables() - {"self"}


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
