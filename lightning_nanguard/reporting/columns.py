"""Turns readings into the arrays of the tab's records. Norms share columns; what is not finite keeps its step."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from lightning_nanguard.core.formats import events
from lightning_nanguard.core.trouble import Reading

WIDEST_COLUMN = 128
_COLUMNS_PER_WIDTH = 256


def column_width(steps_so_far: int) -> int:
    """A heat map column holds one step at first, and the largest of ever more as the run grows."""
    return min(WIDEST_COLUMN, 1 << (steps_so_far // _COLUMNS_PER_WIDTH).bit_length())


class Columns:
    """A step only joins a list. The arithmetic is done for many at once, which costs far less."""

    def __init__(self, names: Sequence[str]) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._waiting: list[tuple[int, Reading]] = []
        self._nonfinite_weights: list[tuple[int, list[int]]] = []
        self._weights = np.zeros(len(names), np.uint16)
        self._patterns: dict[bytes, int] = {}
        """Each distinct row of non-finite fractions, and its number. Most faults of a run look alike."""
        self._parts: list[dict[str, np.ndarray]] = []

    def add(self, step: int, reading: Reading) -> None:
        self._waiting.append((step, reading))

    def add_nonfinite_weights(self, step: int, names: Sequence[str]) -> None:
        if places := [self._places[name] for name in names if name in self._places]:
            self._nonfinite_weights.append((step, places))

    def take(self) -> dict[str, np.ndarray]:
        """The arrays for all that was added since the last call."""
        self.condense()
        parts, patterns = self._parts, self._patterns
        self._parts, self._patterns = [], {}
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        arrays["nonfinite"] = np.frombuffer(b"".join(patterns), np.uint16).reshape(len(patterns), len(self._places))
        return arrays

    def condense(self) -> None:
        steps, readings = [step for step, _ in self._waiting], [reading for _, reading in self._waiting]
        self._waiting = []
        starts = [index for index, step in enumerate(steps) if index == 0 or step % column_width(step) == 0]
        columns = [(steps[start], steps[stop - 1]) for start, stop in itertools.pairwise([*starts, len(steps)])]
        norms = np.sqrt(self._matrix([reading.squares for reading in readings], np.float64))
        norms /= np.array([reading.unit for reading in readings])[:, None]
        spans = []
        for step, reading, row in zip(steps, readings, norms, strict=True):
            if reading.gradients:
                places, pattern = [self._places[name] for name in reading.gradients], np.zeros(len(row), np.uint16)
                row[places], pattern[places] = np.nan, events.to_codes(np.array(list(reading.gradients.values())))
                spans.append((step, step, self._patterns.setdefault(pattern.tobytes(), len(self._patterns))))
        with np.errstate(over="ignore"):
            points = np.array([(reading.loss, reading.scale or np.nan) for reading in readings], np.float32)
        weights = self._weight_rows(steps, readings, [first for first, _ in columns])
        part: dict[str, np.ndarray] = {
            "steps": np.array(steps, np.int64),
            "loss_and_scale": points.reshape(-1, 2),
            "columns": np.array(columns, np.int64).reshape(-1, 2),
            "grad_norm": events.norm_codes(np.fmax.reduceat(norms, starts) if starts else norms, nan=events.NO_VALUE),
            "nonfinite_spans": np.array(spans, np.int64).reshape(-1, 3),
            "weight_steps": np.array(list(weights), np.int64),
            "weight_norm": self._matrix(list(weights.values()), np.uint16),
        }
        self._parts.append(part)

    def _weight_rows(self, steps: list[int], readings: list[Reading], firsts: list[int]) -> dict[int, np.ndarray]:
        """The codes by step: a column's last measurement, and each in which a weight turns non-finite or back."""
        measured = {
            step: reading.weight_squares
            for step, reading in zip(steps, readings, strict=True)
            if reading.weight_squares is not None
        }
        found, self._nonfinite_weights = dict(self._nonfinite_weights), []
        last_in_column = {bisect.bisect(firsts, step): step for step in measured}.values()
        rows = {}
        for step in sorted(measured.keys() | found.keys()):
            before = self._weights
            now = events.norm_codes(np.sqrt(measured[step]), events.NOT_FINITE) if step in measured else before.copy()
            now[found.get(step, [])] = events.NOT_FINITE
            if step in last_in_column or ((now >= events.TOO_LARGE) != (before >= events.TOO_LARGE)).any():
                rows[step] = now
            self._weights = now
        return rows

    def _matrix(self, rows: Sequence[object], dtype: type) -> np.ndarray:
        return np.array(rows, dtype).reshape(len(rows), len(self._places))
