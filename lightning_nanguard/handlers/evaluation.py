"""Joins the stages for a validation, test or predict loop."""

import uuid
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_nanguard.core import tags, wording
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.formats import events
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Cause, Diagnosis, Incident, Outcome, with_facts
from lightning_nanguard.core.trouble import Position, Reading, Trouble
from lightning_nanguard.diagnosis.evaluation import EvaluationDiagnoser
from lightning_nanguard.diagnosis.trace.errors import Tie
from lightning_nanguard.handlers.leaving_out import LeavingOut, size_of, steers_the_run
from lightning_nanguard.reporting.incidents import Incidents
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime import containers, results, tensors
from lightning_nanguard.runtime.data.loaders import Source
from lightning_nanguard.runtime.loop import Loop, StepRunner
from lightning_nanguard.runtime.micro_batches import MicroBatch, Recorder

_LOGGED = ("evaluation_faults", "left_out_samples")
_ONLY_REPORTED = Outcome("warn", "Left the values as they are.")
_LEFT_OUT = Outcome("skip", "Left the guilty samples out of validation, and ran the step on the rest.")
_BATCH_LEFT_OUT = Outcome("skip", "Left what the batch gave that was not finite out of the validation's means.")
_RAISED = Outcome("warn", "Raised the exception.", is_notable=True)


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
            timeline = Timeline(Records(loop.loggers, run_id, history.lineage, loop.step_number), history, {})
            timeline.set_parameters([])
        return cls(Incidents(loop, history, dirpath, timeline, notify), timeline, loop.step_number)


class EvaluationGuard:
    """Lives for one loop. Ranks may have unequal numbers of batches, so they meet only in `finish`.

    Without `leaving_out` it only reports. With `is_quiet` it reports only an exception that it lets go.
    """

    def __init__(
        self,
        config: Config,
        loop: Loop,
        runner: StepRunner,
        history: RunHistory,
        reports: Reports,
        leaving_out: LeavingOut | None,
        is_quiet: bool,
    ) -> None:
        self._leaving_out, self._is_quiet, self._catches_errors = leaving_out, is_quiet, config.catch_errors
        self._loop, self._history, self._reports, self._stage = loop, history, reports, runner.stage
        replays = config.diagnose and runner.stage == "validate"
        self._recorder = Recorder(loop.state, loop.console, for_replay=replays)
        self._diagnoser = EvaluationDiagnoser(
            config, loop, runner, history, leaving_out.before_step if leaving_out else None
        )
        self._kept: deque[MicroBatch] = deque(maxlen=1)
        self._waiting: list[Diagnosis] = []
        self._spoiled_metrics: set[str] = set()
        self._faults = 0
        self._first_batch: tuple[list[Tensor], list[int]] | None = None
        self._given: list[Tensor] = []
        self._is_first, self._was_finite = config.diagnose, False

    def record(self, position: Position, arguments: tuple[Any, ...], source: Source | None) -> tuple[Any, ...]:
        """Keep the arguments of a step for a replay, and return those to call it with."""
        self._recorder.end_step(self._kept, was_applied=self._was_finite and self._stage != "validate")
        self._was_finite = False
        self._kept.clear()
        if self._is_first:
            self._is_first = False
            self._watch_for_edits(arguments[0])
        elif self._first_batch is not None:
            (given, checksums), self._first_batch = self._first_batch, None
            self._recorder.copies_tensors = tensors.checksums(given) != checksums
        if self._leaving_out is not None:
            self._leaving_out.before_step.capture()
        self._given = containers.tensors_in(arguments[0])
        return self._recorder.record(self._kept, position, arguments, source)

    def _watch_for_edits(self, batch: Any) -> None:
        """Inference mode counts no edits. So the first batch is copied, and the rest too if the step changes that."""
        with self._loop.console.attempt("look into a batch"):
            if given := [each for each in containers.tensors_in(batch) if each.is_inference() and not each.is_nested]:
                self._first_batch, self._recorder.copies_tensors = (given, tensors.checksums(given)), True

    def check(
        self, output: Any, logged: Mapping[str, Tensor], loader: int | None, may_rerun: bool
    ) -> MicroBatch | None:
        """Return a smaller batch to run the step on, if its first run has been undone.

        `loader` is the index of the batch's loader, if there are several.
        """
        (kept,) = self._kept
        if kept.iterated and kept.arguments:  # The hooks are a batch behind.
            kept.position = kept.position._replace(batch_idx=kept.arguments[-1][0])
        with self._loop.console.attempt("check a step outside training", "Its faults may go unreported."):
            named = {**logged, **results.of_output(output, self._given)}
            found = results.find_bad(named)
            if bad := [name for name in found if name not in self._spoiled_metrics]:
                cause = self._diagnoser.explain(bad, self._recorder.nonfinite_fields([kept]), kept)
                leaves_out = self._leaving_out is not None and steers_the_run(bad, named)
                diagnosis = self._with_samples(cause, kept, loader, repairs=leaves_out and may_rerun)
                if leaves_out:
                    diagnosis = self._leave_out(diagnosis, kept, loader, raised=False)
                if not diagnosis.left_out:  # They stay NaN from here on.
                    self._spoiled_metrics.update(filter(results.is_state, bad))
                self._queue(diagnosis)
                return kept.stand_in if diagnosis.left_out else None
            self._was_finite = not found
            if kept.source is not None and not found:
                kept.source.mark_good(self._stage)
        return None

    def catch(self, error: Exception, loader: int | None, may_rerun: bool) -> tuple[MicroBatch, Tie] | None:
        """Undo a step that a non-finite value made raise, and return its batch.

        If the exception has to go on its way, put the report on it. The other ranks are elsewhere.
        """
        (kept,) = self._kept
        with self._loop.console.attempt("report an exception", ""):
            if not (explained := self._diagnoser.explain_error(error, self._recorder.nonfinite_fields([kept]), kept)):
                return None
            cause, tie = explained
            leaves_out = self._leaving_out is not None and self._catches_errors and may_rerun and not kept.iterated
            diagnosis = self._with_samples(cause, kept, loader, repairs=leaves_out)
            if tie and leaves_out and (diagnosis := self._leave_out(diagnosis, kept, loader, raised=True)).left_out:
                self._queue(diagnosis)
                return kept, tie
            with self._loop.ranks.alone():
                error.add_note(str(self._report(diagnosis, _RAISED)))
                self._write("failed")
        return None

    def _leave_out(self, diagnosis: Diagnosis, kept: MicroBatch, loader: int | None, raised: bool) -> Diagnosis:
        assert self._leaving_out is not None
        size, is_repaired = size_of(kept), kept.stand_in is not None
        count = diagnosis.guilty_samples if is_repaired else size
        if not self._leaving_out.allows(loader or 0, kept.position.batch_idx, count / size):
            return diagnosis
        if is_repaired or raised:
            self.undo()
        else:
            self._leaving_out.before_step.restore_nonfinite()
        return replace(diagnosis, left_out=count, is_repaired=is_repaired)

    def undo(self) -> None:
        assert self._leaving_out is not None
        self._leaving_out.before_step.restore(everything=True)

    def _queue(self, diagnosis: Diagnosis) -> None:
        if not self._is_quiet:
            self._waiting.append(diagnosis)
            if self._loop.ranks.size == 1:
                self._report_waiting()

    def _with_samples(self, cause: Cause, kept: MicroBatch, loader: int | None, repairs: bool) -> Diagnosis:
        diagnosis = self._diagnosis(cause, kept.position, loader)
        return self._diagnoser.add_samples(diagnosis, self._recorder.nonfinite_fields([kept]), kept, repairs)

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
            self._history.left_out_samples += diagnosis.left_out
            left_out = _LEFT_OUT if diagnosis.is_repaired else _BATCH_LEFT_OUT
            self._report(diagnosis, left_out if diagnosis.left_out else _ONLY_REPORTED)

    def _report(self, diagnosis: Diagnosis, outcome: Outcome) -> Incident:
        self._faults += 1
        self._history.evaluation_faults += 1
        if self._reports.timeline:
            self._reports.timeline.mark(self._reports.step, events.EVALUATION)
        trouble = Trouble(reading=Reading())
        return self._reports.incidents.report(diagnosis, trouble, outcome, self._reports.step)

    def _write(self, status: str) -> None:
        reports, totals = self._reports, self._history.totals
        reports.incidents.save()
        self._loop.loggers.scalars(
            reports.step, {tags.SCALARS + name: float(totals[name]) for name in _LOGGED if totals[name]}, {}
        )
        if reports.timeline:
            with self._loop.console.attempt("write the NanGuard tab's data"):
                reports.timeline.flush(status)
