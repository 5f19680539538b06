"""Takes a skipped step again with good samples in place of the bad ones, and counts the samples of each step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_nanguard.core.formats import events
from lightning_nanguard.core.records import Outcome
from lightning_nanguard.core.trouble import Verdict
from lightning_nanguard.engine.stages import Stages
from lightning_nanguard.engine.step import Step
from lightning_nanguard.engine.trouble import TroubleHandler
from lightning_nanguard.engine.updates import Updates
from lightning_nanguard.runtime.micro_batches import MicroBatch

_MAX_RETRIES = 4  # One batch may hold samples with several causes, which come to light one by one.
_REPLACED = "Put good samples in place of the bad ones, and took the step again. Training goes on."


class SampleCounts(Metric):
    """How many samples were drawn and how many replaced, summed over the ranks."""

    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(2, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, drawn: int, replaced: int) -> None:
        self.counts += self.counts.new_tensor([drawn, replaced])

    def compute(self) -> Tensor:
        return self.counts


class BadSamples:
    """All ranks call each method together, and get the same answer."""

    def __init__(self, stages: Stages, handler: TroubleHandler, updates: Updates) -> None:
        self._stages, self._handler, self._updates = stages, handler, updates
        self._loop, self._history = stages.loop, stages.history
        self._drawn = 0
        """On this rank, since they were last added up."""
        self._counts = SampleCounts().to(self._loop.ranks.device) if self._loop.ranks.size > 1 else None

    def retry(self, run: Callable[[MicroBatch, list[MicroBatch]], Any], output: Any) -> Any:
        """While other samples can save a step that has just been skipped, take it again. Return its last output.

        `run` gets each micro-batch and the list of them, and takes it the way of any step, up to the update.
        """
        while self._stages.step.plan.undo and (micro_batches := self._begin_retry()):
            rngs = self._loop.state.rngs()
            for each in micro_batches:
                if each.rng is not None:  # Python's and NumPy's move on, since what was kept of them may be older.
                    present = rngs.get()
                    rngs.set(replace(each.rng, python=present.python, numpy=present.numpy))
                output = run(each, micro_batches)
        return output

    def _begin_retry(self) -> list[MicroBatch]:
        stages, history, step = self._stages, self._history, self._stages.step
        if step.reading is None or step.updates or step.retries == _MAX_RETRIES or not stages.policy.replaces_samples:
            return []
        if (trouble := self._handler.gather(step.reading, step.plan)).state:
            return []
        diagnosis = step.diagnosis = step.diagnosis or self._handler.explain(trouble)
        again = [each.stand_in or each for each in step.micro_batches]
        is_whole = len(again) == step.batches and not any(each.iterated or each.why_not_replayable() for each in again)
        if not diagnosis.is_repaired or self._loop.ranks.any(not is_whole):
            return []
        number = self._loop.step_number()
        history.faults += 1
        history.retried_steps += 1
        history.health.note_trouble(number)
        if stages.monitor.timeline:
            stages.monitor.timeline.mark(number, events.FAULT)
        stages.incidents.report(diagnosis, trouble, Outcome("skip", _REPLACED, True, topic="replace"), number)
        self._loop.state.zero_grad()
        stages.before_step.restore()  # A manual step may have gone on after its skip.
        self._updates.release_schedulers()
        stages.step = step.for_retry()
        return again

    def count(self, step: Step) -> float:
        """Count the samples of a step that is over, and return the share of them that was replaced."""
        drawn = replaced = 0
        for micro_batch in step.micro_batches:
            for part in micro_batch.source.parts if micro_batch.source else ():
                drawn += part.loader.batch_size or 1 if part.keys is None else len(part.keys)
                replaced += len(part.replaced)
                if part.keys is not None and step.plan.verdict is Verdict.HEALTHY:
                    part.loader.mark_good(part.keys, "train")
        history = self._history
        if self._counts is not None:  # The rules need the ranks' sum at once only while samples are being replaced.
            if not ((step.replaced or history.bad_samples.changes) and self._stages.policy.replaces_samples):
                self._drawn += drawn
                return 0.0
            drawn, replaced = self._sum(drawn, replaced)
        replaced += step.replaced
        history.samples += drawn
        history.replaced_samples += replaced
        return replaced and replaced / max(drawn, replaced)

    def add_up(self) -> None:
        """Bring the run's count of samples up to date."""
        self._history.samples += self._sum(self._drawn, 0)[0]
        self._drawn = 0

    def _sum(self, drawn: int, replaced: int) -> list[int]:
        if self._counts is None:
            return [drawn, replaced]
        self._counts.reset()
        self._counts.update(drawn, replaced)
        return self._counts.compute().tolist()
