"""Explains a finite gradient that would ruin the run."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_nanguard.core import wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.finding import Finding
from lightning_nanguard.core.records import Cause, with_facts
from lightning_nanguard.core.trouble import Outlier
from lightning_nanguard.diagnosis.experiments.rows import RowSearch, batch_with_rows
from lightning_nanguard.diagnosis.replay.across_ranks import Answer, ask_every_rank
from lightning_nanguard.diagnosis.replay.mode import ReplayMode, Vote
from lightning_nanguard.diagnosis.samples.trial import Fault
from lightning_nanguard.runtime import batches
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks

_FIX = (
    "Look in this batch for a value in the wrong unit, or for a placeholder such as 1e30 that marks a missing one."
    " Fix or drop that sample. If the data is ordinary, lower the learning rate or set `gradient_clip_val`."
)


def _fails(fault: Fault, kept: MicroBatch, vote: Vote | None = None, batch: object = None) -> bool:
    change = replace(fault.usual, batch=batch)
    return fault.replayer.run(kept, ReplayMode(fault.deadline, vote), change).failure is not None


def describe(outlier: Outlier, are_sound: bool | None) -> Cause:
    norm, overflows = wording.number(outlier.gradient.norm), outlier.gradient.overflows
    harm = f"would overflow the state of `{overflows}`" if overflows else "is far above the usual"
    usual = "" if outlier.usual is None else f", where it had been up to about {wording.number(outlier.usual)}"
    finding = Finding(f"the gradient is finite, but it {harm}.").adding(
        ("Gradient", f"a norm of {norm}{usual}"),
        ("Weights", "sound: in a replay, a recent batch gives its usual loss" if are_sound else None),
    )
    return Cause(phase="outlier", advice=_FIX, _finding=finding)


def locate(
    cause: Cause, fault: Fault, micro_batches: Sequence[MicroBatch], ranks: Ranks, console: Console
) -> tuple[Cause, int | None]:
    """Add the rank and the rows to `cause`. Also return which micro-batch has them. All ranks call this together."""

    def search(vote: Vote | None) -> Answer[tuple[Cause, int]]:
        for place, kept in enumerate(micro_batches if vote is None else ()):
            if not kept.why_not_replayable() and _fails(fault, kept):
                found = with_facts(replace(cause, rank=ranks.rank), ("Rank", str(ranks.rank) * (ranks.size > 1)))
                return Answer((_with_rows(found, fault, kept), place))
        return Answer()

    answers = ask_every_rank(ranks, console, search)
    return next((answer.value for answer in answers if answer.value), (cause, None))


def _with_rows(cause: Cause, fault: Fault, kept: MicroBatch) -> Cause:
    if (batch := batch_with_rows(kept)) is None:
        return cause
    guess = tuple(sorted(batches.outstanding_rows(batch)))
    rows = RowSearch(batch, [(False, guess)] if guess else [], cured="the gradient is ordinary")
    rows.run(lambda changed: _fails(fault, kept, batch=changed))
    return with_facts(replace(cause, rows=rows.rows), ("Rows", str(rows)))
