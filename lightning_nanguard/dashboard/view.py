"""Reduces a run's history to what one screen shows. Each pixel takes the worst of its steps, so nothing is lost."""

import base64
from typing import Any

import numpy as np

from lightning_nanguard.core import wording
from lightning_nanguard.core.formats import events
from lightning_nanguard.dashboard.history import Heat, History

_RECENT_STEPS = 5
_MARKS = {
    "overflow": events.OVERFLOW,
    "fault": events.FAULT,
    "spike": events.SPIKE,
    "rollback": events.ROLLBACK,
    "halt": events.HALT,
}


def verdict(history: History) -> dict[str, str]:
    """Whether the run is healthy and, if not, since when."""
    steps, bits = history.marks.T
    trouble = np.unique(steps[bits != events.OVERFLOW])
    halts, totals = steps[bits & events.HALT != 0], history.totals
    if not totals:
        return {"level": "good", "title": "Layer values only", "totals": "add NanGuardCallback for a verdict"}
    if history.status == "halted":
        level, title = "bad", f"Halted at step {halts.max(initial=history.last):,}"
    elif totals["steps"] and totals["skipped_steps"] == totals["steps"]:
        level, title = "bad", "No step has been applied"
    elif not len(trouble):
        level, title = "good", "Healthy"
    elif history.last - trouble[-1] < _RECENT_STEPS:
        gaps = np.flatnonzero(np.diff(trouble) > _RECENT_STEPS)
        level, title = "bad", f"In trouble since step {trouble[gaps[-1] + 1 if len(gaps) else 0]:,}"
    elif (bits[steps == trouble[-1]] == events.SPIKE).all():
        level, title = "fair", f"Climbed by orders of magnitude at step {trouble[-1]:,}"
    else:
        level, title = "fair", f"Recovered; last trouble at step {trouble[-1]:,}"
    counts = [
        wording.count(totals["steps"], "step"),
        f"{totals['skipped_steps']:,} skipped",
        wording.count(totals["faults"], "fault"),
        wording.count(totals["overflows"], "routine overflow"),
        wording.count(totals["rollbacks"], "rollback"),
    ]
    if history.status == "failed":
        counts.append("ended by an exception")
    return {"level": level, "title": title, "totals": ", ".join(counts)}


def _bounds(steps: np.ndarray, values: np.ndarray, edges: np.ndarray) -> list[list[float] | None]:
    """The lowest and highest finite value in each bucket."""
    kept = np.isfinite(values) & (steps >= edges[0]) & (steps < edges[-1])
    buckets = np.searchsorted(edges, steps[kept], "right") - 1
    low, high = np.full(len(edges) - 1, np.inf), np.full(len(edges) - 1, -np.inf)
    np.minimum.at(low, buckets, values[kept].astype(float))
    np.maximum.at(high, buckets, values[kept].astype(float))
    return [[a, b] if a <= b else None for a, b in zip(low.tolist(), high.tolist(), strict=True)]


def _cells(heat: Heat, edges: np.ndarray, lowest_is_worst: bool = False) -> np.ndarray:
    codes = -heat.codes if lowest_is_worst else heat.codes  # Unsigned, so this reverses the order and keeps 0.
    cells = np.zeros((len(edges) - 1, len(heat.names)), "<u2")
    spans = zip(np.searchsorted(heat.ends, edges[:-1]), np.searchsorted(heat.starts, edges[1:]), strict=True)
    for bucket, (first, stop) in enumerate(spans):
        if first < stop:
            cells[bucket] = codes[first:stop].max(0)
    return -cells if lowest_is_worst else cells


def _heat(history: History, channel: str, edges: np.ndarray) -> dict[str, Any] | None:
    if channel not in history.heat:
        channel = next(iter(history.heat), "")
    if not channel:
        return None
    cells = _cells(history.heat[channel], edges, lowest_is_worst=channel.endswith("headroom"))
    if channel == "grad_norm":
        cells[(cells == 0) & (_cells(history.heat["nonfinite"], edges) > 1)] = events.NOT_FINITE
    return {
        "channel": channel,
        "names": history.heat[channel].names,
        "cells": base64.b64encode(cells.tobytes()).decode(),
    }


def view(history: History, start: int | None, stop: int | None, width: int, channel: str) -> dict[str, Any]:
    """The steps from `start` up to `stop` in `width` buckets at most."""
    start = history.first if start is None else min(max(start, history.first), history.last)
    stop = history.last + 1 if stop is None else min(max(stop, start + 1), history.last + 1)
    edges = np.unique(np.linspace(start, stop, min(width, stop - start) + 1).round().astype(np.int64))
    loss, scale = history.loss_and_scale.T
    steps, bits = history.marks.T
    with np.errstate(divide="ignore", invalid="ignore"):
        log_scale = np.log2(scale)
    return {
        "verdict": verdict(history),
        "first": history.first,
        "last": history.last,
        "edges": edges.tolist(),
        "loss": _bounds(history.steps, loss, edges),
        "scale": _bounds(history.steps, log_scale, edges),
        "marks": {
            name: np.diff(np.searchsorted(np.sort(steps[bits & bit != 0]), edges)).tolist()
            for name, bit in _MARKS.items()
        },
        "resumes": history.resumes,
        "incidents": history.incidents,
        "channels": list(history.heat),
        "heat": _heat(history, channel, edges),
    }
