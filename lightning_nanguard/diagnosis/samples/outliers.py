"""Explains a finite gradient that would ruin the run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lightning_nanguard.core import wording
from lightning_nanguard.core.finding import Finding
from lightning_nanguard.core.records import Cause, with_facts
from lightning_nanguard.core.trouble import Outlier
from lightning_nanguard.diagnosis.experiments.rows import RowSearch, batch_with_rows
from lightning_nanguard.diagnosis.replay.across_ranks import ask_every_rank
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime import batches
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.micro_batches import MicroBatch

_FIX = (
    "Look in this batch for a value in the wrong unit, or for a placeholder such as 1e30 that marks a missing one."
    " Fix or drop that sample. If the data is ordinary, lower the learning rate or set `gradient_clip_val`."
)


def describe(outlier: Outlier, are_sound: bool | None) -> Cause:
    norm, overflows = wording.number(outlier.gradient.norm), outlier.gradient.overflows
    harm = f"would overflow the state of `{overflows}`" if overflows else "is far above the usual"
    usual = "" if outlier.usual is None else f", where it had been up to about {wording.number(outlier.usual)}"
    finding = Finding(f"the gradient is finite, but it {harm}.").adding(
        ("Gradient", f"a norm of {norm}{usual}"),
        ("Weights", "sound: in a replay, a recent batch gives its usual loss" if are_sound else None),
    )
    return Cause(phase="outlier", advice=_FIX, _finding=finding)


def locate(cause: Cause, replayer: Replayer, step: Sequence[MicroBatch], loop: Loop) -> tuple[Cause, int | None]:
    """Add the rank and the rows to `cause`. Also return which micro-batch has them. All ranks call this together."""

    def search(replayer: Replayer) -> tuple[Cause, int] | None:
        rank = loop.ranks.rank
        for place, kept in enumerate(step if replayer.vote is None else ()):
            if not kept.why_not_replayable() and replayer.fails(kept):
                found = with_facts(replace(cause, rank=rank), ("Rank", str(rank) * (loop.ranks.size > 1)))
                return _with_rows(found, replayer, kept), place
        return None

    return next(filter(None, ask_every_rank(loop, replayer, search)[0]), (cause, None))


def _with_rows(cause: Cause, replayer: Replayer, kept: MicroBatch) -> Cause:
    if (batch := batch_with_rows(kept)) is None:
        return cause
    guess = tuple(sorted(batches.outstanding_rows(batch)))
    rows = RowSearch(batch, [(False, guess)] if guess else [], cured="the gradient is ordinary")
    rows.run(partial(replayer.fails, kept))
    return with_facts(replace(cause, rows=rows.rows), ("Rows", str(rows)))
