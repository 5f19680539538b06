"""How a run is doing. The tab and the console's last line both get their verdict from `assess`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lightning_nanguard.core import wording
from lightning_nanguard.core.levels import LOSS_WINDOW, Levels
from lightning_nanguard.core.trouble import Verdict

WINDOW = 100
_QUIET_STEPS = 5
_FAULTS_IN_A_ROW = 3
_SKIPS_IN_A_ROW = 5
_FAULT_RATE = 0.05
_OVERFLOWS_IN_WINDOW = 25
_FIRST_DESCENT = 20

Level = Literal["bad", "fair", "good", "unknown"]
LEVELS: tuple[Level, ...] = ("bad", "fair", "good", "unknown")
"""The worst first."""


@dataclass(slots=True)
class Health:
    """What a verdict needs besides the totals. Checkpoints and the tab's summaries store it under these names."""

    last_step: int = 0
    first_trouble: int | None = None
    cause: str = ""
    """The headline of the first incident."""
    last_trouble: int | None = None
    trouble_since: int = 0
    """The start of the latest spell of trouble."""
    last_restore: int | None = None
    last_spike: int | None = None
    harmless: int = 0
    """How many faults were in the loss alone. They are in none of the other fields but `first_trouble`."""
    recent_faults: list[int] = field(default_factory=list)
    recent_overflows: list[int] = field(default_factory=list)
    faults_in_a_row: int = 0
    skips_in_a_row: int = 0
    harmless_in_a_row: int = 0
    high_loss: tuple[int, float, float] | None = None
    """While the loss looks lost: since which step, its best level, and its present one."""
    nonfinite_state: tuple[int, str] | None = None
    """Since which step, and what."""

    @property
    def kind_of_faults(self) -> str:
        """Names those that are not harmless."""
        return "faults that were skipped" if self.harmless else "faults"

    def note_step(self, step: int, verdict: Verdict, skipped: bool) -> None:
        self.last_step = step
        if verdict is Verdict.IDLE:
            return
        self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0
        self.faults_in_a_row = self.faults_in_a_row + 1 if verdict is Verdict.FAULT else 0
        if not skipped:
            self.harmless_in_a_row = self.harmless_in_a_row + 1 if verdict is Verdict.HARMLESS else 0
        if verdict is Verdict.FAULT:
            self.note_trouble(step)
            self.recent_faults = _with(self.recent_faults, step)
        elif verdict is Verdict.OVERFLOW:
            self.recent_overflows = _with(self.recent_overflows, step)
        elif verdict is Verdict.HARMLESS:
            self.harmless += 1
            self.note_first_trouble(step)

    def note_levels(self, levels: Levels) -> None:
        since = self.high_loss[0] if self.high_loss else max(0, self.last_step - LOSS_WINDOW // 2)
        self.high_loss = (since, levels.best, levels.level) if levels.lost_for else None

    def note_first_trouble(self, step: int, cause: str = "") -> None:
        self.first_trouble = step if self.first_trouble is None else min(step, self.first_trouble)
        self.cause = self.cause or cause

    def note_trouble(self, step: int) -> None:
        self.note_first_trouble(step)
        if self.last_trouble is None or step - self.last_trouble > 1 / _FAULT_RATE:
            self.trouble_since = step
        self.last_trouble, self.last_step = step, max(step, self.last_step)

    def note_state(self, step: int, nonfinite: tuple[str, ...]) -> None:
        """`nonfinite` names the parts of the training state that a check has just found not finite."""
        if nonfinite:
            self.note_trouble(step)
        since = self.nonfinite_state[0] if self.nonfinite_state else self.trouble_since
        self.nonfinite_state = (since, wording.listing(nonfinite)) if nonfinite else None

    def note_spike(self, step: int) -> None:
        self.note_trouble(step)
        self.last_spike = step

    def note_restore(self, step: int) -> None:
        """A rollback or a halt has replaced the state, so what was wrong with that no longer holds."""
        self.note_trouble(step)
        self.last_restore = step
        self.last_spike = self.high_loss = self.nonfinite_state = None


def _with(steps: list[int], step: int) -> list[int]:
    return [*(earlier for earlier in steps if step - WINDOW < earlier < step), step]


@dataclass(frozen=True)
class Assessment:
    level: Level
    title: str
    reason: str = ""
    since: int | None = None
    """The step at which trouble began that has not ended."""
    is_lost: bool = False
    """Whether the run has ended early, or has nothing to go on from."""

    def __str__(self) -> str:
        return f"{self.title}: {self.reason}" if self.reason else self.title


def assess(health: Health, totals: Mapping[str, int], status: str, error: str = "") -> Assessment:
    """`status` is `running`, `silent`, `finished`, `interrupted`, `halted` or `failed`."""
    if status == "halted":
        return Assessment("bad", f"Halted at step {health.last_step:,}", is_lost=True)
    found = _ongoing(health, totals, status) or _past(health, totals)
    if status == "failed":
        reasons = (error, found.reason if found.level == "bad" else "")
        where = f" after step {health.last_step:,}" if totals["steps"] else ""
        reason = "; ".join(filter(None, reasons))
        return Assessment("bad", f"Ended by an exception{where}", reason, found.since, is_lost=True)
    if status == "silent" and found.level != "bad":
        return Assessment("fair", f"Stopped writing after step {health.last_step:,}")
    return found


def _trouble(since: int, reason: str, is_lost: bool = False) -> Assessment:
    return Assessment("bad", f"In trouble since step {since:,}", reason, since, is_lost)


def _ongoing(health: Health, totals: Mapping[str, int], status: str) -> Assessment | None:
    steps, last = totals["steps"], health.last_step
    if health.nonfinite_state:
        since, names = health.nonfinite_state
        return _trouble(since, f"NaN or Inf in {names}", is_lost=True)
    if steps and not totals.get("applied", steps - totals["skipped_steps"]):
        if status == "running" and steps < _FIRST_DESCENT and not totals["faults"]:
            return Assessment("fair", "No step was applied yet")
        return Assessment("bad", "No step was applied", "the model has learned nothing", 0, is_lost=True)
    if health.high_loss:
        best, level = map(wording.number, health.high_loss[1:])
        return _trouble(health.high_loss[0], f"the loss has risen from {best} to {level}")
    if (streak := health.harmless_in_a_row) >= min(max(steps - totals["skipped_steps"], _FAULTS_IN_A_ROW), WINDOW):
        return _trouble(last - streak + 1, f"the last {streak:,} losses were not finite")
    if (streak := health.faults_in_a_row) >= _FAULTS_IN_A_ROW:
        return _trouble(last - streak + 1, f"the last {streak:,} steps were faults")
    if (streak := health.skips_in_a_row) >= _SKIPS_IN_A_ROW:
        return _trouble(last - streak + 1, f"the last {streak:,} steps were skipped")
    window = min(steps, WINDOW)
    faults = [step for step in health.recent_faults if step > last - WINDOW]
    if len(faults) >= _FAULT_RATE * window and faults and _keep_coming(len(faults), faults[0], faults[-1], last):
        reason = f"{len(faults)} of the last {window} steps were {health.kind_of_faults}"
        return _trouble(min(health.trouble_since, faults[0]), reason)
    overflows = [step for step in health.recent_overflows if step > last - WINDOW]
    if len(overflows) >= _OVERFLOWS_IN_WINDOW and _keep_coming(len(overflows), overflows[0], overflows[-1], last):
        return _trouble(overflows[0], f"{len(overflows)} of the last {window} steps overflowed")
    return None


def _keep_coming(count: int, first: int, latest: int, now: int) -> bool:
    """Random events leave a gap of five times their mean one less than once in a hundred."""
    return count >= 3 and now - latest < 5 * (latest - first) / (count - 1)


def _past(health: Health, totals: Mapping[str, int]) -> Assessment:
    faults, last = totals["faults"] - health.harmless, health.last_trouble
    if outside := totals.get("evaluation_faults"):
        return Assessment("fair", f"{wording.count(outside, 'fault')} in evaluation")
    if last is not None and (health.harmless <= faults or totals["rollbacks"]):
        if _keep_coming(faults, health.first_trouble or 0, last, health.last_step) and not totals["rollbacks"]:
            return Assessment("fair", f"Occasional faults; the last at step {last:,}")
        if last == health.last_spike:
            return Assessment("fair", f"Spike at step {last:,}")
        if health.last_step - last < _QUIET_STEPS:
            return Assessment("fair", f"Trouble at step {last:,}")
        return Assessment("fair", f"Recovered; last trouble at step {last:,}")
    if health.harmless:
        title = f"Non-finite loss on {wording.count(health.harmless, 'step')}"
        return Assessment("fair", title, "the gradients were finite, and the updates were applied")
    if faults or totals["rollbacks"]:  # The run was resumed from a checkpoint that does not say when.
        return Assessment("fair", "Recovered")
    return Assessment("good", "Healthy") if totals["steps"] else Assessment("unknown", "No training steps")


def further_counts(totals: Mapping[str, int]) -> list[str]:
    """The totals that are worth a mention only if they are not 0."""
    nouns = {
        "evaluation_faults": "evaluation fault",
        "replaced_samples": "replaced sample",
        "left_out_samples": "left-out validation sample",
    }
    return [wording.count(totals[key], noun) for key, noun in nouns.items() if totals.get(key)]
