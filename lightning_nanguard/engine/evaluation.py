"""Joins the stages for a validation, test or predict loop."""

import math
import uuid
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_nanguard.core import tags, wording
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.formats import events
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Cause, Diagnosis, Incident, Outcome, with_facts
from lightning_nanguard.core.trouble import Position, Reading, Trouble
from lightning_nanguard.diagnosis.evaluation import EvaluationDiagnoser
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents
from lightning_nanguard.diagnosis.trace.errors import Tie
from lightning_nanguard.engine.errors import unknown
from lightning_nanguard.engine.stages import Stages
from lightning_nanguard.reporting.incidents import Incidents
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime import batches, containers, results, tensors
from lightning_nanguard.runtime.data.loaders import Source
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.micro_batches import MicroBatch, Recorder
from lightning_nanguard.runtime.patching import Wrapper, nothing
from lightning_nanguard.runtime.runner import StepRunner
from lightning_nanguard.runtime.state import LoggedValues
from lightning_nanguard.runtime.step_state import StepState

_LOGGED = ("evaluation_faults", "left_out_samples")
_ONLY_REPORTED = Outcome("warn", "Left the values as they are.")
_LEFT_OUT = Outcome(
    "skip",
    "The batch fails whatever the weights, so it is kept out of logged means and metrics.",
    True,
    topic="out",
)
_BY_THE_MODEL = Outcome(
    "warn", "Left the values as they are, since the batch may pass with other weights.", True, topic="model"
)
_TOO_MANY = Outcome("warn", "Left the values as they are, since over half of the loader fails.", True, topic="half")
_RAISED = Outcome("warn", "Raised the exception.", is_notable=True)


class EvaluationGuard:
    """Lives for one loop. Ranks may have unequal numbers of batches, so they meet only in `finish`.

    It can leave a batch out only of the values `logged` within a fit. `lengths` counts each loader's batches.
    With `is_quiet` it reports only an exception that it lets go.
    """

    def __init__(
        self,
        config: Config,
        loop: Loop,
        runner: StepRunner,
        history: RunHistory,
        notify: Callable[[Incident], None],
        fit: Stages | None,
        logged: LoggedValues | None,
        lengths: Sequence[float],
        is_quiet: bool,
    ) -> None:
        if fit is not None:
            self._incidents, self._step = fit.incidents, fit.monitor.step_number
        else:
            run_id, self._step, timeline = uuid.uuid4().hex[:12], loop.step_number(), None
            if loop.loggers.has_tensorboard:
                timeline = Timeline(Records(loop.loggers, run_id, history.lineage, self._step), history, {})
            self._incidents = Incidents(loop, history, config.folder, run_id, timeline, notify)
        self._status = "running" if fit else "finished"
        self._is_quiet, self._catches_errors = is_quiet, config.catch_errors
        self.leaves_out = logged is not None and config.intervenes and config.on_bad_samples != "skip_step"
        self._before_step = StepState(loop.state, loop.console, logged) if self.leaves_out else None
        self._lengths, self._failed = lengths, Counter[int]()
        self.has_left_out = False
        self._loop, self._history, self._stage = loop, history, runner.stage
        self._recorder = Recorder(loop.state, loop.console, for_replay=config.diagnose and runner.may_replay)
        self._diagnoser = EvaluationDiagnoser(config, loop, runner, history, self._before_step)
        self._kept: deque[MicroBatch] = deque(maxlen=1)
        self._waiting: list[tuple[Diagnosis, Outcome]] = []
        self._spoiled_metrics: set[str] = set()
        self._faults = 0
        self._first_batch: tuple[list[Tensor], list[int]] | None = None
        self._given: list[Tensor] = []
        self._is_first, self._was_finite = config.diagnose, False

    def record(self, position: Position, arguments: tuple[Any, ...], source: Source | None) -> tuple[Any, ...]:
        """Keep the arguments of a step for a replay, and return those to call it with."""
        self._recorder.end_step(self._kept, self._was_finite and self._stage != "validate")
        self._was_finite = False
        self._kept.clear()
        if self._is_first:
            self._is_first = False
            self._watch_for_edits(arguments[0])
        elif self._first_batch is not None:
            (given, checksums), self._first_batch = self._first_batch, None
            self._recorder.copies_tensors = tensors.checksums(given) != checksums
        if self._before_step is not None:
            self._before_step.capture()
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
            named = {**logged, **results.of_output(output, self._given)}
            found = results.find_bad(named)
            if bad := [name for name in found if name not in self._spoiled_metrics]:
                cause = self._diagnoser.explain(bad, self._recorder.nonfinite_fields([kept]), kept)
                diagnosis, outcome = self._judge(cause, loader, may_leave_out=any(map(results.is_averaged, bad)))
                if outcome.left_out:
                    self._undo()
                else:  # They stay NaN from here on.
                    self._spoiled_metrics.update(filter(results.is_state, bad))
                self._queue(diagnosis, outcome)
            self._was_finite = not found
            for part in kept.source.known_parts if kept.source and not found else ():
                part.loader.mark_good(part.keys or (), self._stage)

    def catch(self, error: Exception, loader: int | None, may_rerun: bool) -> Tie | None:
        """Leave out a batch that makes the step raise whatever the weights. Its output is then a `stand_in`.

        If the exception has to go on its way, put the report on it. The other ranks are elsewhere.
        """
        (kept,) = self._kept
        with self._loop.console.attempt("report an exception", ""):
            if not (explained := self._diagnoser.explain_error(error, self._recorder.nonfinite_fields([kept]), kept)):
                return None
            cause, tie = explained
            may_leave_out = tie is not None and self._catches_errors and may_rerun and not kept.iterated
            diagnosis, outcome = self._judge(cause, loader, may_leave_out)
            if tie and outcome.left_out and self._before_step:
                self._before_step.restore_metrics()  # The step is run again to its end.
                self._queue(diagnosis, outcome)
                return tie
            with self._loop.ranks.alone():
                error.add_note(str(self._report(diagnosis, _RAISED)))
                self._write("failed")
        return None

    def _judge(self, cause: Cause, loader: int | None, may_leave_out: bool) -> tuple[Diagnosis, Outcome]:
        (kept,) = self._kept
        fields, outcome = self._recorder.nonfinite_fields([kept]), _ONLY_REPORTED
        diagnosis = self._diagnoser.add_samples(self._diagnosis(cause, kept.position, loader), fields, kept)
        if may_leave_out and self._before_step is not None:
            self._failed[loader or 0] += 1
            length = self._lengths[loader or 0]
            if self._failed[loader or 0] > (length if length < math.inf else max(kept.position.batch_idx + 1, 2)) / 2:
                outcome = _TOO_MANY
            elif self._diagnoser.fails_with_any_weights(cause, fields, kept):
                outcome, self.has_left_out = replace(_LEFT_OUT, left_out=_size_of(kept)), True
            else:
                outcome = _BY_THE_MODEL
        self._diagnoser.end_with_the_real_step(kept)
        return diagnosis, outcome

    def stand_in(self, step: Wrapper, tie: Tie) -> Any:
        """An output of the usual form that is all NaN. Running the step also makes the collectives that it owes."""
        (kept,), contents = self._kept, ModuleContents(self._loop.state.model)
        output = tie.run(step, kept, *kept.arguments)
        self._undo(contents.restore)
        return containers.map_tensors(output, unknown)

    def _undo(self, restore_more: Callable[[], None] = nothing) -> None:
        """Take the present batch out of the logged means and the metrics."""
        assert self._before_step is not None
        with self._before_step.keeping_list_lengths() if self._loop.ranks.size > 1 else nullcontext():
            restore_more()
            self._before_step.restore_metrics()

    def _queue(self, diagnosis: Diagnosis, outcome: Outcome) -> None:
        if not self._is_quiet:
            self._waiting.append((diagnosis, outcome))
            if self._loop.ranks.size == 1:
                self._report_waiting()

    def _diagnosis(self, cause: Cause, position: Position, loader: int | None) -> Diagnosis:
        which = None if loader is None else f"dataloader_idx {loader}"
        return Diagnosis(with_facts(cause, ("Loader", which)), position, stage=self._stage)

    def finish(self, aggregates: Mapping[str, Tensor], position: Position) -> None:
        """`aggregates` are the logged values of the whole loop. All ranks call this together."""
        self._report_waiting()
        if not self._faults:
            with self._loop.console.attempt("check the logged values"):
                bad = results.find_bad(aggregates)
                for cause in map(self._diagnoser.explain_aggregate, bad[:1]):
                    self._waiting.append((self._diagnosis(cause, position, None), _ONLY_REPORTED))
            self._report_waiting(limit=1)
        if self._faults:
            self._write(self._status)
            if self._status == "finished":
                self._loop.console.warn(f"`{self._stage}` had {wording.count(self._faults, 'fault')}.")
                self._loop.loggers.close()

    def _report_waiting(self, limit: int | None = None) -> None:
        mine, self._waiting = self._waiting, []
        found = [each for waiting in self._loop.ranks.gather(mine) for each in waiting]
        for diagnosis, outcome in sorted(found, key=lambda each: each[0].position)[:limit]:
            self._history.left_out_samples += outcome.left_out
            self._report(diagnosis, outcome)

    def _report(self, diagnosis: Diagnosis, outcome: Outcome) -> Incident:
        self._faults += 1
        self._history.evaluation_faults += 1
        if self._incidents.timeline:
            self._incidents.timeline.mark(self._step, events.EVALUATION)
        return self._incidents.report(diagnosis, Trouble(reading=Reading()), outcome, self._step)

    def _write(self, status: str) -> None:
        self._incidents.save()
        counts = {tags.SCALARS + name: float(count) for name in _LOGGED if (count := self._history.totals[name])}
        self._loop.loggers.scalars(self._step, counts, {})
        if self._incidents.timeline:
            with self._loop.console.attempt("write the NanGuard tab's data"):
                self._incidents.timeline.flush(status)


def _size_of(kept: MicroBatch) -> int:
    parts = kept.source.known_parts if kept.source else []
    is_collated = len(parts) == 1 and parts[0].loader.collates
    return len(parts[0].keys or ()) if is_collated else batches.length(kept.batch) or 1
