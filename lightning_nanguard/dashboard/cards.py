"""What the page says about each incident, and which incident a mark belongs to."""

import itertools
import re
from typing import Any

import numpy as np

from lightning_nanguard.core import wording

_DONE = {"warn": "warned", "skip": "skipped", "rollback": "rolled back", "halt": "halted"}
_STAGES = {"validate": "Validation", "test": "Test", "predict": "Prediction"}
_CONTINUATION = re.compile(r" {14}\S")
_MOST_OCCURRENCES = 200
_CODE = ("  Patch", "   ")

Entry = dict[str, Any]


def card(incident: Entry, start: int, stop: int, chosen: int | None = None) -> Entry:
    """It says what happened at each of its steps from `start` up to `stop`, and at the `chosen` one."""
    step, global_step, count = incident["step"], incident["global_step"], incident["count"]
    steps_by_action: dict[str, list[int]] = {}
    for at, action, _ in incident["events"]:
        steps_by_action.setdefault(_done(action), []).append(at)
    if incident["events"] and incident["events"][0][0] != step:  # It began before a resume, in other records.
        steps_by_action = {"began": [step]} | steps_by_action
    if incident["stage"] != "train":  # Outside a fit, the step is whatever the Trainer happens to be at.
        where = _STAGES.get(incident["stage"], "Evaluation") + (f" at step {step:,}" if step else "")
    else:
        where = f"{'First at step' if count > 1 and not steps_by_action else 'Step'} {step:,}"
    first, *later = steps_by_action or [_done(incident["action"])]  # Format version 1 has only the strongest action.
    heading = ", then ".join([f"{where} · {first}", *(f"{done} at {_steps(steps_by_action[done])}" for done in later)])
    details = []
    if count > 1:
        last = max((at for at, *_ in incident["events"]), default=step)
        details.append(f"{count:,} times" + (f", last at step {last:,}" if last > step else ""))
    if samples := incident["samples"]:
        more = incident["sample_count"] - len(samples)
        listed = ", ".join(map(str, samples)) + (f" and {more:,} more" if more else "")
        details.append(f"Sample{'s' * (len(samples) > 1)} {listed}")
    note = ""
    if global_step != step:
        details.append(f"Global step {global_step:,}")
        note = (
            f"Step {step:,} is when the guard noticed this, on the loggers' axis. Global step"
            f" {global_step:,} is the trainer's count when the batch that the report names began, and counts the steps"
            " of every optimizer."
        )
    kept = {key: incident[key] for key in ("id", "step", "stage", "action", "count", "title")}
    texts = [(at, text) for at, _, text in incident["events"] if text and count > 1]
    in_view = [each for each in texts if start <= each[0] < stop][:_MOST_OCCURRENCES]
    kept["occurrences"] = dict(in_view + [each for each in texts if each[0] == chosen])
    is_drastic = incident["action"] in ("rollback", "halt")  # Up to format version 3 those came late in an incident.
    kept["opens_at"] = steps_by_action.get(_done(incident["action"]), [step])[-1] if is_drastic else step
    return kept | {"heading": heading, "details": details, "note": note, "report": _unwrapped(incident)}


def _unwrapped(incident: Entry) -> str:
    """The report without the breaks that fit it to a terminal, so that the page can fit it to its own width."""
    lines: list[str] = []
    for line in incident["report"].split("\n"):
        in_headline = len(lines) == 1 and len(lines[0]) < len(f"NanGuard: {incident['title']}")
        if lines and (in_headline or (_CONTINUATION.match(line) and not lines[-1].startswith(_CODE))):
            lines[-1] += f" {line.strip()}"
        else:
            lines.append(line)
    return "\n".join(lines)


def _done(action: str) -> str:
    return _DONE.get(action, action)


def _steps(steps: list[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {wording.listing(f'{step:,}' for step in steps)}"


def links(incidents: list[Entry], mark: str, steps: np.ndarray, edges: np.ndarray) -> list[tuple[int, str] | None]:
    """For each bucket, the step of its first such mark and the id of that mark's incident, which may be empty."""
    if mark in ("rollback", "halt"):
        owners = {at: each["id"] for each in incidents for at, action, _ in each["events"] if action == mark}
        candidates = [each for each in incidents if each["action"] in (mark, "halt")]
    else:
        is_training = {"fault": True, "evaluation": False}.get(mark)
        candidates = [each for each in incidents if (each["stage"] == "train") == is_training]
        owners = {at: each["id"] for each in candidates for at in (each["step"], *(at for at, *_ in each["events"]))}

    def link(step: int) -> tuple[int, str]:
        # Format version 1 lists no repeats, so theirs are known only while there is one incident to choose from.
        earlier = [each for each in candidates if each["step"] <= step]
        only = earlier[0]["id"] if len(earlier) == 1 and not earlier[0]["events"] else ""
        return step, owners.get(step) or only

    cuts = np.searchsorted(steps, edges)
    return [link(int(steps[first])) if first < stop else None for first, stop in itertools.pairwise(cuts)]
