"""Searches for a patch, and puts it, or else what was learned on the way, into a `Cause`."""

import difflib
import os
import textwrap
import time
import warnings
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lightning_nanguard.core import wording
from lightning_nanguard.core.finding import PATCH
from lightning_nanguard.core.records import Cause, with_facts
from lightning_nanguard.diagnosis import advice
from lightning_nanguard.diagnosis.repairs import upstream
from lightning_nanguard.diagnosis.repairs.candidates import Candidate, Candidates
from lightning_nanguard.diagnosis.repairs.checks import Checks
from lightning_nanguard.diagnosis.repairs.flow import Flow, Op
from lightning_nanguard.diagnosis.repairs.source_file import Unpatchable
from lightning_nanguard.diagnosis.replay.mode import Deadline, Interruption, reason
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.runtime.micro_batches import MicroBatch

_MOST_EDITS = 16
_SHARE_OF_TIME = 2 / 3
"""Of what is left until the deadline. A decision to roll back may need replays after this."""


class Repairer:
    """Lives for one fit. `healthy` is kept up to date by its owner."""

    def __init__(self, healthy: Collection[MicroBatch]) -> None:
        self._healthy = healthy
        self._started = time.time()

    def repair(
        self,
        cause: Cause,
        replayer: Replayer,
        micro_batch: MicroBatch,
        usual: Variation,
        deadline: Deadline,
        blames_rows: bool = False,
    ) -> Cause:
        """Try edits of the line at which `cause` began. `blames_rows` says that a few of its rows are confirmed."""
        now = time.monotonic()
        deadline = replace(deadline, at=now + _SHARE_OF_TIME * (deadline.at - now))
        checks = Checks(replayer, micro_batch, replace(usual, forward_only=False, measures_gradients=True), deadline)
        flow, culprits = Flow(deadline), []
        try:
            with warnings.catch_warnings(action="ignore"):
                with np.errstate(divide="call", over="call", invalid="call", call=flow.note_numpy_error):
                    culprits = _culprits(flow, cause) if checks.record_failure(flow) else []
                candidate, outcome = self._search(cause, checks, flow, culprits)
        except Unpatchable as error:
            candidate, outcome = None, str(error)
        except (Exception, Interruption) as error:
            candidate, outcome = None, f"the search was cut short: {reason(error)}"
        rows = cause.rows if blames_rows else None
        if candidate is not None:
            return _with_patch(cause, candidate, outcome, rows)
        if cause.fp32_modules:
            return cause
        lead = upstream.follow(flow, culprits[0]) if culprits else None
        is_discarded = cause.phase == "backward" and any(
            later.name == "where" for op in culprits[:1] for later in op.downstream(8)
        )
        cause = with_facts(cause, ("Upstream", lead.text if lead else None), ("No patch", outcome))
        return replace(cause, advice=advice.untested(cause.advice, lead.kind if lead else None, is_discarded, rows))

    def _search(self, cause: Cause, checks: Checks, flow: Flow, culprits: list[Op]) -> tuple[Candidate | None, str]:
        if not culprits or culprits[0].place is None:
            return None, "the op was not found in your own code"
        checks.suspects_scale = any(op.name == "exp" for op in (culprits[0], *culprits[0].upstream(4)))
        candidates = Candidates(flow, culprits, checks.record_healthy(list(self._healthy)), self._started)
        tried, nearest, untried = 0, "", ""
        for candidate in candidates:
            if not checks.can_judge(candidate):
                untried = "a bound could hide the bug, and there is no healthy batch to test one on"
                continue
            if (verdict := checks.judge(candidate)).passes:
                return candidate, verdict.measured
            nearest = nearest or verdict.measured
            if (tried := tried + 1) == _MOST_EDITS:
                break
        if nearest:
            return None, f"tried {wording.count(tried, 'edit')}; the first that makes the step finite {nearest}"
        failed = f"tried {wording.count(tried, 'edit')}, and the step still fails" if tried else ""
        return None, untried or failed or "no known edit fits this line"


def _culprits(flow: Flow, cause: Cause) -> list[Op]:
    """The ops at the cause's line that may be the one that it names, the likeliest first."""

    def is_at_line(op: Op) -> bool:
        return (cause.file, cause.line) in (op.line, op.place and (op.place.code.co_filename, op.place.line))

    def unlikeliness(op: Op) -> tuple[bool, ...]:
        given = [operand.values for operand in op.inputs]
        is_at_edge = any(values.zeros or values.peak == 1 or not values.are_finite for values in given)
        return op.result.are_finite, not is_at_edge

    at_line = list(filter(is_at_line, flow.ops))
    name = (cause.op or "").strip("_")
    named = [op for op in at_line if op.name == name] or [op for op in at_line if name in op.name]
    return sorted(named or [op for op in at_line if not op.result.are_finite], key=unlikeliness)


def _with_patch(cause: Cause, candidate: Candidate, measured: str, rows: tuple[int, ...] | None) -> Cause:
    file = candidate.file
    patch = file.diff(candidate.text)
    fix = advice.tested(str(file.root) if patch else None, candidate.moves_activation, rows, bool(cause.fp32_modules))
    cause = with_facts(cause, (PATCH, _changed_lines(candidate, cause)), ("Tested", measured))
    return replace(cause, patch=patch, advice=fix)


def _changed_lines(candidate: Candidate, cause: Cause) -> str:
    """The lines that go and come, under their place unless that is the culprit's line."""
    old, new = (text.replace("\r", "").split("\n") for text in (candidate.file.text, candidate.text))
    shown: list[str] = []
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag != "equal":
            if shown or (candidate.file.name, start + 1) != (cause.file, cause.line):
                shown.append(f"{os.path.basename(candidate.file.name)}:{start + 1}")
            lines = textwrap.dedent("\n".join(old[start:end] + new[new_start:new_end])).expandtabs(4).split("\n")
            shown += [f"{'-' if index < end - start else '+'} {line}" for index, line in enumerate(lines)]
    return "\n".join(shown)
