"""Explains a fault of a validation, test or predict step. The ranks need not be in step there, so each does its own."""

import time
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

import torch

from lightning_nanguard.core import wording
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.finding import Finding
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Cause, Diagnosis, is_same
from lightning_nanguard.core.trouble import NonFiniteState
from lightning_nanguard.diagnosis import advice, differences, findings
from lightning_nanguard.diagnosis.experiments.rows import batch_with_rows
from lightning_nanguard.diagnosis.investigation import Investigation
from lightning_nanguard.diagnosis.repeats import Repeats
from lightning_nanguard.diagnosis.replay.mode import Deadline, Interruption, obstacle
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.diagnosis.samples.finder import SampleFinder
from lightning_nanguard.diagnosis.samples.trial import Fault
from lightning_nanguard.diagnosis.trace.errors import Tie, may_be_tied, tie
from lightning_nanguard.runtime import batches, tensors
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.runner import StepRunner
from lightning_nanguard.runtime.step_state import StepState


class EvaluationDiagnoser:
    def __init__(
        self, config: Config, loop: Loop, runner: StepRunner, history: RunHistory, before_step: StepState | None
    ) -> None:
        self._config, self._loop, self._runner = config, loop, runner
        self._causes = [incident.cause for incident in history.incidents if incident.stage == runner.stage]
        self._repeats = Repeats(self._find)
        self._samples = SampleFinder(config, history, loop.console, runner.stage)
        self._rewind = before_step.as_before if before_step else nullcontext
        self._errors: set[Hashable] = set()

    def _find(self, cause: Cause) -> Cause | None:
        return next((known for known in self._causes if is_same(known, cause)), None)

    def _replayer(self, clean_attributes: bool = False) -> Replayer:
        """With the whole `diagnosis_timeout`. Without `clean_attributes`, a metric that is NaN fails every replay."""
        deadline = Deadline(time.monotonic() + self._config.diagnosis_timeout, self._loop.signals)
        return Replayer(self._runner, 1, self._rewind, deadline, errors=self._errors, clean_attributes=clean_attributes)

    def explain(self, bad: Sequence[str], fields: Sequence[str], micro_batch: MicroBatch) -> Cause:
        """`bad` names the step's results that are not finite, and `fields` those of its batch."""
        symptom = (tuple(bad), tuple(fields))
        if (cause := self._repeats.presume(symptom)) is not None:
            return replace(cause, rows=None)
        with self._loop.signals.held():
            cause = self._replay(f"{bad[0]} is not finite", fields, micro_batch)
        if self._find(cause) is None:
            self._causes.append(cause)
        self._repeats.note(symptom, cause)
        return cause

    def add_samples(self, diagnosis: Diagnosis, fields: Sequence[str], micro_batch: MicroBatch) -> Diagnosis:
        with self._loop.signals.held():
            return self._samples.find(Fault(diagnosis, self._replayer(clean_attributes=True), fields), [micro_batch])

    def fails_with_any_weights(self, cause: Cause, fields: Sequence[str], micro_batch: MicroBatch) -> bool:
        """Not if its samples have passed before, or pass with weights that are small and positive."""
        if cause.phase in ("input", "state", "unknown"):
            return cause.phase == "input" or (cause.phase == "unknown" and bool(fields))
        if micro_batch.source is not None and micro_batch.source.has_passed("validate"):
            return False
        with self._loop.signals.held(), suppress(Exception, Interruption), ExitStack() as stack:
            with torch.inference_mode(False):
                for weight in self._runner.state.weights().values():
                    if weight.requires_grad and tensors.is_plain(weight):
                        stack.enter_context(tensors.holding(weight, weight.detach().abs() / 100))
            return self._replayer(clean_attributes=True).fails(micro_batch, micro_batch.batch)
        return False

    def end_with_the_real_step(self, micro_batch: MicroBatch) -> None:
        """So that a file which the step overwrites holds its real results."""
        if self._runner.last_was_altered:
            with self._loop.signals.held(), suppress(Exception, Interruption):
                replayer = self._replayer()
                replace(replayer, deadline=Deadline(replayer.deadline.at)).run(micro_batch)  # Despite any signal.

    def explain_error(
        self, error: Exception, fields: Sequence[str], micro_batch: MicroBatch
    ) -> tuple[Cause, Tie | None] | None:
        """`None` unless a non-finite value caused it or, where there is no replay, the batch holds one."""
        if not self._runner.may_replay:
            if fields and self._config.diagnose and may_be_tied(error):
                return _without_replay("the step raised", fields, micro_batch, self._loop.ranks.rank), None
            return None
        if self._config.diagnose and not self._runner.sharded:
            with self._loop.signals.held(), suppress(Exception, Interruption):
                if (tied := tie(self._replayer(), micro_batch, error)) is not None:
                    return self._replay("a non-finite value made the step raise", (), micro_batch), tied
        return None

    def _replay(self, what: str, fields: Sequence[str], micro_batch: MicroBatch) -> Cause:
        replayer, ranks = self._replayer(), self._loop.ranks
        if not self._runner.may_replay:
            weights = {name: weight for name, weight in self._runner.state.weights().items() if weight.requires_grad}
            if not fields and (bad := tensors.find_nonfinite(weights)):
                return findings.bad_start(NonFiniteState(weights=tuple(bad), ranks=(ranks.rank,)), several_ranks=False)
            return _without_replay(what, fields, micro_batch, ranks.rank)
        if not self._config.diagnose:
            why = "`diagnose=False`, so the step was not replayed"
        elif self._runner.sharded:
            why = "with sharded weights only training steps are replayed"
        else:
            try:
                if cause := Investigation(replayer, micro_batch, ranks.rank).run("", self._find, ranks.size > 1):
                    return cause
                why = differences.explain(replayer, [micro_batch], self._find(Cause(phase="unknown")) is None)
            except (Exception, Interruption) as error:
                why = obstacle(error)
        return findings.unknown(what, why, [findings.bad_batch(fields)], ranks.rank)

    def explain_aggregate(self, name: str) -> Cause:
        why = "no step returned or logged a non-finite value, so there is no batch to replay"
        advice = (
            "Look for a mean or a metric over no samples. If the value is made of results that the steps only keep,"
            " return those from the step, and the guard will trace them."
        )
        return replace(
            findings.unknown(f"the logged `{name}` is not finite at the end of the loop", why), advice=advice
        )


def _without_replay(what: str, fields: Sequence[str], micro_batch: MicroBatch, rank: int) -> Cause:
    """What the batch alone shows."""
    why = "a test or predict step may write results, so it is never called again"
    if not fields:
        return replace(findings.unknown(what, why, rank=rank), advice=advice.SCAN)
    batch = batch_with_rows(micro_batch)
    rows = () if batch is None else tuple(sorted(batches.nonfinite_rows(batch, fields)))
    finding = Finding(f"`{fields[0]}` is not finite, and {what}.").adding(
        ("Rows", f"{wording.listing(rows, 10)} (read off the batch, not confirmed: {why})" if rows else None)
    )
    return Cause(phase="input", rows=rows or None, rank=rank, advice=advice.INPUT, _finding=finding, _field=fields[0])
