"""Adds the bad samples to their incident, and keeps `bad_samples.jsonl` up to date."""

import math
import posixpath
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lightning_nanguard.core.formats import bad_samples
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import MAX_SAMPLES_LISTED, Incident
from lightning_nanguard.core.samples import BadSample
from lightning_nanguard.runtime.loop import Loop

_SHOWN = 3
_SECONDS_BETWEEN_WRITES = 10


class SampleList:
    def __init__(self, loop: Loop, history: RunHistory, dirpath: str) -> None:
        self._ranks, self._console, self._history, self._dirpath = loop.ranks, loop.console, history, dirpath
        self._saved_changes, self._saved_at = 0, -math.inf
        folders = {posixpath.dirname(each.path) for each in history.incidents if each.path and each._blame.samples}
        for folder in folders if loop.ranks.rank == 0 else ():
            with suppress(Exception):  # The checkpoint that the run resumes holds no ids.
                history.bad_samples.take_ids_from(bad_samples.read(folder))

    def add(self, incident: Incident, samples: Sequence[BadSample]) -> None:
        """`samples` are those of one fault, in which one may come up twice."""
        blame = incident._blame
        blame.faults += bool(samples)
        for sample in {(each.loader, each.key): each for each in samples}.values():
            kept = self._history.bad_samples.add(replace(sample, count=1, incidents=[]))
            if incident._id in kept.incidents:
                continue
            kept.incidents.append(incident._id)
            if incident.action in ("rollback", "halt") and kept.index in incident.samples:
                continue  # It has taken that over from an earlier incident.
            blame.samples += 1
            if len(blame.shown) < _SHOWN:
                blame.shown.append(str(kept))
            if (
                kept.index is not None
                and len(incident.samples) < MAX_SAMPLES_LISTED
                and kept.index not in incident.samples
            ):
                incident.samples += (kept.index,)
        if time.monotonic() > self._saved_at + _SECONDS_BETWEEN_WRITES:
            self.save()

    def save(self) -> None:
        samples = self._history.bad_samples
        if self._ranks.rank == 0 and samples.changes != self._saved_changes:
            with self._console.attempt(f"write to {self._dirpath}"):
                bad_samples.write(self._dirpath, samples)
            self._saved_changes, self._saved_at = samples.changes, time.monotonic()
