"""What follows a step: decide whether its trouble is persistent, explain it, act on it and report it."""

import math
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_nanguard.core import files, wording
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.formats import events
from lightning_nanguard.core.policy import Decision, Policy
from lightning_nanguard.core.records import Incident, Reading, Ruin, TrainingHaltedError, Verdict
from lightning_nanguard.diagnosis.diagnoser import Diagnoser, Finding
from lightning_nanguard.integration.checkpoints import Checkpoints
from lightning_nanguard.measure.health import Health
from lightning_nanguard.monitor import Watch
from lightning_nanguard.recovery import scale
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.reporting.incidents import Incidents, default_dirpath
from lightning_nanguard.reporting.notices import Notices
from lightning_nanguard.runtime import compat
from lightning_nanguard.runtime.capture import Recorder
from lightning_nanguard.runtime.state import StepState


@dataclass(frozen=True)
class Halt:
    incident: Incident
    finite: bool
    """Whether the model holds a state that is worth a checkpoint."""


class Response:
    """Every rank sees the same readings, so all of them come through here together."""

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        watch: Watch,
        policy: Policy,
        recorder: Recorder,
        state: StepState,
        notify: Callable[[Incident], None],
    ) -> None:
        self._config, self._trainer, self._watch, self._policy = config, trainer, watch, policy
        self._recorder, self._notify = recorder, notify
        self._ranks, self._console, self._scaler = watch.ranks, watch.console, watch.meter.scaler
        self._protects = config.action != "warn"
        dirpath = config.dirpath and os.path.expanduser(config.dirpath)
        dirpath = self._ranks.broadcast(dirpath or default_dirpath(trainer, watch.fit_id))
        self.health = Health(trainer, self._ranks)
        self.checkpoints = Checkpoints(trainer, self._ranks, self._console)
        self._snapshots = Snapshots(config, trainer, self._scaler, self._ranks, self._console)
        self._diagnoser = Diagnoser(config, trainer, self._ranks, self._console, recorder, state, watch.ledger, dirpath)
        self._incidents = Incidents(watch.ledger, dirpath, self._ranks, self._console, watch.loggers, watch.timeline)
        self._notices = Notices(watch.ledger, self._console)
        self._early: Finding | None = None
        self._climbing = False
        self._ruin_reported = False
        self._finished = False

    def start(self) -> None:
        self._watch.step = compat.logger_step(self._trainer)
        if self._scaler and self._protects and (scales := scale.revive(self._scaler, self._config.min_loss_scale)):
            self._notices.revived_scale(*scales)
        if (ruin := self.health.find()) is None:
            self._snapshots.take(self._watch.step, vouched=True)
            return
        self._ruin_reported = True
        decision = Decision("halt" if self._protects else "warn", "the run began with non-finite values")
        if (halt := self._respond(decision, self._diagnoser.explain_start(ruin), None, ruin)) is not None:
            self.halt(halt)

    def adopt_new_tensors(self) -> None:
        self._snapshots.adopt_new_tensors()

    def before_update(self, optimizer: Optimizer, reading: Reading) -> None:
        self._diagnoser.note_update(optimizer)
        if self._snapshots.is_due(before_update=True) and self._is_usual(reading) and self.health.find() is None:
            self._snapshots.take(compat.logger_step(self._trainer), vouched=True)

    def explain_before_update(self, reading: Reading) -> None:
        """Under `"warn"` the update goes ahead and destroys the evidence."""
        if self._early is None:
            self._early = self._explain(reading, self.health.find(), self._bad_fields())

    def _is_usual(self, reading: Reading) -> bool:
        return self._policy.loss.is_usual(reading.loss) and self._policy.grad_norm.is_usual(reading.grad_norm)

    def _bad_fields(self) -> list[str]:
        mine: list[str] = []
        with self._console.attempt("look into the batch"):
            mine = self._recorder.nonfinite_fields()
        return list(dict.fromkeys(name for names in self._ranks.gather(mine) for name in names))

    def after_step(self, reading: Reading) -> Halt | None:
        step, verdict, policy = self._watch.step, reading.verdict, self._policy
        if verdict <= Verdict.HEALTHY:
            policy.observe(step, verdict, reading.loss, reading.grad_norm)
            if self._climbing or policy.climbing:
                self._follow_climb()
            if verdict is Verdict.HEALTHY:
                usual = policy.loss.is_settled and policy.grad_norm.is_settled
                self._snapshots.count_step(usual)
                if usual and self._snapshots.is_due(before_update=False):
                    if (ruin := self.health.find()) is not None:
                        return self._handle(None, ruin)
                    self._snapshots.take(step + 1, vouched=False)
            return self._handle(None, self.health.find()) if self._climbing and self._acts_on_spike else None

        fields = self._bad_fields() if verdict is Verdict.FAULT else []
        policy.observe(step, verdict, reading.loss, reading.grad_norm, bad_batch=bool(fields))
        self._follow_climb()
        sank = False
        if self._scaler is not None and reading.scale is not None:
            sank = scale.has_sunk(self._scaler, reading.scale, self._config.min_loss_scale)
            if sank and self._protects:
                scale.hold_at(self._scaler, self._config.min_loss_scale)
        if verdict is Verdict.FAULT:
            self._notices.fault_rate()
        return self._handle(reading, self.health.find(), fields, sank)

    @property
    def _acts_on_spike(self) -> bool:
        return self._config.rollback_on_spike and self._protects

    def _follow_climb(self) -> None:
        policy = self._policy
        began, self._climbing = policy.climbing and not self._climbing, policy.climbing
        if began:
            name, trend = ("loss", policy.loss) if policy.loss.climbing else ("gradient norm", policy.grad_norm)
            climb = trend.climb()
            self._snapshots.distrust(since_step=climb[0][0])
            self._notices.climb(name, climb, self._acts_on_spike)
            if self._watch.timeline:
                self._watch.timeline.mark(self._watch.step, events.SPIKE)

    def look_for_ruin(self) -> Halt | None:
        if self._ruin_reported or (ruin := self.health.find()) is None:
            return None
        halt = self._handle(None, ruin)
        self._watch.write_scalars()
        return halt

    def _handle(
        self, reading: Reading | None, ruin: Ruin | None, fields: list[str] | None = None, sank: bool = False
    ) -> Halt | None:
        early, self._early = self._early, None
        verdict = Verdict.HEALTHY if reading is None else reading.verdict
        if self._ruin_reported and verdict is not Verdict.FAULT:
            return None
        obstacle = self._snapshots.obstacle(ruined=ruin is not None)
        decision = self._policy.decide(
            verdict, bad_batch=bool(fields), ruined=ruin is not None, scale_sank=sank, obstacle=obstacle
        )
        if decision is None:
            return None
        finding = early or self._explain(reading, ruin, fields or [])
        self._ruin_reported = ruin is not None and not self._protects
        return self._respond(decision, finding, reading, ruin)

    def _explain(self, reading: Reading | None, ruin: Ruin | None, fields: list[str]) -> Finding:
        policy = self._policy
        if ruin is not None and self._ruin_reported:
            return self._diagnoser.repeat_last()
        if (climb := policy.loss.climb()) and (ruin is not None or reading is None or not fields):
            return self._diagnoser.explain_divergence("loss", climb)
        if ruin is not None:
            return self._diagnoser.explain_ruin(ruin, fields)
        if reading is None or (reading.verdict is Verdict.OVERFLOW and policy.grad_norm.climbing):
            return self._diagnoser.explain_divergence("gradient norm", policy.grad_norm.climb())
        return self._diagnoser.explain_fault(reading, fields, self._watch.meter.weight_norms.sudden_growth())

    def _respond(self, decision: Decision, finding: Finding, reading: Reading | None, ruin: Ruin | None) -> Halt | None:
        step, finite = self._watch.step, ruin is None
        incident = self._watch.ledger.find(finding.cause)
        if decision.action == "rollback":
            outcome = self._roll_back(decision, ruined=not finite)
            if (left := self.health.find()) is not None:
                decision = Decision("halt", f"a rollback left {wording.listing(left.names)} non-finite")
                finite = False
        if decision.action == "halt":
            outcome, finite = self._prepare_halt(decision, finite)
        elif decision.action == "skip":
            outcome = "Skipped the step, which left no trace. Training goes on."
        elif decision.action == "warn":
            outcome = 'Did nothing, since `action` is "warn".'

        if incident is None:
            incident = Incident(
                **finding.position,
                action=decision.action,
                parameters=ruin.weights if ruin else tuple(reading.gradients if reading else ()),
                cause=finding.cause,
                _outcome=outcome,
                _id=self._ranks.broadcast(uuid.uuid4().hex[:6]),
                _step=step,
            )
            self._incidents.open(incident, finding.reproduction)
            news = True
        else:
            news = self._incidents.repeat(incident, decision.action, outcome, step)
        if news:
            with self._console.attempt("run `on_incident`"):
                self._notify(incident)
        if self._watch.timeline and decision.action in ("rollback", "halt"):
            self._watch.timeline.mark(step, events.HALT if decision.action == "halt" else events.ROLLBACK)
        return Halt(incident, finite) if decision.action == "halt" else None

    def _roll_back(self, decision: Decision, ruined: bool) -> str:
        snapshot = self._snapshots.choose(repeat=self._policy.attempts > 0, ruined=ruined)
        undone = self._snapshots.restore(snapshot)
        self._policy.rolled_back()
        self._climbing = False
        self._diagnoser.forget_updates()
        self._watch.ledger.rollbacks += 1
        factor = self._watch.lr_factor = self._policy.lr_factor
        outcome = f"Rolled back {wording.count(undone, 'update')} to step {snapshot.step:,}, because {decision.reason}."
        return outcome if math.isclose(factor, 1) else f"{outcome} The learning rate is cut to {factor:g} of its own."

    def _prepare_halt(self, decision: Decision, finite: bool) -> tuple[str, bool]:
        """Put the best finite state into the model. Return what was done, and whether there is such a state."""
        kept = "The model holds its last weights, which are finite." if finite else "No finite state is left."
        if (snapshot := self._snapshots.newest()) is not None and not (finite and decision.blames_data):
            self._snapshots.restore(snapshot)
            finite = self.health.find() is None
            kept = f"The model holds the state from step {snapshot.step:,}." if finite else kept
        self._policy.halted()
        return f"Halted, because {decision.reason}. {kept}", finite

    def halt(self, halt: Halt) -> NoReturn:
        path = self.checkpoints.last
        if halt.finite:
            name = f"halt-step={self._trainer.global_step}-{self._watch.fit_id[:6]}.ckpt"
            path = self.checkpoints.write_halt(files.join(self._incidents.dirpath, name))
        raise TrainingHaltedError(halt.incident, path)

    def finish(self, status: str) -> None:
        if self._finished:
            return
        self._finished = True
        self._incidents.save(self._watch.step)
        self._watch.flush(status)
        if status != "failed":
            self._notices.totals()
