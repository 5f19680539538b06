"""Fetches the tab's records from TensorBoard, and decodes each only once."""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tensorboard.data.provider import DataProvider, RunTagFilter

from lightning_nanguard.core import tags, wording
from lightning_nanguard.core.formats import events
from lightning_nanguard.core.formats.events import Record
from lightning_nanguard.dashboard import history, standing

_RUNS_CACHED = 4
_Index = dict[str, dict[str, Any]]


@dataclass
class _Tag:
    stamp: tuple[float, float]
    records: list[Record]
    damaged: int
    newer: int


@dataclass
class Loaded:
    history: history.History
    notice: str
    tags: dict[tuple[str, str], _Tag]


class Store:
    def __init__(self, provider: DataProvider) -> None:
        self._provider = provider
        self._loaded: dict[tuple[str, str], Loaded] = {}
        self._runs: dict[tuple[str, str], standing.Run] = {}
        self._lock = threading.Lock()

    def _index(self, context: Any, experiment: str) -> _Index:
        found = self._provider.list_tensors(context, experiment_id=experiment, plugin_name=tags.PLUGIN)
        return {run: series for run, series in found.items() if series}

    def runs(self, context: Any, experiment: str) -> list[dict[str, Any]]:
        """How each run stands, worst first, with a stamp that changes when it gets more records."""
        index = self._index(context, experiment)
        stamps = {
            run: (max(s.max_wall_time for s in series.values()), sum(s.max_step + 1 for s in series.values()))
            for run, series in index.items()
        }
        with self._lock:
            known = {name: run for (owner, name), run in self._runs.items() if owner == experiment}
            stale = {name: stamp for name, stamp in stamps.items() if name not in known or known[name].stamp != stamp}
        known |= self._read_summaries(context, experiment, index, stale)
        with self._lock:
            self._runs |= {(experiment, name): known[name] for name in stale}
        every = self._provider.list_runs(context, experiment_id=experiment) if index else ()
        unguarded = {run.run_name: standing.Run((run.start_time or 0, 0), [], is_guarded=False) for run in every}
        return standing.overview(unguarded | {name: known[name] for name in index}, time.time())

    def _read_summaries(
        self, context: Any, experiment: str, index: _Index, stamps: dict[str, tuple[float, int]]
    ) -> dict[str, standing.Run]:
        """The latest summary of each fit. Where there is none, as in format version 1, the records give one."""
        wanted = {tag for name in stamps for tag in index[name] if events.is_summary(tag)}
        data = self._read_tensors(context, experiment, list(stamps), wanted, points=1) if wanted else {}
        found = {}
        for name, stamp in stamps.items():
            headers = [record.header for points in data.get(name, {}).values() for record in _decode(points).records]
            found[name] = run = standing.Run(stamp, [header for header in headers if header["kind"] == "summary"])
            if not any(summary["trained"] for summary in run.summaries):
                whole = self._load(context, experiment, index, name).history
                run.summaries += standing.rebuilt(whole)
                run.has_layer_values = bool(whole.heat)
        return found

    def _read_tensors(
        self, context: Any, experiment: str, runs: list[str], wanted: Collection[str], points: int
    ) -> Any:
        return self._provider.read_tensors(
            context,
            experiment_id=experiment,
            plugin_name=tags.PLUGIN,
            downsample=points,
            run_tag_filter=RunTagFilter(runs=runs, tags=wanted),
        )

    def load(self, context: Any, experiment: str, run: str) -> Loaded | None:
        index = self._index(context, experiment)
        return self._load(context, experiment, index, run) if run in index else None

    def _load(self, context: Any, experiment: str, index: _Index, run: str) -> Loaded:
        with self._lock:
            last = self._loaded.pop((experiment, run), None)
            known = last.tags if last else {}
            found = self._read(context, experiment, index, run, known)
            records = [record for tag in found.values() for record in tag.records]
            resumed = {fit for record in records for fit in record.header["lineage"]}
            fork = min((record.header["first_step"] for record in records), default=0)
            for other, series in index.items():
                if other != run and any(events.fit_of(tag) in resumed for tag in series):
                    found |= (earlier := self._read(context, experiment, index, other, known))
                    records += [r for tag in earlier.values() for r in tag.records if _led_to(r, resumed, fork)]
            if last is None or found.keys() != known.keys() or any(found[key] is not known[key] for key in found):
                last = Loaded(history.join(records), _notice(list(found.values())), found)
            self._loaded[experiment, run] = last
            if len(self._loaded) > _RUNS_CACHED:
                del self._loaded[next(iter(self._loaded))]
            return last

    def _read(
        self,
        context: Any,
        experiment: str,
        index: _Index,
        run: str,
        known: dict[tuple[str, str], _Tag],
    ) -> dict[tuple[str, str], _Tag]:
        stamps = {
            tag: (series.max_step, series.max_wall_time)
            for tag, series in index[run].items()
            if not events.is_summary(tag)
        }
        found = {(run, tag): known[run, tag] for tag in stamps if (run, tag) in known}
        if stale := [tag for tag, stamp in stamps.items() if (run, tag) not in found or found[run, tag].stamp != stamp]:
            data = self._read_tensors(context, experiment, [run], stale, events.RECORDS_PER_TAG)
            found |= {(run, tag): _decode(points, stamps[tag]) for tag, points in data.get(run, {}).items()}
        return found


def _led_to(record: Record, fits: set[str], fork: int) -> bool:
    header = record.header
    return bool(header["step"] < fork if header["kind"] == "layers" else header["fit"] in fits)


def _decode(points: list[Any], stamp: tuple[float, float] = (0, 0)) -> _Tag:
    tag = _Tag(stamp, [], 0, 0)
    for point in points:
        try:
            tag.records.append(events.decode(point.numpy.item()))
        except events.NewerFormatError:
            tag.newer += 1
        except Exception:  # Whatever is wrong with one record, the others still show.
            tag.damaged += 1
    return tag


def _notice(found: list[_Tag]) -> str:
    if newer := sum(tag.newer for tag in found):
        return f"Left out {wording.count(newer, 'record')} from a later release. Upgrade lightning-nanguard."
    damaged = sum(tag.damaged for tag in found)
    return f"Left out {wording.count(damaged, 'damaged record')}." if damaged else ""
