"""Searches for a patch, and puts it, or else what was learned on the way, into a `Cause`."""

import difflib
import os
import textwrap
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Literal

from lightning_nanguard.core import wording
from lightning_nanguard.core.finding import PATCH
from lightning_nanguard.core.records import Cause, finding_of, with_facts
from lightning_nanguard.diagnosis import advice
from lightning_nanguard.diagnosis.repairs import upstream
from lightning_nanguard.diagnosis.repairs.candidates import Candidate, Candidates
from lightning_nanguard.diagnosis.repairs.checks import Checks, Size
from lightning_nanguard.diagnosis.repairs.flow import Flow, Op
from lightning_nanguard.diagnosis.repairs.source_file import Unpatchable
from lightning_nanguard.diagnosis.replay.mode import Interruption, reason
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime.micro_batches import MicroBatch

HEALTHY_BATCHES = 3
_MOST_EDITS = 16
_RECENT_STEPS = 100
_LONGEST_CHAIN = 16
_SHARE_OF_TIME = 2 / 3
"""Of what is left until the deadline. A decision to roll back may need replays after this."""

Suspect = Literal["rows", "weights"]


class Repairer:
    """Lives for one fit. `healthy` is kept up to date by its owner."""

    def __init__(self, healthy: Collection[MicroBatch], has_trained: Callable[[], bool] = lambda: True) -> None:
        self._healthy, self._has_trained = healthy, has_trained
        self._recent: deque[Size] = deque(maxlen=_RECENT_STEPS)
        self._started = time.time()

    def note_usual(self, loss: float, gradient_norm: float) -> None:
        self._recent.append(Size(loss, gradient_norm))

    def repair(self, cause: Cause, replayer: Replayer, micro_batch: MicroBatch, suspect: Suspect | None) -> Cause:
        """Try edits of the code in which `cause` began. It makes no collective call.

        `suspect` says what else has been blamed: a few confirmed rows, or weights that grew suddenly.
        """
        if cause.op is None:
            return cause
        now, deadline = time.monotonic(), replayer.deadline
        deadline = replace(deadline, at=now + _SHARE_OF_TIME * (deadline.at - now))
        checks = Checks(replace(replayer, deadline=deadline), micro_batch, self._recent)
        # A bound would change the model where the weights are at fault, or where fp32 is known to do.
        takes_bounds = suspect != "weights" and not (cause.fp32_modules and cause.phase == "forward")
        lead = None
        try:
            with warnings.catch_warnings(action="ignore"):
                flow = Flow()
                with flow.watching_numpy():
                    culprits = _culprits(flow, cause) if checks.record_failure(flow) else []
                lead = upstream.follow(culprits[0]) if culprits else None
                candidate, outcome = self._search(checks, flow, culprits, takes_bounds and self._has_trained())
        except Unpatchable as error:
            candidate, outcome = None, str(error)
        except (Exception, Interruption) as error:
            candidate, outcome = None, f"the search was cut short: {reason(error)}"

        rows = cause.rows if suspect == "rows" else None
        if candidate is not None:
            patched = _with_patch(cause, candidate, outcome, rows if candidate.kind == "bound" else None)
            return replace(patched, advice=f"{patched.advice} {advice.UPDATES}") if suspect == "weights" else patched
        if not takes_bounds or cause.fp32_modules:
            return cause
        cause = with_facts(cause, ("Upstream", lead.text if lead else None), ("No patch", outcome))
        guess = advice.untested(cause.advice, lead.kind if lead else None, rows)
        return replace(cause, advice=guess if self._has_trained() else advice.without_bounds(guess))

    def _search(
        self, checks: Checks, flow: Flow, culprits: list[Op], takes_bounds: bool
    ) -> tuple[Candidate | None, str]:
        """The first edit that passes and what was measured, or else why there is none."""
        if not culprits or culprits[0].place is None:
            return None, "the op was not found in your own code"
        usual = checks.record_healthy(list(self._healthy)[-HEALTHY_BATCHES:], culprits[0])
        tried, nearest, untried = 0, "", ""
        for candidate in Candidates(flow, culprits, usual, checks.loss_is_finite, self._started):
            if not checks.can_judge(candidate) or (candidate.kind == "bound" and not takes_bounds):
                untried = "a bound could hide the bug, and no healthy batch runs this line to test one on"
                continue
            if (verdict := checks.judge(candidate)).passes:
                return candidate, verdict.measured
            nearest = nearest or verdict.measured
            if (tried := tried + 1) == _MOST_EDITS:
                break
        if nearest:
            return None, f"tried {wording.count(tried, 'edit')}; the first to make the step finite {nearest}"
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
    named = [op for op in at_line if op.name.replace("_", "") == (cause.op or "").replace("_", "")]
    found = sorted(named or at_line, key=unlikeliness)
    chain = [*found[:1], *(found[0].nonfinite_upstream(_LONGEST_CHAIN) if found else ())]
    came_from_outside = any(op.name == "lift_fresh" and not op.result.are_finite for op in chain)
    return flow.numpy_errors + found if came_from_outside else found


def _with_patch(cause: Cause, candidate: Candidate, measured: str, rows: tuple[int, ...] | None) -> Cause:
    file = candidate.file
    patch = file.diff(candidate.text)
    root = "the working directory" if file.root == Path.cwd() else str(file.root)
    fix = advice.tested(root if patch else None, candidate.moves_activation, rows, bool(cause.fp32_modules))
    finding = (
        finding_of(cause).without("No fix").adding((PATCH, _changed_lines(candidate, cause)), ("Tested", measured))
    )
    return replace(cause, patch=patch, advice=fix, _finding=finding)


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
