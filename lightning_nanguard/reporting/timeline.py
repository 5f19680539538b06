"""Gathers every step's loss, scale and marks, and a heat map of the parameters, into records for the tab."""

import bisect
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_nanguard.core.formats import events
from lightning_nanguard.core.records import Incident, finding_of
from lightning_nanguard.core.trouble import Reading, Verdict
from lightning_nanguard.runtime.loop import Loggers

_FLUSH_SECONDS = 15
_LONGEST_WAIT_SECONDS = 120
_FLUSH_STEPS = 4096
_COLUMNS_PER_WIDTH = 256
_WIDEST_COLUMN = 128
_MARKS = {Verdict.OVERFLOW: events.OVERFLOW, Verdict.FAULT: events.FAULT, Verdict.HARMLESS: events.FAULT}


def column_width(steps_so_far: int) -> int:
    """A heat map column holds one step at first, and the largest of ever more as the run grows."""
    return min(_WIDEST_COLUMN, 1 << (steps_so_far // _COLUMNS_PER_WIDTH).bit_length())


class Records:
    """Numbers the records of one writer in one fit. `lineage` holds the ids of the fits that this one resumes."""

    def __init__(self, loggers: Loggers, fit_id: str, lineage: Sequence[str], first_step: int) -> None:
        self._loggers = loggers
        self._header = {"fit": fit_id, "lineage": list(lineage), "first_step": first_step, "started": time.time()}
        self._count = 0

    def begin_at(self, step: int) -> None:
        """A run that resumes within an epoch moves its step on just before the first batch."""
        self._header["first_step"] = step

    def write(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        data = events.encode(events.Record(self._header | header | {"number": self._count}, arrays))
        # The record's number serves as its step, because TensorBoard drops values whose step does not rise.
        self._loggers.record(events.tag(str(self._header["fit"]), self._count), data, self._count)
        self._count += 1


class Timeline:
    """A step only joins a list. The arithmetic is done for many at once, which costs far less."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._header: dict[str, Any] = {}
        self._incidents: dict[str, Incident] = {}
        self._places: dict[str, int] = {}
        self._waiting: list[tuple[int, Reading]] = []
        self._marks: list[tuple[int, int]] = []
        self._parts: list[dict[str, np.ndarray]] = []
        self._unwritten = 0
        self._begun = False
        self._flush_at = time.monotonic() + 1

    def set_parameters(self, names: Sequence[str]) -> None:
        """Flush first, if there were others."""
        self._places = {name: place for place, name in enumerate(names)}
        self._header["parameters"] = list(names)

    def add(self, step: int, reading: Reading) -> None:
        if not self._begun:
            self._begun = True
            self._records.begin_at(step)
        self._waiting.append((step, reading))
        self._unwritten += 1
        if (step + 1) % _WIDEST_COLUMN == 0:
            self._condense()

    def mark(self, step: int, marks: int) -> None:
        self._marks.append((step, marks))

    def add_incident(self, incident: Incident) -> None:
        self._incidents[incident._id] = incident

    def is_due(self, step: int) -> bool:
        """Cutting a column short adds one, so the clock waits for its end, or for a while."""
        if self._unwritten >= _FLUSH_STEPS:
            return True
        late = time.monotonic() - self._flush_at
        return late >= 0 and ((step + 1) % column_width(step) == 0 or late > _LONGEST_WAIT_SECONDS)

    def _condense(self) -> None:
        waiting, self._waiting = self._waiting, []
        steps, readings = [step for step, _ in waiting], [reading for _, reading in waiting]
        self._marks += [(step, _MARKS[reading.verdict]) for step, reading in waiting if reading.verdict in _MARKS]
        starts = [index for index, step in enumerate(steps) if index == 0 or step % column_width(step) == 0]
        spans = list(itertools.pairwise([*starts, len(steps)]))
        norms = np.sqrt(self._matrix([reading.squares for reading in readings]))
        norms /= np.array([reading.unit for reading in readings])[:, None]
        nonfinite = np.full_like(norms, np.nan)
        for row, reading in enumerate(readings):
            if reading.gradients:
                places = [self._places[name] for name in reading.gradients]
                norms[row, places], nonfinite[row, places] = np.nan, list(reading.gradients.values())
        # Of the weights, a column keeps the last measurement.
        weighed = {
            bisect.bisect(starts, row): (step, reading.weight_squares)
            for row, (step, reading) in enumerate(waiting)
            if reading.weight_squares is not None
        }.values()
        with np.errstate(over="ignore"):
            points = np.array([(reading.loss, reading.scale or np.nan) for reading in readings], np.float32)
        part: dict[str, np.ndarray] = {
            "steps": np.array(steps, np.int64),
            "loss_and_scale": points.reshape(-1, 2),
            "columns": np.array([(steps[start], steps[stop - 1]) for start, stop in spans], np.int64).reshape(-1, 2),
            "grad_norm": events.to_codes(np.fmax.reduceat(norms, starts) if starts else norms),
            "nonfinite": events.to_codes(np.fmax.reduceat(nonfinite, starts) if starts else nonfinite),
            "weight_steps": np.array([step for step, _ in weighed], np.int64),
            "weight_norm": events.to_codes(np.sqrt(self._matrix([squares for _, squares in weighed]))),
        }
        self._parts.append(part)

    def _matrix(self, rows: list[list[float]]) -> np.ndarray:
        return np.array(rows, np.float64).reshape(len(rows), len(self._places))

    def flush(self, **header: Any) -> None:
        self._flush_at, self._unwritten = time.monotonic() + _FLUSH_SECONDS, 0
        self._condense()
        arrays = {name: np.concatenate([part[name] for part in self._parts]) for name in self._parts[0]}
        arrays["marks"] = np.array(self._marks, np.int64).reshape(-1, 2)
        header |= self._header | {"kind": "steps", "incidents": list(map(_summary, self._incidents.values()))}
        self._header, self._incidents, self._marks, self._parts = {}, {}, [], []
        self._records.write(header, arrays)


def _summary(incident: Incident) -> dict[str, Any]:
    return {
        "id": incident._id,
        "step": incident._step,
        "action": incident.action,
        "count": incident.count,
        "phase": incident.cause.phase,
        "title": finding_of(incident.cause).headline,
        "report": str(incident),
    }
