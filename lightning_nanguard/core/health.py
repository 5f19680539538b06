"""How a run is doing. The console's last line, the tab and the overview all get their verdict from `assess`.

It judges nothing by itself: `Health` only notes what the policy has found and done.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lightning_nanguard.core import wording
from lightning_nanguard.core.trouble import Verdict

_FIRST_DESCENT = 20
_CURVE_POINTS = 64

Level = Literal["bad", "fair", "good", "unknown"]
LEVELS: tuple[Level, ...] = ("bad", "fair", "good", "unknown")
"""The worst first."""


@dataclass(slots=True)
class Health:
    """What a verdict needs besides the totals. Checkpoints and the tab's summaries store it under these names."""

    last_step: int = 0
    first_trouble: int | None = None
    last_trouble: int | None = None
    cause: str = ""
    """The headline of the incident that led to the last rollback or halt, or else of the first."""
    harmless: int = 0
    """How many faults were in the loss alone."""
    concern: tuple[int, str] | None = None
    """What the policy holds to be wrong now, and since which step."""
    warning: tuple[int, str] | None = None
    """What is true of the loss and may be bad, and since which step."""
    losses: tuple[float, float, float] | None = None
    """The first, the best and the last."""
    curve: list[float | None] = field(default_factory=list)
    """The loss at every `stride` steps, or `None` where it was not finite."""
    stride: int = 1
    nonfinite_state: tuple[int, str] | None = None
    """Since which step, and what."""
    last_restore: int | None = None
    is_back: bool = False
    """Whether the loss has regained its level since then."""
    halt_reason: str = ""
    halt_checkpoint: str | None = None
    good_checkpoint: str | None = None
    lr_factor: float = 1.0
    rate: float | None = None
    """The highest learning rate in use, with that factor."""

    def note_step(self, step: int, verdict: Verdict) -> None:
        self.last_step = step
        if verdict is Verdict.FAULT:
            self.note_trouble(step)
        elif verdict is Verdict.HARMLESS:
            self.harmless += 1
            self.note_first_trouble(step)

    def add_to_curve(self, loss: float | None) -> None:
        self.curve.append(loss)
        if len(self.curve) > _CURVE_POINTS:
            self.curve, self.stride = self.curve[::2], 2 * self.stride

    def since(self, earlier: tuple[int, str] | None, now: tuple[int, str] | None) -> tuple[int, str] | None:
        """Turn the number of steps for which something has lasted into the step at which it began."""
        return now and (earlier[0] if earlier else max(0, self.last_step - now[0] + 1), now[1])

    def note_first_trouble(self, step: int, cause: str = "") -> None:
        self.first_trouble = step if self.first_trouble is None else min(step, self.first_trouble)
        self.cause = self.cause or cause

    def note_trouble(self, step: int) -> None:
        self.note_first_trouble(step)
        self.last_trouble, self.last_step = step, max(step, self.last_step)

    def note_state(self, step: int, nonfinite: tuple[str, ...]) -> None:
        """`nonfinite` names the parts of the training state that a check has just found not finite."""
        if nonfinite:
            self.note_trouble(step)
        since = self.nonfinite_state[0] if self.nonfinite_state else step
        self.nonfinite_state = (since, wording.listing(nonfinite)) if nonfinite else None

    def note_restore(self, step: int, cause: str = "") -> None:
        """A rollback or a halt has replaced the state, so what was wrong with that no longer holds."""
        self.note_first_trouble(self.concern[0] if self.concern else step)
        self.note_trouble(step)
        self.last_restore, self.is_back, self.cause = step, False, cause or self.cause
        self.concern = self.warning = self.nonfinite_state = None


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
        return Assessment("bad", f"Halted at step {health.last_step:,}", health.halt_reason, is_lost=True)
    found = _ongoing(health, totals, status) or _past(health, totals)
    if status == "failed":
        reasons = (error, found.reason if found.level == "bad" else "")
        where = f" after step {health.last_step:,}" if totals["steps"] else ""
        reason = "; ".join(filter(None, reasons))
        return Assessment("bad", f"Ended by an exception{where}", reason, found.since, is_lost=True)
    if status in ("running", "silent") and not totals["steps"]:
        return Assessment("unknown", "No step yet", "it is still preparing, or was killed" * (status == "silent"))
    if status == "silent" and found.level != "bad":
        return Assessment("fair", f"Stopped writing after step {health.last_step:,}")
    return found


def _ongoing(health: Health, totals: Mapping[str, int], status: str) -> Assessment | None:
    steps = totals["steps"]
    if health.nonfinite_state:
        since, names = health.nonfinite_state
        return Assessment("bad", f"In trouble since step {since:,}", f"NaN or Inf in {names}", since, is_lost=True)
    if steps and not totals.get("applied", steps - totals["skipped_steps"]):
        if status == "running" and steps < _FIRST_DESCENT and not totals["faults"]:
            return Assessment("fair", "No step was applied yet")
        return Assessment("bad", "No step was applied", "the model has learned nothing", 0, is_lost=True)
    if health.concern:
        since, reason = health.concern
        return Assessment("bad", f"In trouble since step {since:,}", reason, since)
    return None


def _past(health: Health, totals: Mapping[str, int]) -> Assessment:
    went = "from {0} to {2}".format(*map(wording.number, health.losses)) if health.losses else ""
    if health.warning is not None:
        since, what = health.warning
        title = what[0].upper() + what[1:]
        if what.endswith("not fallen"):
            return Assessment("fair", title, f"it went {went}")
        saved = health.good_checkpoint and f"the best snapshot is in {health.good_checkpoint}"
        return Assessment("fair", f"{title} since step {since:,}", saved or "", since)
    if (restore := health.last_restore) is not None:
        if health.is_back:
            return Assessment("fair", "Recovered", f"the loss is back at its level from before step {restore:,}")
        return Assessment("fair", f"Restored at step {restore:,}", "the loss was not seen to regain its level")
    if faults := totals["faults"] - health.harmless:
        last = "" if health.last_trouble is None else f", the last at step {health.last_trouble:,}"
        return Assessment("fair", wording.count(faults, "fault") + last)
    if outside := totals.get("evaluation_faults"):
        return Assessment("fair", f"{wording.count(outside, 'fault')} in evaluation")
    if health.harmless:
        title = f"Non-finite loss on {wording.count(health.harmless, 'step')}"
        return Assessment("fair", title, "the gradients were finite, and the updates were applied")
    if health.last_trouble is not None and health.cause:
        return Assessment("fair", f"Trouble at step {health.last_trouble:,}")
    if totals["rollbacks"]:  # The run was resumed from a checkpoint that does not say when.
        return Assessment("fair", wording.count(totals["rollbacks"], "rollback"))
    if not totals["steps"]:
        return Assessment("unknown", "No training steps")
    return Assessment("good", "No faults", went and f"the loss went {went}")


def further_counts(totals: Mapping[str, int]) -> list[str]:
    """The totals that are worth a mention only if they are not 0."""
    nouns = {
        "rolled_back_steps": "rolled-back step",
        "evaluation_faults": "evaluation fault",
        "replaced_samples": "replaced sample",
        "left_out_samples": "left-out validation sample",
    }
    return [wording.count(totals[key], noun) for key, noun in nouns.items() if totals.get(key)]
