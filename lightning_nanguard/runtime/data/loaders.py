"""Which samples a batch was made of, and how to make another from the same loader."""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from lightning_nanguard.core import wording
from lightning_nanguard.core.samples import BadSample, SampleId
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.data.fetcher import Fetcher, Keys
from lightning_nanguard.runtime.data.worker import Worker, WorkerError

T = TypeVar("T")

_SECONDS_TO_KEEP_A_WORKER = 2
_SECONDS_TO_WAIT = 60
_GOOD_BATCHES_KEPT = 8
_MAX_TRACKED = 10**8
_MARKED_AT_ONCE = 10_000


class Loader:
    """What is known about a `DataLoader`, and the way to its samples."""

    def __init__(self, loader: DataLoader[Any], sample_id: SampleId | None = None) -> None:
        self._sample_id = sample_id
        self.note_settings(loader)
        self.dataset: Any = loader.dataset
        self.batch_size = loader.batch_size
        self.collates = loader.batch_sampler is not None
        """Whether it puts samples together. If not, the dataset gives whole batches."""
        self.has_keys = not isinstance(self.dataset, IterableDataset) and getattr(loader, "in_order", True)
        sampler = loader.batch_sampler
        while hasattr(sampler, "batch_sampler"):  # Accelerate wraps it, for each rank's share or to skip batches.
            sampler = sampler.batch_sampler  # type: ignore[union-attr]
        self.mixes = sampler is None or type(sampler) is BatchSampler
        """Whether any samples can share a batch. A batch sampler may be there to keep some apart."""
        self.good: deque[Keys] = deque(maxlen=_GOOD_BATCHES_KEPT)
        """The keys of the latest healthy batches."""
        self.most_ahead = loader.num_workers * (loader.prefetch_factor or 0)
        """How many batches the sampler may be ahead by."""
        self._takes_lists = self._pads = False
        self._has_passed: dict[str, Any] = {}
        self._to_mark: defaultdict[str, list[int]] = defaultdict(list)
        self._fetcher: Fetcher | None = None
        self._worker: Worker | None = None
        self._has_failed, self._used_at = False, -math.inf
        self._is_unchanged: dict[tuple[int | None, int | None], bool] = {}

    def note_settings(self, loader: DataLoader[Any]) -> None:
        """It keeps no reference to the loader, which would keep that one's workers alive."""
        names = ("dataset", "collate_fn", "batch_sampler", "num_workers", "worker_init_fn")
        self._settings: Any = SimpleNamespace(**{name: getattr(loader, name) for name in names})

    def begin_pass(self) -> None:
        """A dataset may put other samples behind its indices in each epoch."""
        self._is_unchanged = {}
        self.close()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._fetcher = self._worker = None

    def keys_in(self, drawn: Any) -> Keys | None:
        """A copy of what the sampler yielded, which it may go on to reuse. An iterator cannot be read twice."""
        if self.collates and type(drawn) is list:
            return drawn.copy()
        if self.collates:
            return drawn.tolist() if hasattr(drawn, "tolist") else list(drawn) if isinstance(drawn, Sized) else None  # type: ignore[call-overload]
        self._takes_lists = type(drawn) is list  # A `BatchSampler` given as the sampler.
        return list(drawn) if self._takes_lists else [drawn]

    def as_drawn(self, keys: Keys) -> Any:
        return list(keys) if self.collates or self._takes_lists else keys[0]

    @property
    def keeps_order(self) -> bool:
        """Whether the rows of a batch are known to be its samples, in order."""
        return self.collates and self._settings.collate_fn is default_collate

    @property
    def can_fetch(self) -> bool:
        return self._new_fetcher().runs_only_torch or (hasattr(os, "fork") and not self._has_failed)

    def _new_fetcher(self) -> Fetcher:
        return Fetcher(self._settings, self._takes_lists)

    def ask(self, function: Callable[..., T], *arguments: Any, check: Callable[[], None] | None = None) -> T:
        """Call `function(fetcher, *arguments)`. None of the user's code runs in this process for that."""
        self._fetcher = self._fetcher or self._new_fetcher()
        if self._fetcher.runs_only_torch:
            return function(self._fetcher, *arguments)
        started = time.monotonic()

        def check_time() -> None:
            if time.monotonic() > started + _SECONDS_TO_WAIT:
                raise TimeoutError

        try:
            if self._worker is None or not self._worker.close.alive:
                self._worker = Worker(self._fetcher)
                self._worker.call(check or check_time, Fetcher.set_up_worker)
            result: T = self._worker.call(check or check_time, function, *arguments)
        except WorkerError:
            self.give_up()
            raise
        return result

    def give_up(self) -> None:
        self._has_failed = True
        self.close()

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Afterwards the worker is thrown away, unless it is needed all the time. Then it lasts for the pass."""
        is_frequent = time.monotonic() < self._used_at + _SECONDS_TO_KEEP_A_WORKER
        try:
            yield
        finally:
            self._used_at = time.monotonic()
            if is_frequent and self._worker is not None and self._worker.close.alive:
                self.ask(Fetcher.forget)
            else:
                self.close()

    def mark_good(self, keys: Keys, stage: str) -> None:
        self.good.append(keys)
        if keys and type(keys[0]) is int:
            self._to_mark[stage] += keys
            if len(self._to_mark[stage]) > _MARKED_AT_ONCE:
                self._passed(stage)

    def _passed(self, stage: str) -> Any:
        if stage not in self._has_passed:
            size = len(self.dataset) if isinstance(self.dataset, Sized) else 0
            self._has_passed[stage] = np.zeros(size if size <= _MAX_TRACKED else 0, dtype=bool)
        with suppress(IndexError, ValueError):
            self._has_passed[stage][self._to_mark.pop(stage, [])] = True
        return self._has_passed[stage]

    def has_passed(self, key: Any, stage: str) -> bool:
        """Whether a sample is known to have been in a healthy step."""
        passed = self._passed(stage)
        return type(key) is int and 0 <= key < len(passed) and bool(passed[key])

    def spares(self, keys: Keys, known: Mapping[Hashable, BadSample]) -> Iterator[Any]:
        """Keys from healthy batches that could join `keys`, newest first."""
        taken = set(map(repr, keys))
        for batch in reversed(list(self.good)) if self.mixes else ():
            for key in batch:
                if repr(key) not in taken and samples.as_index(key) not in known:
                    taken.add(repr(key))
                    yield key

    def describe(self, index: int) -> tuple[str | None, int | None]:
        """A sample's `origin` and `dataset_size`."""
        return samples.origin(self.dataset, index), len(self.dataset) if isinstance(self.dataset, Sized) else None

    def name(self, index: int | None) -> samples.Ids:
        """What `sample_id` calls a sample."""
        if self._sample_id is None or index is None:
            return {}
        return {"name": wording.printable(str(self._sample_id(*samples.resolve(self.dataset, index)[:2])))}

    def recognize(self, key: Any, known: Mapping[Hashable, BadSample]) -> BadSample | None:
        """What is known about a key, if it still leads to the same sample. A resumed run may have other data."""
        if (index := samples.as_index(key)) is None or (sample := known.get(index)) is None:
            return None
        if self.describe(index) != (sample.origin, sample.dataset_size):
            return None
        if sample.checksum is not None and (index, sample.checksum) not in self._is_unchanged and self.can_fetch:
            self._is_unchanged[index, sample.checksum] = sample.checksum == self.ask(Fetcher.fingerprint, key)
        return sample if self._is_unchanged.get((index, sample.checksum), True) else None

    def note_checked(self, sample: BadSample) -> None:
        """Its checksum has just been taken from this loader's dataset."""
        self._is_unchanged[sample.index, sample.checksum] = True

    def without_known(self, keys: Keys, known: Mapping[Hashable, BadSample]) -> tuple[Keys, tuple[int, ...]]:
        """The keys with others in place of the bad samples, and the indices that were taken out."""
        if not any(samples.as_index(key) in known for key in keys):
            return keys, ()
        with self.fetching():
            found = ((place, self.recognize(key, known)) for place, key in enumerate(keys))
            bad = [place for place, sample in found if sample is not None and sample.is_fatal and sample.is_replaceable]
            if not bad or (swapped := substitute(keys, bad, self.spares(keys, known))) is None:
                return keys, ()
            if not (self.can_fetch and self._fit_together(keys, swapped, bad)):
                swapped = substitute(keys, bad, iter(())) or swapped
        return swapped, tuple(int(keys[place]) for place in bad)

    def _fit_together(self, keys: Keys, swapped: Keys, places: Sequence[int]) -> bool:
        """A loader may keep to one shape in each batch by the mere order of its data, and then cannot pad."""
        others = [key for place, key in enumerate(keys) if place not in places]
        if self._pads or not others or not self.collates:
            return True
        usual = self.ask(Fetcher.shapes, others[0])
        if all(self.ask(Fetcher.shapes, swapped[place]) == usual for place in places):
            return True
        self._pads = any(self.ask(Fetcher.shapes, key) != usual for key in others[1:])
        return self._pads


def substitute(keys: Keys, places: Sequence[int], spares: Iterator[Any]) -> list[Any] | None:
    """Put spares in `places` and, when those run out, the batch's other keys. `None` if there is nothing to put."""
    fillers = list(islice(spares, len(places)))
    others = [key for place, key in enumerate(keys) if place not in places]
    fillers += islice(cycle(others or fillers.copy()), len(places) - len(fillers))
    if len(fillers) < len(places):
        return None
    chosen = dict(zip(places, fillers, strict=True))
    return [chosen.get(place, key) for place, key in enumerate(keys)]


class Part(NamedTuple):
    """What one loader gave to a batch."""

    loader: Loader
    number: int | None = None
    """The loader's place, where there are several."""
    keys: Keys | None = None
    """`None` where they cannot be known."""
    replaced: tuple[int, ...] = ()
    """The indices of bad samples that the sampler drew, and that others now stand in for."""

    @property
    def most_samples(self) -> int | None:
        """How many samples it has at most. An item that the dataset has batched itself may hold any number."""
        return len(self.keys) if self.keys is not None and self.loader.collates else self.loader.batch_size


@dataclass(slots=True)
class Source:
    """Where a batch came from."""

    parts: Sequence[Part]
    assemble: Callable[[Sequence[Any]], Any] | None
    """Makes what the step would get from a collated batch for each of `known_parts`. It runs the transfer hooks."""
    datamodule: Any = None
    """If it has such a hook."""
    was_edited: bool = False
    """Whether a hook changed the batch after its transfer, which `assemble` does not repeat."""
    given: Sequence[Any] = ()
    """Without `assemble`: each loader's batch, from which the user's own loop took the step's inputs."""

    @property
    def known_parts(self) -> list[Part]:
        return [part for part in self.parts if part.keys is not None]

    def with_keys(self, keys: Sequence[Keys]) -> "Source":
        new = iter(keys)
        return replace(
            self, parts=[each if each.keys is None else each._replace(keys=next(new)) for each in self.parts]
        )

    def has_passed(self, stage: str) -> bool:
        """Whether all its samples are known to have been in healthy steps."""
        return all(part.keys and all(part.loader.has_passed(key, stage) for key in part.keys) for part in self.parts)
