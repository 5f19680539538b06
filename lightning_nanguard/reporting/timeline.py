"""Gathers every step's loss, scale and marks, and a heat map of the parameters, into records for the tab."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_nanguard import prose
from lightning_nanguard.dashboard import format
from lightning_nanguard.records import Incident, Reading
from lightning_nanguard.reporting.loggers import Loggers

_FLUSH_SECONDS = 15
_FLUSH_STEPS = 4096
_COLUMNS_PER_WIDTH = 256
_WIDEST_COLUMN = 128


def column_width(steps_so_far: int) -> int:
    """A heat map column holds one step at first, and the largest of ever more as the run grows."""
    return min(_WIDEST_COLUMN, 1 << (steps_so_far // _COLUMNS_PER_WIDTH).bit_length())


class Records:
    """Numbers the records of one writer in one fit. `lineage` holds the ids of the fits that this one resumes."""

    def __init__(self, loggers: Loggers, fit_id: str, lineage: Sequence[str], first_step: int) -> None:
        self._loggers = loggers
        self._header = {"fit": fit_id, "lineage": list(lineage), "first_step": first_step, "started": time.time()}
        self._count = 0

    def write(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        data = format.encode(format.Record(self._header | header | {"number": self._count}, arrays))
        # The record's number serves as its step, because TensorBoard drops values whose step does not rise.
        self._loggers.record(format.tag(str(self._header["fit"]), self._count), data, self._count)
        self._count += 1


class Timeline:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._header: dict[str, Any] = {}
        self._incidents: dict[str, Incident] = {}
        self._points: list[tuple[int, float, float]] = []
        self._marks: list[tuple[int, int]] = []
        self._columns: list[tuple[int, int, np.ndarray, np.ndarray | None]] = []
        self._weights: list[tuple[int, np.ndarray]] = []
        self._latest_weights: tuple[int, np.ndarray] | None = None
        self._places: dict[str, int] = {}
        self._norms: list[np.ndarray] = []
        self._nonfinite: np.ndarray | None = None
        self._column_start = 0
        self._step = 0
        self._flush_at = time.monotonic() + 1

    def set_parameters(self, names: Sequence[str]) -> None:
        if self._places:
            self.flush()
        self._places = {name: place for place, name in enumerate(names)}
        self._header["parameters"] = list(names)

    def add(self, step: int, reading: Reading, marks: int) -> None:
        self._step = step
        self._points.append((step, reading.loss, reading.scale or np.nan))
        if not self._norms:
            self._column_start = step
        self._norms.append(reading.norms)
        if reading.weight_norms is not None:
            self._latest_weights = (step, reading.weight_norms)
        if marks:
            self._marks.append((step, marks))
        if reading.gradients:
            if self._nonfinite is None:
                self._nonfinite = np.full(len(self._places), np.nan)
            places = [self._places[name] for name in reading.gradients]
            self._nonfinite[places] = np.fmax(self._nonfinite[places], list(reading.gradients.values()))
            reading.norms[places] = np.nan
        if (step + 1) % column_width(step) == 0:
            self._close_column()

    def _close_column(self) -> None:
        if self._norms:
            largest = self._norms[0] if len(self._norms) == 1 else np.fmax.reduce(self._norms)
            self._columns.append((self._column_start, self._step, largest, self._nonfinite))
            self._norms, self._nonfinite = [], None
        if self._latest_weights is not None:
            self._weights.append(self._latest_weights)
            self._latest_weights = None

    def mark(self, step: int, marks: int) -> None:
        self._marks.append((step, marks))

    def add_incident(self, incident: Incident) -> None:
        self._incidents[incident._id] = incident

    def is_due(self) -> bool:
        return len(self._points) >= _FLUSH_STEPS or (not self._norms and time.monotonic() >= self._flush_at)

    def flush(self, **header: Any) -> None:
        self._close_column()
        self._flush_at = time.monotonic() + _FLUSH_SECONDS
        width = len(self._places)
        points = np.array(self._points).reshape(-1, 3)
        bad = [(index, column[3]) for index, column in enumerate(self._columns) if column[3] is not None]
        with np.errstate(over="ignore"):
            arrays: dict[str, np.ndarray] = {
                "steps": points[:, 0].astype(np.int64),
                "loss_and_scale": points[:, 1:].astype(np.float32),
                "marks": np.array(self._marks, np.int64).reshape(-1, 2),
                "columns": np.array([column[:2] for column in self._columns], np.int64).reshape(-1, 2),
                "grad_norm": _codes([column[2] for column in self._columns], width),
                "nonfinite_columns": np.array([index for index, _ in bad], np.int64),
                "nonfinite": _codes([fractions for _, fractions in bad], width),
                "weight_steps": np.array([step for step, _ in self._weights], np.int64),
                "weight_norm": _codes([norms for _, norms in self._weights], width),
            }
        header |= self._header | {"kind": "steps", "incidents": list(map(_summary, self._incidents.values()))}
        self._header, self._incidents = {}, {}
        self._points, self._marks, self._columns, self._weights = [], [], [], []
        self._records.write(header, arrays)


def _codes(rows: list[np.ndarray], width: int) -> np.ndarray:
    return format.to_codes(np.array(rows).reshape(len(rows), width))


def _summary(incident: Incident) -> dict[str, Any]:
    return {
        "id": incident._id,
        "step": incident._step,
        "action": incident.action,
        "count": incident.count,
        "phase": incident.cause.phase,
        "title": prose.headline(incident.cause),
        "report": str(incident),
    }
