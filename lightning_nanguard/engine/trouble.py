"""Joins the stages once there is trouble."""

import math
from dataclasses import replace
from functools import partial

import torch

from lightning_nanguard.core import files, tags, wording
from lightning_nanguard.core.records import Diagnosis, Outcome, TrainingHaltedError, with_facts
from lightning_nanguard.core.restore_points import RestorePoint
from lightning_nanguard.core.run_rules import Decision
from lightning_nanguard.core.trouble import NonFiniteState, Plan, Reading, Trouble, Verdict
from lightning_nanguard.diagnosis import advice
from lightning_nanguard.engine.question import Question
from lightning_nanguard.engine.stages import Stages
from lightning_nanguard.recovery.actions import describe_skip

_START_AGAIN = "Fix the cause and start again."
_NO_FOLDER = "To keep the model's weights, catch this error and save them, or give the guard a `dirpath`."


class TroubleHandler:
    """All ranks call each method together, but for `report_and_let_go`."""

    def __init__(self, stages: Stages) -> None:
        self._stages, self._loop, self._history, self._policy = stages, stages.loop, stages.history, stages.policy
        self._monitor, self._diagnoser, self._recovery = stages.monitor, stages.diagnoser, stages.recovery
        self.question = Question(stages)
        self.why_halt_saved_nothing = ""
        self._good: RestorePoint | None = None

    def gather(self, reading: Reading, plan: Plan) -> Trouble:
        """Find what else is wrong with a step that was not healthy: in its batch and in the training state."""
        mine: list[str] = []
        with self._loop.console.attempt("look into a batch"):
            mine = self._stages.recorder.nonfinite_fields(self._stages.step.micro_batches)
        fields = tuple(dict.fromkeys(name for names in self._loop.ranks.gather(mine) for name in names))
        is_first = self._stages.snapshots.points.updates == 0 and not self._history.rollbacks
        has_blown_up = math.isinf(reading.loss) and not self._policy.state.streak
        if plan.verdict is Verdict.HARMLESS and not (is_first or has_blown_up):  # Most steps may be so. Keep it cheap.
            return Trouble(reading=reading, plan=plan, bad_fields=fields)
        strict = is_first and not fields  # A first step that fails shows that Inf in a weight is no mask.
        state = self._stages.state_check.find(strict)
        at_start = strict and state is not None and self._stages.state_check.find() is None
        growth = self._stages.meter.weight_norms.sudden_growth() if state is None else ""
        return Trouble(
            reading=reading, plan=plan, state=state, at_start=at_start, bad_fields=fields, weight_growth=growth
        )

    def explain(self, trouble: Trouble, afresh: bool = False) -> Diagnosis:
        loss = trouble.reading.loss if trouble.reading else math.nan
        rise = self._policy.state.levels.rise(self._loop.step_number(), loss)
        with self._loop.signals.held():
            return self._diagnoser.explain(
                trouble, self._stages.step.micro_batches, rise, self.question.suspect, afresh
            )

    def handle(self, trouble: Trouble, diagnosis: Diagnosis | None = None) -> Diagnosis | None:
        """Decide, explain, act and report."""
        with self._loop.signals.held(), self._recovery.rates.lifted():
            if trouble.reading is not None and not trouble.is_harmless:
                self._monitor.note_state(trouble.state)
            decision = self._policy.decide(trouble, partial(self.question.ask, trouble.state is None))
            if decision is None or decision.action is None:
                self._policy.note(decision, trouble)
                if decision is not None and decision.is_about_level:
                    self._stages.snapshots.start_anew()
                return None
            diagnosis = self._explain_decision(decision, trouble, diagnosis)
            self._policy.update_health(self._history.health)
            skip_text = self._describe_skip(diagnosis, trouble)
            outcome = self._recovery.act(
                decision, trouble, skip_text, blames_rate=advice.blames_the_rate(diagnosis.cause)
            )
            if decision.is_about_level:
                outcome = replace(outcome, text=outcome.text + self._save_good_checkpoint())
            if decision.is_drastic:
                self.question.last = None
                self._diagnoser.state.forget_updates()
                self.publish_rollbacks()
            incident = self._stages.incidents.report(diagnosis, trouble, outcome, self._monitor.step_number)
            if outcome.action == "halt":
                health = self._history.health
                health.halt_reason, health.halt_checkpoint = outcome.reason, self._halt_checkpoint(outcome)
                way_on = self._loop.checkpoints.how_to_resume
                if health.halt_checkpoint is None:
                    way_on = _NO_FOLDER if outcome.worth_saving and not self._loop.checkpoints.folder else _START_AGAIN
                raise TrainingHaltedError(incident, health.halt_checkpoint, way_on) from self._stages.step.error
            return diagnosis

    def _explain_decision(self, decision: Decision, trouble: Trouble, earlier: Diagnosis | None) -> Diagnosis:
        if decision.is_repeat or (trouble.reading is None and not trouble.state and self._policy.state.streak):
            return self._diagnoser.repeat_last(self._stages.step.micro_batches)
        if earlier is not None and (trouble.is_harmless or not decision.is_drastic):  # It is from before the update.
            return earlier
        diagnosis = self.explain(trouble, afresh=decision.is_drastic)
        return replace(diagnosis, reproduction=diagnosis.reproduction or (earlier.reproduction if earlier else None))

    def try_again(self) -> None:
        with self._loop.signals.held():
            for cause in self._diagnoser.try_again():
                self._stages.incidents.revise(cause)

    def put_back_buffers(self) -> None:
        """Those that have turned NaN between steps, if nothing else has."""
        stages, turned = self._stages, list[str]()
        with self._loop.signals.held():
            with self._loop.console.attempt("check the buffers"):
                turned = stages.buffers.turned_nonfinite()
            state = stages.state_check.find() if self._loop.ranks.any(bool(turned)) else None
            if state is not None and state.names == state.buffers:
                self._report_put_back(stages.before_step.put_back_buffers(set(turned) & set(state.buffers)))

    def _report_put_back(self, buffers: list[str]) -> None:
        found = {rank: names for rank, names in enumerate(self._loop.ranks.gather(buffers)) if names}
        if found:
            names = tuple(dict.fromkeys(name for each in found.values() for name in each))
            trouble = Trouble(state=NonFiniteState(buffers=names, ranks=tuple(found)))
            outcome = Outcome("warn", f"Put back {wording.listing(names)}, and kept the weights. Training goes on.")
            self._history.health.note_trouble(self._monitor.step_number)
            self._stages.incidents.report(self.explain(trouble), trouble, outcome, self._monitor.step_number)

    def report_and_let_go(self, error: Exception, why: str) -> None:
        """Put the report on a tied exception that is about to be raised. The other ranks are elsewhere."""
        ranks, plan = self._loop.ranks, Plan(Verdict.FAULT)
        rank, is_one_of_several = ranks.rank, ranks.size > 1
        squares, index = [0.0] * len(self._stages.meter.weights), self._loop.position().total_batch_idx
        reading = Reading(squares=squares, has_gradients=False, micro_batch=index, raised=True)
        with self._loop.console.attempt("report an exception", ""), self._loop.signals.held(), ranks.alone():
            self._monitor.count(self._loop.step_number(), reading, plan)
            diagnosis = self.explain(trouble := self.gather(reading, plan), afresh=True)
            if is_one_of_several:
                diagnosis = replace(
                    diagnosis, cause=with_facts(replace(diagnosis.cause, rank=rank), ("Rank", str(rank)))
                )
            outcome = Outcome("warn", f"Raised the exception, since {why}.", is_notable=True)
            error.add_note(str(self._stages.incidents.report(diagnosis, trouble, outcome, self._monitor.step_number)))
            self._monitor.log(reading, plan)

    def _describe_skip(self, diagnosis: Diagnosis, trouble: Trouble) -> str:
        leaves_no_trace = diagnosis.skip_undoes_all and self._loop.runner.automatic
        return describe_skip(trouble, bool(self._stages.step.updates), leaves_no_trace)

    def publish_rollbacks(self) -> None:
        """A sweep should not credit a learning rate that never ran."""
        if (history := self._history).rollbacks:
            factors = {"lr_factor": self._policy.lr_factor, "min_lr_factor": history.min_lr_factor}
            values = {"rollbacks": history.rollbacks, **factors}
            self._loop.state.logged.publish({tags.SCALARS + k: torch.tensor(float(v)) for k, v in values.items()})

    def _save_good_checkpoint(self) -> str:
        """Save the snapshot with the lowest loss, in place of an earlier one. Return what to say about that."""
        state, snapshots, health = self._policy.state, self._stages.snapshots, self._history.health
        if self._loop.checkpoints.folder is None or (point := snapshots.points.lowest(state.levels)) is None:
            return ""
        if point is not self._good:
            present, state.levels, state.was_told = state.levels, point.levels, False
            # A checkpoint's hooks are the user's code, and may draw random numbers.
            with self._loop.state.rngs().kept(), snapshots.swapped_in(point, whole=True, with_optimizers=True):
                path = self._loop.checkpoints.write(f"good-step={point.step}-{self._monitor.fit_id[:6]}")
            state.levels, state.was_told = present, True
            if path is None:
                return ""
            if self._good is not None and health.good_checkpoint not in (None, path) and self._loop.ranks.rank == 0:
                with self._loop.console.attempt("remove an earlier good checkpoint"):
                    files.remove(str(health.good_checkpoint))
            self._good, health.good_checkpoint = point, path
        return f" The best snapshot, from step {point.step:,}, is saved as {health.good_checkpoint}"

    def _halt_checkpoint(self, outcome: Outcome) -> str | None:
        if outcome.worth_saving:
            name = f"halt-step={self._loop.position().global_step}-{self._monitor.fit_id[:6]}"
            return self._loop.checkpoints.write(name, as_last=True) or self._loop.checkpoints.last_resumable()
        self.why_halt_saved_nothing = "the guard has halted the run, and has no state worth saving"
        return self._loop.checkpoints.last_resumable(outcome.weights_are_lost)
