"""Gathers every step's loss, scale and marks, and a heat map of the parameters, into records for the tab."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_nanguard.core.formats import events
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Action, Incident, Occurrence, finding_of, without_private_data
from lightning_nanguard.core.trouble import Reading, Verdict
from lightning_nanguard.reporting.columns import WIDEST_COLUMN, Columns, column_width
from lightning_nanguard.runtime import source
from lightning_nanguard.runtime.loggers import Loggers

_FLUSH_SECONDS = 15
_LONGEST_WAIT_SECONDS = 120
_FLUSH_STEPS = 4096
_URGENT_WRITES = 100
_SECONDS_PER_URGENT_WRITE = 5
_SAMPLES_SHOWN = 10
_SIGTERM_CODES = (None, 0, 143)
"""Lightning turns SIGTERM into an exit, whose code depends on its version."""
_STEP_MARKS = {Verdict.OVERFLOW: events.OVERFLOW, Verdict.FAULT: events.FAULT, Verdict.HARMLESS: events.FAULT}
_ACTION_MARKS = {"rollback": events.ROLLBACK, "halt": events.HALT}


class Records:
    """Numbers the records of one writer in one fit. `lineage` holds the ids of the fits that this one resumes."""

    def __init__(self, loggers: Loggers, fit_id: str, lineage: Sequence[str], first_step: int) -> None:
        self._loggers, self._fit_id = loggers, fit_id
        self._header = {"fit": fit_id, "lineage": list(lineage), "first_step": first_step, "started": time.time()}
        self._count = 0

    def begin_at(self, step: int) -> None:
        """A run that resumes within an epoch moves its step on just before the first batch."""
        self._header["first_step"] = step

    def write(
        self, header: dict[str, Any], arrays: dict[str, np.ndarray], summary: dict[str, Any] | None = None
    ) -> None:
        common = self._header | {"number": self._count}
        records = {events.tag(self._fit_id, self._count): events.Record(common | header, arrays)}
        if summary is not None:
            records[events.summary_tag(self._fit_id)] = events.Record(common | summary, {})
        # The record's number serves as its step, because TensorBoard drops values whose step does not rise.
        self._loggers.records({tag: events.encode(record) for tag, record in records.items()}, self._count)
        self._count += 1


class Timeline:
    """Says when a record is due, and writes it.

    Trouble is urgent, since the process may not outlive it. So that a run full of faults does not write a record for
    each, urgent writes draw on an allowance, which grows back with time.
    """

    def __init__(self, records: Records, history: RunHistory, hyperparameters: Mapping[str, object]) -> None:
        self._records, self._history, self._hyperparameters = records, history, hyperparameters
        self._header: dict[str, Any] = {}
        self._columns = Columns([])
        self._incidents: dict[str, Incident] = {}
        self._events: dict[str, list[tuple[int, Action, str]]] = defaultdict(list)
        self._marks: list[tuple[int, int]] = []
        self._unwritten = 0
        self._begun = self._urgent = False
        self._allowance = float(_URGENT_WRITES)
        self._written_at, self._longest_gap = time.monotonic(), 0.0
        self._flush_at = self._written_at + 1

    def set_parameters(self, names: Sequence[str]) -> None:
        """Flush first, if there were others."""
        self._columns = Columns(names)
        self._header["parameters"] = list(names)

    def add(self, step: int, reading: Reading, verdict: Verdict) -> None:
        if not self._begun:
            self._begun = True
            self._records.begin_at(step)
        self._columns.add(step, reading)
        self._unwritten += 1
        if verdict > Verdict.HEALTHY:
            self.mark(step, _STEP_MARKS[verdict])
        if (step + 1) % WIDEST_COLUMN == 0:
            self._columns.condense()

    def add_nonfinite_weights(self, step: int, names: Sequence[str]) -> None:
        self._columns.add_nonfinite_weights(step, names)

    def mark(self, step: int, marks: int) -> None:
        self._marks.append((step, marks))
        self._urgent |= marks != events.OVERFLOW

    def add_incident(self, incident: Incident) -> None:
        """Have the next record hold an incident as it is then."""
        self._incidents[incident._id] = incident
        self._urgent = True

    def add_event(self, incident: Incident, occurrence: Occurrence) -> None:
        step, action = occurrence.step, occurrence.action
        self.add_incident(incident)
        self._events[incident._id].append(
            (step, action, f"{occurrence.describe(incident.stage)}. {occurrence.outcome}")
        )
        if action in _ACTION_MARKS or (action, incident.cause.phase) == ("warn", "divergence"):
            self.mark(step, _ACTION_MARKS.get(action, events.SPIKE))

    def is_due(self, step: int) -> bool:
        """Cutting a column short adds one, so the clock waits for its end, or for a while."""
        now = time.monotonic()
        if self._unwritten >= _FLUSH_STEPS or (self._urgent and self._allowance_at(now) >= 1):
            return True
        late = now - self._flush_at
        return late >= 0 and ((step + 1) % column_width(step) == 0 or late > _LONGEST_WAIT_SECONDS)

    def _allowance_at(self, now: float) -> float:
        return min(_URGENT_WRITES, self._allowance + (now - self._written_at) / _SECONDS_PER_URGENT_WRITE)

    def flush(self, status: str, error: BaseException | None = None, during: str | None = None) -> None:
        """`during` names the Trainer's method that `error` has ended."""
        if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code in _SIGTERM_CODES):
            status = "interrupted"
        said = source.name_error(error) if error and status == "failed" else ""
        now = time.monotonic()
        self._allowance = max(0, self._allowance_at(now) - self._urgent)
        self._longest_gap = max(self._longest_gap, now - self._written_at)
        self._written_at, self._flush_at, self._unwritten, self._urgent = now, now + _FLUSH_SECONDS, 0, False
        arrays = self._columns.take() | {"marks": np.array(self._marks, np.int64).reshape(-1, 2)}
        common = {"status": status, "totals": self._history.totals}
        incidents = [_summary(each) | {"events": self._events.pop(key, [])} for key, each in self._incidents.items()]
        header = common | self._header | {"kind": "steps", "incidents": incidents}
        summary = {
            "kind": "summary",
            "health": asdict(self._history.health),
            "error": f"{said} (in `{during}`)" if said and during else said,
            "hyperparameters": self._hyperparameters,
            "trained": self._begun,
            "longest_gap": self._longest_gap,
        }
        self._header, self._incidents, self._marks = {}, {}, []
        self._records.write(header, arrays, common | summary)


def _summary(incident: Incident) -> dict[str, Any]:
    samples = incident.samples
    return {
        "id": incident._id,
        "step": incident._step,
        "global_step": incident.global_step,
        "stage": incident.stage,
        "action": incident.action,
        "count": incident.count,
        "phase": incident.cause.phase,
        "samples": list(samples[:_SAMPLES_SHOWN]),
        "sample_count": len(samples),
        "title": finding_of(incident.cause).headline,
        "report": str(without_private_data(incident)),
    }
