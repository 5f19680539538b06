"""Joins the stages for a validation, test or predict loop, where the guard only reports."""

import math
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_nanguard.core import tags, wording
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.formats import events
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Cause, Diagnosis, Incident, Outcome, with_facts
from lightning_nanguard.core.trouble import Position, Reading, Trouble, Verdict
from lightning_nanguard.diagnosis.evaluation import EvaluationDiagnoser
from lightning_nanguard.reporting.incidents import Incidents
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime import containers, results, tensors
from lightning_nanguard.runtime.data.loaders import Source
from lightning_nanguard.runtime.loop import Loop, StepRunner
from lightning_nanguard.runtime.micro_batches import MicroBatch, Recorder

_ONLY_REPORTED = Outcome(
    "warn",
    "Outside training it only reports. A diagnosis calls the step again, so shield what that writes with"
    " `is_replaying()`.",
)
_RAISED = Outcome("warn", "Raised the exception: outside training the guard only reports.", is_notable=True)


@dataclass(frozen=True)
class Reports:
    """Where the faults go."""

    incidents: Incidents
    timeline: Timeline | None
    step: int
    """On the loggers' axis."""

    @classmethod
    def outside_fit(
        cls, config: Config, loop: Loop, history: RunHistory, notify: Callable[[Incident], None]
    ) -> "Reports":
        """All ranks call this together."""
        run_id, timeline = uuid.uuid4().hex[:12], None
        dirpath = loop.ranks.broadcast(config.folder or loop.default_dirpath(run_id))
        if loop.loggers.has_tensorboard:
            timeline = Timeline(Records(loop.loggers, run_id, history.lineage, loop.step_number), history)
            timeline.set_parameters([])
        return cls(Incidents(loop, history, dirpath, timeline, notify), timeline, loop.step_number)


class EvaluationGuard:
    """Lives for one loop. Ranks may have unequal numbers of batches, so they meet only in `finish`."""

    def __init__(self, config: Config, loop: Loop, runner: StepRunner, history: RunHistory, reports: Reports) -> None:
        self._loop, self._history, self._reports, self._stage = loop, history, reports, runner.stage
        self._recorder = Recorder(loop.state, loop.console, for_replay=config.diagnose)
        self._diagnoser = EvaluationDiagnoser(config, loop, runner, history)
        self._kept: deque[MicroBatch] = deque(maxlen=1)
        self._waiting: list[Diagnosis] = []
        self._spoiled_metrics: set[str] = set()
        self._faults = 0
        self._first_batch: tuple[list[Tensor], list[int]] | None = None
        self._given: list[Tensor] = []
        self._is_first = config.diagnose

    def record(self, position: Position, arguments: tuple[Any, ...], source: Source | None) -> tuple[Any, ...]:
        """Keep the arguments of a step for a replay, and return those to call it with."""
        self._recorder.end_step(self._kept, typical=False)
        self._kept.clear()
        if self._is_first:
            self._is_first = False
            self._watch_for_edits(arguments[0])
        elif self._first_batch is not None:
            (given, checksums), self._first_batch = self._first_batch, None
            self._recorder.copies_tensors = tensors.checksums(given) != checksums
        self._given = containers.tensors_in(arguments[0])
        return self._recorder.record(self._kept, position, arguments, source)

    def _watch_for_edits(self, batch: Any) -> None:
        """Inference mode counts no edits. So the first batch is copied, and the rest too if the step changes that."""
        with self._loop.console.attempt("look into a batch"):
            if given := [each for each in containers.tensors_in(batch) if each.is_inference() and not each.is_nested]:
                self._first_batch, self._recorder.copies_tensors = (given, tensors.checksums(given)), True

    def check(self, output: Any, logged: Mapping[str, Tensor], loader: int | None) -> None:
        """`loader` is the index of the batch's loader, if there are several."""
        (kept,) = self._kept
        if kept.iterated and kept.arguments:  # The hooks are a batch behind.
            kept.position = kept.position._replace(batch_idx=kept.arguments[-1][0])
        with self._loop.console.attempt("check a step outside training", "Its faults may go unreported."):
            found = results.find_bad({**logged, **results.of_output(output, self._given)})
            if bad := [name for name in found if name not in self._spoiled_metrics]:
                self._spoiled_metrics.update(filter(results.is_metric_state, bad))  # They stay NaN from here on.
                cause = self._diagnoser.explain(bad, self._recorder.nonfinite_fields([kept]), kept)
                self._waiting.append(self._with_samples(cause, kept, loader))
                if self._loop.ranks.size == 1:
                    self._report_waiting()
            elif kept.source is not None and not found:
                kept.source.mark_good(self._stage)

    def note_error(self, error: Exception, loader: int | None) -> None:
        """Put the report on an exception that a non-finite value caused. The other ranks are elsewhere."""
        (kept,) = self._kept
        if (cause := self._diagnoser.explain_error(error, kept)) is not None:
            with self._loop.console.attempt("report an exception", ""), self._loop.ranks.alone():
                error.add_note(str(self._report(self._with_samples(cause, kept, loader), _RAISED)))
                self._write("failed")

    def _with_samples(self, cause: Cause, kept: MicroBatch, loader: int | None) -> Diagnosis:
        diagnosis = self._diagnosis(cause, kept.position, loader)
        return self._diagnoser.add_samples(diagnosis, self._recorder.nonfinite_fields([kept]), kept)

    def _diagnosis(self, cause: Cause, position: Position, loader: int | None) -> Diagnosis:
        which = None if loader is None else f"dataloader_idx {loader}"
        return Diagnosis(with_facts(cause, ("Loader", which)), position, stage=self._stage)

    def finish(self, aggregates: Mapping[str, Tensor], position: Position, status: str) -> None:
        """`aggregates` are the logged values of the whole loop. All ranks call this together."""
        self._report_waiting()
        if not self._faults:
            with self._loop.console.attempt("check the logged values"):
                bad = results.find_bad(aggregates)
                self._waiting += [
                    self._diagnosis(self._diagnoser.explain_aggregate(n), position, None) for n in bad[:1]
                ]
            self._report_waiting(limit=1)
        if self._faults:
            self._write(status)
            if status == "finished":
                self._loop.console.warn(f"`{self._stage}` had {wording.count(self._faults, 'fault')}.")

    def _report_waiting(self, limit: int | None = None) -> None:
        mine, self._waiting = self._waiting, []
        found = [diagnosis for waiting in self._loop.ranks.gather(mine) for diagnosis in waiting]
        for diagnosis in sorted(found, key=lambda each: each.position)[:limit]:
            self._report(diagnosis, _ONLY_REPORTED)

    def _report(self, diagnosis: Diagnosis, outcome: Outcome) -> Incident:
        self._faults += 1
        self._history.evaluation_faults += 1
        if self._reports.timeline:
            self._reports.timeline.mark(self._reports.step, events.EVALUATION)
        trouble = Trouble(reading=Reading(Verdict.FAULT, math.nan, None, math.nan, []))
        return self._reports.incidents.report(diagnosis, trouble, outcome, self._reports.step)

    def _write(self, status: str) -> None:
        reports, total = self._reports, self._history.evaluation_faults
        reports.incidents.save(reports.step)
        self._loop.loggers.scalars(reports.step, {tags.SCALARS + "evaluation_faults": float(total)}, {})
        if reports.timeline:
            with self._loop.console.attempt("write the NanGuard tab's data"):
                reports.timeline.flush(status)
