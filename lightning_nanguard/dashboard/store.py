"""Fetches the tab's records from TensorBoard, and decodes each only once."""

import threading
from dataclasses import dataclass
from typing import Any

from tensorboard.data.provider import DataProvider, RunTagFilter

from lightning_nanguard.core import tags, wording
from lightning_nanguard.core.formats import events
from lightning_nanguard.core.formats.events import Record
from lightning_nanguard.dashboard import history

_RUNS_CACHED = 4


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
        self._lock = threading.Lock()

    def _index(self, context: Any, experiment: str) -> dict[str, dict[str, Any]]:
        found = self._provider.list_tensors(context, experiment_id=experiment, plugin_name=tags.PLUGIN)
        return {run: series for run, series in found.items() if series}

    def runs(self, context: Any, experiment: str) -> list[dict[str, Any]]:
        """The runs that have records, latest first, each with a stamp that changes when it gets more."""
        runs = [
            {
                "name": run,
                "stamp": [max(s.max_wall_time for s in series.values()), sum(s.max_step for s in series.values())],
            }
            for run, series in self._index(context, experiment).items()
        ]
        return sorted(runs, key=lambda run: run["stamp"], reverse=True)

    def load(self, context: Any, experiment: str, run: str) -> Loaded | None:
        index = self._index(context, experiment)
        if run not in index:
            return None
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
        index: dict[str, dict[str, Any]],
        run: str,
        known: dict[tuple[str, str], _Tag],
    ) -> dict[tuple[str, str], _Tag]:
        stamps = {tag: (series.max_step, series.max_wall_time) for tag, series in index[run].items()}
        found = {(run, tag): known[run, tag] for tag in stamps if (run, tag) in known}
        if stale := [tag for tag, stamp in stamps.items() if (run, tag) not in found or found[run, tag].stamp != stamp]:
            data = self._provider.read_tensors(
                context,
                experiment_id=experiment,
                plugin_name=tags.PLUGIN,
                downsample=events.RECORDS_PER_TAG,
                run_tag_filter=RunTagFilter(runs=[run], tags=stale),
            )
            found |= {(run, tag): _decode(points, stamps[tag]) for tag, points in data.get(run, {}).items()}
        return found


def _led_to(record: Record, fits: set[str], fork: int) -> bool:
    header = record.header
    return bool(header["step"] < fork if header["kind"] == "layers" else header["fit"] in fits)


def _decode(points: list[Any], stamp: tuple[float, float]) -> _Tag:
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
