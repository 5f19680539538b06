"""Reduces a run's history to what one screen shows. Each pixel takes the worst of its steps, so nothing is lost."""

import base64
import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_nanguard.core.formats import events
from lightning_nanguard.dashboard import cards
from lightning_nanguard.dashboard.history import Heat, History

_FINITE_NORMS = "finite_grad_norm"
_MARKS = {
    "overflow": events.OVERFLOW,
    "fault": events.FAULT,
    "evaluation": events.EVALUATION,
    "spike": events.SPIKE,
    "rollback": events.ROLLBACK,
    "halt": events.HALT,
}


def _bounds(steps: np.ndarray, values: np.ndarray, edges: np.ndarray) -> list[list[float] | None]:
    """The lowest, highest, first and last finite value in each bucket."""
    kept = np.isfinite(values)
    cuts, values = np.searchsorted(steps[kept], edges), values[kept]
    parts = (values[start:stop] for start, stop in itertools.pairwise(cuts))
    return [[float(x) for x in (part.min(), part.max(), part[0], part[-1])] if len(part) else None for part in parts]


def _overlaps(heat: Heat, edges: np.ndarray) -> list[slice]:
    """The spans that reach into each bucket."""
    return list(map(slice, np.searchsorted(heat.ends, edges[:-1]), np.searchsorted(heat.starts, edges[1:])))


def _cells(heat: Heat, edges: np.ndarray, lowest_is_worst: bool = False) -> np.ndarray:
    codes = -heat.codes if lowest_is_worst else heat.codes  # Unsigned, so this reverses the order and keeps 0.
    cells = np.zeros((len(edges) - 1, len(heat.names)), "<u2")
    for bucket, spans in enumerate(_overlaps(heat, edges)):
        cells[bucket] = codes[np.unique(heat.rows[spans])].max(0, initial=events.NO_VALUE)
    return -cells if lowest_is_worst else cells


def _in_faults(history: History) -> Heat:
    """The non-finite gradients, without those of overflows."""
    heat, faults = history.heat["nonfinite"], _marked(history, events.FAULT)
    kept = np.searchsorted(faults, heat.starts) < np.searchsorted(faults, heat.ends, "right")
    return replace(heat, starts=heat.starts[kept], ends=heat.ends[kept], rows=heat.rows[kept])


def _channels(history: History) -> list[str]:
    return [*history.heat, _FINITE_NORMS] if "grad_norm" in history.heat else list(history.heat)


def _heat(history: History, channel: str, edges: np.ndarray) -> dict[str, Any] | None:
    if channel not in _channels(history):
        channel = next(iter(history.heat), "")
    if not channel:
        return None
    heat, sampled = history.heat["grad_norm" if channel == _FINITE_NORMS else channel], None
    cells = _cells(heat, edges, lowest_is_worst=channel.endswith("headroom"))
    if channel in ("grad_norm", _FINITE_NORMS):
        spans = _overlaps(heat, edges)
        sampled = [[int(heat.starts[s.start]), int(heat.ends[s.stop - 1])] if s.start < s.stop else None for s in spans]
    if channel == "grad_norm":
        cells[_cells(history.heat["nonfinite"], edges) > events.ZERO] = events.OVERFLOWED
        cells[_cells(_in_faults(history), edges) > events.ZERO] = events.NOT_FINITE
    elif channel == "nonfinite":
        cells = np.maximum(cells, np.minimum(_cells(history.heat["grad_norm"], edges), events.ZERO))
    elif channel != _FINITE_NORMS:
        sampled = [steps[[0, -1]].tolist() if len(steps := heat.starts[s]) else None for s in _overlaps(heat, edges)]
        if channel in events.LAYER_CHANNELS and not channel.endswith("nonfinite"):
            fractions = history.heat[f"{channel.partition('_')[0]}_nonfinite"]
            cells[_cells(fractions, edges) > events.ZERO] = events.NOT_FINITE
    encoded = base64.b64encode(cells.tobytes()).decode()
    return {"channel": channel, "names": heat.names, "cells": encoded, "sampled": sampled}


def _marked(history: History, bit: int) -> np.ndarray:
    steps, bits = history.marks.T
    return np.sort(steps[bits & bit != 0])


def view(
    history: History, start: int | None, stop: int | None, width: int, channel: str, at: int | None = None
) -> dict[str, Any]:
    """The steps from `start` up to `stop` in `width` buckets at most. The open report is of step `at`."""
    start = history.first if start is None else min(max(start, history.first), history.last)
    stop = history.last + 1 if stop is None else min(max(stop, start + 1), history.last + 1)
    edges = np.unique(np.linspace(start, stop, min(width, stop - start) + 1).round().astype(np.int64))
    loss, scale = history.loss_and_scale.T
    marked = {name: _marked(history, bit) for name, bit in _MARKS.items()}
    with np.errstate(divide="ignore", invalid="ignore"):
        log_scale = np.log2(scale)
    return {
        "first": history.first,
        "last": history.last,
        "has_steps": bool(len(history.steps)),
        "edges": edges.tolist(),
        "loss": _bounds(history.steps, loss, edges),
        "scale": _bounds(history.steps, log_scale, edges),
        "marks": {name: np.diff(np.searchsorted(steps, edges)).tolist() for name, steps in marked.items()},
        "links": {name: cards.links(history.incidents, name, steps, edges) for name, steps in marked.items()},
        "resumes": history.resumes,
        "rollbacks": marked["rollback"].tolist(),
        "incidents": [cards.card(incident, start, stop, at) for incident in history.incidents],
        "channels": _channels(history),
        "heat": _heat(history, channel, edges),
    }
