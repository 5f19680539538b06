"""Joins a run's records, across its resumes, into whole series and heat maps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_nanguard.core.formats.events import LAYER_CHANNELS, Record

_END = 2**62


@dataclass
class Heat:
    """`codes[rows[i]]` holds one value per name, for the steps from `starts[i]` to `ends[i]`."""

    names: list[str]
    starts: np.ndarray
    ends: np.ndarray
    rows: np.ndarray
    codes: np.ndarray


@dataclass
class History:
    steps: np.ndarray
    loss_and_scale: np.ndarray
    marks: np.ndarray
    heat: dict[str, Heat]
    incidents: list[dict[str, Any]]
    latest: dict[str, Any]
    """The header of the last record of training steps."""
    resumes: list[int]
    first: int
    last: int


@dataclass
class _Rows:
    """Gathers blocks of a heat map whose sets of names may differ."""

    places: dict[str, int] = field(default_factory=dict)
    blocks: list[tuple[Sequence[str], np.ndarray]] = field(default_factory=list)
    spans: list[np.ndarray] = field(default_factory=lambda: [np.zeros((0, 3), np.int64)])
    height: int = 0

    def add(self, names: Sequence[str], spans: np.ndarray, codes: np.ndarray, before: int) -> None:
        """A span is a first step, a last step and a row of `codes`, by default the next one."""
        if not self.blocks or names is not self.blocks[-1][0]:
            for name in names:
                self.places.setdefault(name, len(self.places))
        if codes.shape[1] == len(names):  # Otherwise the record that held the names was lost.
            rows = spans[:, 2] if spans.shape[1] == 3 else np.arange(len(spans))
            kept = np.column_stack([np.minimum(spans[:, :2], before - 1), rows + self.height])[spans[:, 0] < before]
            self.spans.append(kept)
            self.blocks.append((names, codes))
            self.height += len(codes)

    def join(self, lasting_until: int | None = None) -> Heat:
        """With `lasting_until` the blocks are samples, each of which stands until the next."""
        codes = np.zeros((self.height, len(self.places)), np.uint16)
        row, known, where = 0, None, slice(0)
        for names, block in self.blocks:
            if names is not known:
                in_order = list(names) == list(self.places)
                known, where = names, slice(None) if in_order else [self.places[name] for name in names]  # type: ignore[assignment]
            codes[row : row + len(block), where] = block
            row += len(block)
        starts, ends, rows = np.concatenate(self.spans).T
        if lasting_until is not None and len(starts):
            ends = np.maximum(np.append(starts[1:] - 1, lasting_until), starts)
        return Heat(list(self.places), starts, ends, rows, codes)


def _writers(records: Iterable[Record], kind: str) -> list[tuple[list[Record], int]]:
    """Each writer's records, oldest first, and the step from which a later writer has replaced them."""
    by_writer = defaultdict(list)
    for record in records:
        if record.header["kind"] == kind:
            by_writer[record.header["started"], record.header["fit"]].append(record)
    writers = [sorted(by_writer[key], key=lambda record: record.header["number"]) for key in sorted(by_writer)]
    firsts = [writer[-1].header["first_step"] if kind == "layers" or _trains(writer) else _END for writer in writers]
    ends = [_END if first == _END else min(firsts[index + 1 :], default=_END) for index, first in enumerate(firsts)]
    return list(zip(writers, ends, strict=True))


def _trains(writer: list[Record]) -> bool:
    """`validate`, `test` and `predict` write no steps, so they neither replace nor are replaced."""
    return any(len(record.arrays["steps"]) for record in writer)


def _add_incidents(incidents: dict[str, dict[str, Any]], entries: list[dict[str, Any]], before: int) -> None:
    """A record holds an incident as it is by then, but only those of its events that are new."""
    for entry in entries:
        if entry["step"] < before:
            known, kept = incidents.get(entry["id"]), [event for event in entry["events"] if event[0] < before]
            if kept or not known or before == _END:  # What came after the step of a resume has been undone.
                count = entry["count"] - (len(entry["events"]) - len(kept))
                events = [*(known["events"] if known else ()), *kept]
                incidents[entry["id"]] = entry | {"events": events, "count": max(count, 1)}


def join(records: Sequence[Record]) -> History:
    rows: dict[str, _Rows] = defaultdict(_Rows)
    steps, values, marks = [np.zeros(0, np.int64)], [np.zeros((0, 2), np.float32)], [np.zeros((0, 2), np.int64)]
    incidents: dict[str, dict[str, Any]] = {}
    writers = _writers(records, "steps")
    for writer, before in writers:
        names: Sequence[str] = ()
        for record in writer:
            arrays, names = record.arrays, record.header.get("parameters", names)
            kept = arrays["steps"] < before
            steps.append(arrays["steps"][kept])
            values.append(arrays["loss_and_scale"][kept])
            marks.append(arrays["marks"][arrays["marks"][:, 0] < before])
            _add_incidents(incidents, record.header["incidents"], before)
            rows["grad_norm"].add(names, arrays["columns"], arrays["grad_norm"], before)
            rows["nonfinite"].add(names, arrays["nonfinite_spans"], arrays["nonfinite"], before)
            rows["weight_norm"].add(names, arrays["weight_steps"][:, None].repeat(2, 1), arrays["weight_norm"], before)
    for writer, before in _writers(records, "layers"):
        names = ()
        for record in writer:
            names = record.header.get("modules", names)
            span = np.full((1, 2), record.header["step"])
            for channel, codes in zip(LAYER_CHANNELS, record.arrays["layers"].T, strict=True):
                rows[channel].add(names, span, codes[None], before)

    all_steps, all_marks = np.concatenate(steps), np.concatenate(marks)
    samples = [spans[:, 0] for spans in rows[LAYER_CHANNELS[0]].spans]
    known = np.concatenate([all_steps, all_marks[:, 0], *samples])
    first, last = (int(known.min()), int(known.max())) if len(known) else (0, 0)
    heat = {name: part.join(None if name in ("grad_norm", "nonfinite") else last) for name, part in rows.items()}
    shown = [name for name in heat if heat["grad_norm" if name == "nonfinite" else name].codes.size]
    fits = [writer for writer, _ in writers if _trains(writer)]
    return History(
        steps=all_steps,
        loss_and_scale=np.concatenate(values),
        marks=all_marks,
        heat={name: heat[name] for name in shown},
        incidents=sorted(incidents.values(), key=lambda entry: entry["step"]),
        latest=fits[-1][-1].header if fits else {},
        resumes=[writer[-1].header["first_step"] for writer in fits[1:] if writer[0].header["lineage"]],
        first=first,
        last=last,
    )
