"""Which samples a batch was made of, and how to make another from the same loader."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_nanguard.core.samples import BadSample
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.data.isolation import Isolation, rows_kept

Keys = Sequence[Any]
"""What a sampler yields for one batch. Usually these are indices."""

_GOOD_BATCHES_KEPT = 8
_MAX_TRACKED = 10**8


class Loader:
    """Fetches and collates as a `DataLoader` does, but in this process and for any keys."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.collate_fn, self.batch_size = loader.collate_fn, loader.batch_size
        self.collates = loader.batch_sampler is not None
        """Whether it puts samples together. If not, the dataset gives whole batches."""
        self.has_keys = not isinstance(self.dataset, IterableDataset) and getattr(loader, "in_order", True)
        self.mixes = loader.batch_size is not None or not self.collates
        """Whether any samples can share a batch. A batch sampler may be there to keep some apart."""
        self.good: deque[Keys] = deque(maxlen=_GOOD_BATCHES_KEPT)
        """The keys of the latest healthy batches."""
        self.has_workers = loader.num_workers > 0
        self.most_ahead = loader.num_workers * (loader.prefetch_factor or 0)
        """How many batches the sampler may be ahead by."""
        self._takes_lists = self._pads = False
        self._has_passed: dict[str, Any] = {}
        self._isolation: Isolation | None = None
        self._is_unchanged: dict[tuple[int | None, int | None], bool] = {}

    def begin_pass(self) -> None:
        """A dataset may put other samples behind its indices in each epoch."""
        self._is_unchanged, self._isolation = {}, None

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
    def _fetches_whole_batches(self) -> bool:
        inner = self.dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        return self._takes_lists or (self.collates and bool(getattr(inner, "__getitems__", None)))

    def _fetch_all(self, keys: Keys) -> Any:
        with rows_kept(self.dataset, keys):
            if not self.collates:
                return samples.copy(self.dataset[self.as_drawn(keys)])
            fetch_all = getattr(self.dataset, "__getitems__", None)
            return samples.copy(fetch_all(list(keys)) if fetch_all else [self.dataset[key] for key in keys])

    def fetch(self, key: Any) -> Any:
        fetched = self._fetch_all([key])
        return fetched[0] if self.collates and type(fetched) is list and len(fetched) == 1 else fetched

    def collate(self, keys: Keys, fetch: Callable[[Any], Any]) -> Any:
        """`fetch` stands in for the method of that name, so that a caller can keep what it has fetched."""
        if self._fetches_whole_batches:
            return self.collate_fn(self._fetch_all(keys))
        fetched = [samples.copy(fetch(key)) for key in keys]
        return self.collate_fn(fetched if self.collates else fetched[0])

    def mark_good(self, keys: Keys, stage: str) -> None:
        self.good.append(keys)
        if stage not in self._has_passed:
            size = len(self.dataset) if isinstance(self.dataset, Sized) else 0
            self._has_passed[stage] = np.zeros(size if size <= _MAX_TRACKED else 0, dtype=bool)
        if keys and type(keys[0]) is int:
            with suppress(IndexError, ValueError):
                self._has_passed[stage][keys] = True

    def has_passed(self, key: Any, stage: str) -> bool:
        """Whether a sample is known to have been in a healthy step."""
        passed = self._has_passed.get(stage, ())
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

    def recognize(self, key: Any, known: Mapping[Hashable, BadSample]) -> BadSample | None:
        """What is known about a key, if it still leads to the same sample. A resumed run may have other data."""
        if (index := samples.as_index(key)) is None or (sample := known.get(index)) is None:
            return None
        if self.describe(index) != (sample.origin, sample.dataset_size):
            return None
        if sample.checksum is not None and (index, sample.checksum) not in self._is_unchanged:
            self._is_unchanged[index, sample.checksum] = False
            with self._isolated():
                fetch = partial(self.fetch, key)
                is_same = sample.checksum == samples.checksum(fetch()) or sample.checksum == samples.fingerprint(fetch)
            self._is_unchanged[index, sample.checksum] = is_same
        return sample if self._is_unchanged.get((index, sample.checksum), True) else None

    def _isolated(self) -> AbstractContextManager[None]:
        self._isolation = self._isolation or Isolation([self.dataset], self.has_workers)
        return self._isolation.entered()

    def note_checked(self, sample: BadSample) -> None:
        """Its checksum has just been taken from this loader's dataset."""
        self._is_unchanged[sample.index, sample.checksum] = True

    def without_known(self, keys: Keys, known: Mapping[Hashable, BadSample]) -> tuple[Keys, tuple[int, ...]]:
        """The keys with others in place of the bad samples, and the indices that were taken out."""
        found = ((place, self.recognize(key, known)) for place, key in enumerate(keys))
        bad = [place for place, sample in found if sample is not None and sample.is_fatal and sample.is_replaceable]
        if not bad or (swapped := substitute(keys, bad, self.spares(keys, known))) is None:
            return keys, ()
        if not self._fit_together(keys, swapped, bad):
            swapped = substitute(keys, bad, iter(())) or swapped
        return swapped, tuple(int(keys[place]) for place in bad)

    def _fit_together(self, keys: Keys, swapped: Keys, places: Sequence[int]) -> bool:
        """A loader may keep to one shape in each batch by the mere order of its data, and then cannot pad."""
        others = [key for place, key in enumerate(keys) if place not in places]
        if self._pads or not others or not self.collates:
            return True
        with self._isolated():
            usual = samples.shapes(self.fetch(others[0]))
            if all(samples.shapes(self.fetch(swapped[place])) == usual for place in places):
                return True
            self._pads = any(samples.shapes(self.fetch(key)) != usual for key in others[1:])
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
    assemble: Callable[[Sequence[Any]], Any]
    """Makes what the step would get from a collated batch for each of `known_parts`. It runs the transfer hooks."""
    datamodule: Any = None
    """It may have such hooks too."""
    was_edited: bool = False
    """Whether a hook changed the batch after its transfer, which `assemble` does not repeat."""

    @property
    def known_parts(self) -> list[Part]:
        return [part for part in self.parts if part.keys is not None]

    def with_keys(self, keys: Sequence[Keys]) -> "Source":
        new = iter(keys)
        return replace(
            self, parts=[each if each.keys is None else each._replace(keys=next(new)) for each in self.parts]
        )

    def mark_good(self, stage: str) -> None:
        for part in self.parts:
            if part.keys is not None:
                part.loader.mark_good(part.keys, stage)
