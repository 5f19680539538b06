"""The second table: what to do with the run. The first of `RULES` that applies decides, and none changes anything."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.records import Action
from lightning_nanguard.core.restore_points import Answer, RestorePoint
from lightning_nanguard.core.run_state import RunState
from lightning_nanguard.core.step_rules import heeds_spikes
from lightning_nanguard.core.trouble import Trouble

PROBATION = 75
_FEWEST_STEPS = 100
_LOST = "in a replay, the present weights have lost what a snapshot had"


@dataclass(frozen=True)
class Decision:
    action: Action | None
    """`None` where a replay has shown that there is nothing to report."""
    reason: str = ""
    """Empty for the usual skip."""
    restore: RestorePoint | None = None
    cuts_rate: bool = False
    is_lost: bool = False
    """Whether the present weights, though finite, are taken to have lost what the run had learned."""
    is_repeat: bool = False
    """Whether it only follows from what was reported last."""
    clears_streak: bool = False
    """Whether the weights have been cleared of the present streak."""
    is_about_level: bool = False
    """Whether it settles what to do about a run that looks lost."""

    @property
    def is_drastic(self) -> bool:
        return self.action in ("rollback", "halt")


@dataclass(frozen=True)
class Case:
    """What a rule may look at. Every rank has the same."""

    config: Config
    state: RunState
    trouble: Trouble
    ask: Callable[[], Answer]

    @cached_property
    def answer(self) -> Answer:
        """Have the present weights lost what a snapshot had? Reading this replays some batches."""
        return self.ask()

    @property
    def evidence(self) -> str:
        if math.isfinite(loss := self.answer.present_loss):
            return "recent batches still pass with these weights"
        return "recent batches fail with every snapshot too" if loss == math.inf else "nothing points to the weights"


def excess_faults(config: Config, state: RunState) -> str:
    """Say so, if over `max_fault_rate` of the window was lost. A younger run's is its steps, and 100 at least."""
    lost, steps = sum(share for _, share in state.recent_losses), min(config.fault_window, state.steps)
    if round(lost, 6) <= round(config.max_fault_rate * min(config.fault_window, max(steps, _FEWEST_STEPS)), 6):
        return ""
    lost = min(lost, steps)
    if all(share >= 1 for _, share in state.recent_losses):
        what = f"{round(lost):,} of the last {steps:,} steps ({lost / steps:.0%}) were faults"
    else:
        what = f"{lost / steps:.0%} of the samples in the last {steps:,} steps were skipped or replaced"
    return f"{what}, which is over `max_fault_rate={config.max_fault_rate:g}`"


def describe_streak(state: RunState) -> str:
    faults = sum(step > state.steps - state.streak for step, _ in state.recent_losses)
    what = "were faults" if faults >= state.streak else "had a fault or a non-finite loss"
    what = what if faults else "had a non-finite loss"
    return f"the last {state.streak:,} steps {what}" if state.streak > 1 else "the last step was not finite"


def _go_back(case: Case, reason: str, is_one_off: bool = False, is_lost: bool = True) -> Decision:
    config, best = case.config, case.answer.best
    if config.action == "halt":
        reason += ', and `action` is "halt"'
    elif best is None:
        reason += ", and there is no snapshot (see `max_snapshot_gb`)"
    elif case.state.attempts >= config.max_rollbacks:
        reason += f", and the run has used up `max_rollbacks={config.max_rollbacks}`"
    else:
        return Decision("rollback", reason, best, not is_one_off, is_lost)
    return Decision("halt", reason, best, is_lost=is_lost)


def _is_first_accident(case: Case) -> bool:
    """A rate that is too high would have shown in the loss or in the gradients, or will show again."""
    return not case.state.attempts and not case.state.levels.rise(0, math.nan)


def _why_to_halt(case: Case) -> str:
    config, state = case.config, case.state
    if state.empty_streak >= config.fault_window:
        return f"none of the last `fault_window={config.fault_window}` steps had a finite loss or a gradient"
    if case.trouble.at_end and not state.has_trained and state.streak >= config.patience:
        return f"the fit has trained on nothing: {describe_streak(state)} (`patience={config.patience}`)"
    was_last_step_lost = state.recent_losses and state.recent_losses[-1][0] == state.steps
    return excess_faults(config, state) if was_last_step_lost else ""


def _why_to_ask(case: Case) -> str:
    """A streak is asked about at `patience`, whenever it has doubled, and before the weights are used.

    Updates go on under a non-finite loss, so one that comes with a sudden growth of the weights gets no patience.
    """
    state = case.state
    if case.trouble.is_harmless and case.trouble.weight_growth and not state.streak_when_asked:
        return "the loss is not finite, and the weights have grown tenfold"
    is_due = state.streak >= max(case.config.patience, 2 * state.streak_when_asked)
    if is_due or (case.trouble.before_use and state.streak > state.streak_when_asked):
        return describe_streak(state)
    return ""


def only_report(case: Case) -> Decision | None:
    trouble = case.trouble
    if case.config.intervenes or not (trouble.state or trouble.reading):
        return None
    if case.state.state_is_nonfinite and trouble.state is not None:
        return Decision("warn" if trouble.is_fault else None, is_repeat=True)
    return Decision("warn")


def began_nonfinite(case: Case) -> Decision | None:
    return Decision("halt", "the run began with non-finite values") if case.trouble.at_start else None


def state_is_nonfinite(case: Case) -> Decision | None:
    if case.trouble.state is None:
        return None
    return _go_back(case, "the training state is not finite", _is_first_accident(case), is_lost=False)


def weights_cause_the_streak(case: Case) -> Decision | None:
    """Where there can be no replay, faults on finite batches and sudden growth point to the weights."""
    trouble = case.trouble
    if not case.config.intervenes or not (reason := _why_to_ask(case) or _why_to_halt(case)):
        return None
    if case.answer.is_lost:
        return _go_back(case, f"{reason}, and {_LOST}", is_one_off=trouble.is_harmless and _is_first_accident(case))
    is_suspect = (trouble.is_fault or case.answer.has_grown) and trouble.plan.outlier is None and not trouble.bad_fields
    return _go_back(case, reason) if case.answer.is_lost is None and is_suspect else None


def too_much_is_lost(case: Case) -> Decision | None:
    if not case.config.intervenes or not (reason := _why_to_halt(case)):
        return None
    return Decision("halt", f"{reason}, and {case.evidence}", is_repeat=case.trouble.reading is None)


def data_or_code_causes_the_streak(case: Case) -> Decision | None:
    config, trouble = case.config, case.trouble
    if not config.intervenes or not (reason := _why_to_ask(case)):
        return None
    if not trouble.is_fault:
        return Decision("warn" if trouble.reading else None, clears_streak=True)
    if config.action == "halt" and trouble.plan.outlier is None:
        return Decision("halt", f'{reason} (`patience={config.patience}`), and `action` is "halt"')
    return Decision("skip", f"{reason}, but {case.evidence}", clears_streak=True)


def one_bad_step(case: Case) -> Decision | None:
    return Decision("skip" if case.trouble.is_fault else "warn") if case.trouble.reading else None


def run_looks_lost(case: Case) -> Decision | None:
    config, state, levels = case.config, case.state, case.state.levels
    if state.was_told or levels.lost_for < (1 if case.trouble.before_use and not levels.is_healing else PROBATION):
        return None
    reason = levels.describe()
    if not heeds_spikes(config, state):
        return Decision("warn", reason, is_about_level=True)
    if case.answer.is_lost is False:
        return Decision(None, is_about_level=True)
    if case.answer.is_lost and config.intervenes:
        return _go_back(case, f"{reason}, and {_LOST}", is_one_off=state.data_is_to_blame and not state.attempts)
    evidence = _LOST if case.answer.is_lost else "no replay with a snapshot can tell whether that has a reason"
    return Decision("warn", f"{reason}, and {evidence}", is_lost=bool(case.answer.is_lost), is_about_level=True)


RULES = (
    only_report,
    began_nonfinite,
    state_is_nonfinite,
    weights_cause_the_streak,
    too_much_is_lost,
    data_or_code_causes_the_streak,
    one_bad_step,
    run_looks_lost,
)
