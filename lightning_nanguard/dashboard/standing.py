"""How each run stands: its verdict, whether it is still writing, and its first trouble."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_nanguard.core import wording
from lightning_nanguard.core.formats import events
from lightning_nanguard.core.health import LEVELS, Assessment, Health, assess, further_counts
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.trouble import Plan, Reading, Verdict
from lightning_nanguard.dashboard.history import History

_LEAST_SILENCE_SECONDS = 60
_GAPS_OF_SILENCE = 3
_ASSUMED_GAP_SECONDS = 135.0

Summary = dict[str, Any]

_NOTHING_KNOWN: Summary = {"status": "", "first_trouble": None, "cause": "", "checkpoint": None, "hyperparameters": {}}


@dataclass
class Run:
    stamp: tuple[float, int]
    """The time of its last record, and a number that grows with each."""
    summaries: list[Summary]
    has_layer_values: bool = False
    is_guarded: bool = True


def rebuilt(history: History) -> list[Summary]:
    """The summary of a run that wrote none, as far as its records tell. There is none without training steps."""
    if not history.latest:
        return []
    health, marks = Health(), np.zeros(history.last - history.first + 1, np.int64)
    np.bitwise_or.at(marks, history.marks[:, 0] - history.first, history.marks[:, 1])
    policy, losses = Policy.watching(), history.loss_and_scale[:, 0].tolist()
    for step, loss, bits in zip(history.steps.tolist(), losses, marks[history.steps - history.first], strict=True):
        verdict = Verdict.FAULT if bits & events.FAULT else Verdict.OVERFLOW if bits & events.OVERFLOW else None
        health.note_step(step, verdict or Verdict.HEALTHY)
        policy.observe(step, Reading(loss), Plan(verdict or Verdict.HEALTHY))
        if bits & (events.ROLLBACK | events.HALT):
            health.note_restore(step)
            policy = Policy.watching()
    policy.update_health(health)
    for incident in history.incidents:
        health.note_first_trouble(incident["step"], incident["title"])
    unknown = {"error": "", "hyperparameters": {}, "longest_gap": _ASSUMED_GAP_SECONDS}
    return [history.latest | unknown | {"health": health, "trained": True}]


def _latest(summaries: list[Summary]) -> Summary:
    """The last fit's summary, with the faults of any `validate`, `test` or `predict` in its folder."""
    decisive = [each for each in summaries if each["trained"] or each["status"] in ("halted", "failed")]
    latest = max(decisive or summaries, key=lambda each: each["started"])
    faults = max(
        each["totals"].get("evaluation_faults", 0) for each in summaries if each is latest or not each["trained"]
    )
    return latest | {"totals": latest["totals"] | {"evaluation_faults": faults}}


def _counts(totals: Mapping[str, int]) -> str:
    counts = [
        wording.count(totals["steps"], "step"),
        f"{totals['skipped_steps']:,} skipped",
        wording.count(totals["faults"], "fault"),
        wording.count(totals["overflows"], "overflow"),
        wording.count(totals["rollbacks"], "rollback"),
    ]
    return ", ".join([*counts, *further_counts(totals)]) if totals["steps"] else ""


def _gains(totals: Mapping[str, int], health: Health) -> dict[str, Any]:
    """What the guard saved, and what that cost."""
    count = Counter(totals)
    return {
        "steps": count["steps"],
        "kept": totals.get("applied", count["steps"] - count["skipped_steps"]) - count["rolled_back_steps"],
        "rolled_back": count["rolled_back_steps"],
        "replaced": count["replaced_samples"],
        "left_out": count["left_out_samples"],
        "losses": health.losses,
        "curve": health.curve,
        "rate": health.rate,
        "lr_factor": health.lr_factor,
    }


def _row(run: Run, age: float, resumed_at: int | None) -> dict[str, Any]:
    if not (summaries := run.summaries):
        verdict = Assessment("unknown", "No readable records" if run.is_guarded else "Not guarded")
        if run.has_layer_values:
            verdict = Assessment("unknown", "Layer values only", "add NanGuardCallback for a verdict")
        return {"verdict": vars(verdict) | {"totals": ""}} | _NOTHING_KNOWN | _gains({}, Health())
    summary = _latest(summaries)
    status, health = summary["status"], summary["health"]
    if status == "running" and age > max(_LEAST_SILENCE_SECONDS, _GAPS_OF_SILENCE * summary["longest_gap"]):
        status = "silent"
    verdict = assess(health, summary["totals"], status, summary["error"])
    is_branch = status == "finished" or (status == "halted" and (resumed_at or 0) < health.last_step)
    if resumed_at is not None and not is_branch:  # The run that took over has the verdict.
        verdict = replace(verdict, level="unknown")
    healths = [health, *(each["health"] for each in summaries if not each["trained"])]
    firsts = [step for step in (verdict.since, *(each.first_trouble for each in healths)) if step is not None]
    return {
        "verdict": vars(verdict) | {"totals": _counts(summary["totals"])},
        "status": status,
        "first_trouble": min(firsts, default=None),
        "cause": next((each.cause for each in healths if each.cause), ""),
        "checkpoint": health.halt_checkpoint if status == "halted" else None,
        "hyperparameters": max((each["hyperparameters"] for each in (summary, *summaries)), key=len),
    } | _gains(summary["totals"], health)


def overview(runs: Mapping[str, Run], now: float) -> list[dict[str, Any]]:
    """A row for each run, the worst first and then the latest."""
    resumed_in = {
        each["lineage"][-1]: (name, each["first_step"])
        for name, run in runs.items()
        for each in run.summaries
        if each["lineage"] and each["trained"]
    }
    rows: list[dict[str, Any]] = []
    for name, run in runs.items():
        successors = (resumed_in.get(each["fit"], (name, 0)) for each in run.summaries)
        successor, resumed_at = next((each for each in successors if each[0] != name), (None, None))
        row = {"name": name, "stamp": run.stamp, "resumed_in": successor, "is_guarded": run.is_guarded}
        rows.append(row | _row(run, now - run.stamp[0], resumed_at))
    return sorted(rows, key=_urgency)


def _urgency(row: dict[str, Any]) -> tuple[Any, ...]:
    """Within a level, dead runs come first."""
    is_dead = row["verdict"]["is_lost"] or row["status"] == "silent"
    return LEVELS.index(row["verdict"]["level"]), not is_dead, -row["stamp"][0], row["name"]
