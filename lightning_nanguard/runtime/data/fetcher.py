"""Fetches and collates as a `DataLoader` does, for any keys. Where that runs the user's code, it lives in a worker."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate, default_convert

from lightning_nanguard.runtime import containers, tensors
from lightning_nanguard.runtime.data import internals, samples

Keys = Sequence[Any]
"""What a sampler yields for one batch. Usually these are indices."""


class Fetcher:
    """It keeps each sample, so that a random transform draws only once for it."""

    def __init__(self, loader: DataLoader[Any], takes_lists: bool) -> None:
        self._dataset: Any = loader.dataset
        self._collate_fn, self._collates = loader.collate_fn, loader.batch_sampler is not None
        self._takes_lists, self._workers = takes_lists, loader.num_workers
        self._set_up = loader.worker_init_fn if loader.num_workers else None
        self._kept: dict[str, Any] = {}

    @property
    def runs_only_torch(self) -> bool:
        return self._collate_fn in (default_collate, default_convert) and _is_plain(self._dataset) and not self._set_up

    def set_up_worker(self) -> None:
        """As the loader sets up its own, which may give the dataset its files, transforms or statistics."""
        if self._workers:
            internals.become_worker(self._dataset, self._workers)
        if self._set_up is not None:
            self._set_up(0)

    def sample(self, key: Any, anew: bool = False) -> Any:
        if anew or repr(key) not in self._kept:
            fetched = self._fetch_all([key])
            is_list_of_one = self._collates and type(fetched) is list and len(fetched) == 1
            self._kept[repr(key)] = fetched[0] if is_list_of_one else fetched
        return self._kept[repr(key)]

    def forget(self, *keys: Any) -> None:
        """Some samples, or all."""
        for name in list(map(repr, keys) if keys else self._kept):
            self._kept.pop(name, None)

    def collate(self, keys: Keys) -> Any:
        inner = self._dataset
        while isinstance(inner, Subset):
            inner = inner.dataset
        if self._takes_lists or (self._collates and getattr(inner, "__getitems__", None)):
            return self._collate_fn(self._fetch_all(keys))
        fetched = [samples.copy(self.sample(key)) for key in keys]
        return self._collate_fn(fetched if self._collates else fetched[0])

    def is_finite(self, key: Any, anew: bool = False) -> bool:
        return not samples.nonfinite_values(self.sample(key, anew))

    def shapes(self, key: Any) -> list[tuple[int, ...]]:
        return samples.shapes(self._fetch_all([key]))

    def ids(self, key: Any) -> samples.Ids:
        return samples.ids_of(self.sample(key))

    def fingerprint(self, key: Any) -> int:
        fingerprint = samples.fingerprint(lambda: self.sample(key, anew=True))
        self.forget(key)
        return fingerprint

    def _fetch_all(self, keys: Keys) -> Any:
        with _rows_kept(self._dataset, () if self.runs_only_torch else keys):
            if not self._collates:
                return samples.copy(self._dataset[list(keys) if self._takes_lists else keys[0]])
            fetch_all = getattr(self._dataset, "__getitems__", None)
            return samples.copy(fetch_all(list(keys)) if fetch_all else [self._dataset[key] for key in keys])


def _is_plain(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_plain(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_plain, dataset.datasets))
    return type(dataset) in (TensorDataset, list, tuple, torch.Tensor, np.ndarray)


@contextmanager
def _rows_kept(dataset: Any, keys: Iterable[Any]) -> Iterator[None]:
    """Undo what fetching does to the stored samples, as `x = self.images[index]; x /= 255` does.

    The next fetch must give the same, and a worker shares a memory map with the training process.
    """
    saved = [(row, samples.copy(row)) for key in keys for row in _stored_rows(dataset, key)]
    try:
        yield
    finally:
        for row, before in saved:
            if isinstance(row, np.ndarray) and row.tobytes() != before.tobytes():
                row[...] = before
            elif isinstance(row, torch.Tensor) and samples.checksum(row) != samples.checksum(before):
                tensors.overwrite(row, before)


def _stored_rows(dataset: Any, key: Any) -> Iterator[Any]:
    if (index := samples.as_index(key)) is None:
        return
    dataset, index, _ = samples.resolve(dataset, index)
    for held in getattr(dataset, "__dict__", {}).values() if isinstance(dataset, Sized) else ():
        is_array = type(held) in (np.ndarray, np.memmap, torch.Tensor) and held.ndim > 0
        if (is_array or type(held) is list) and len(held) == len(dataset):
            yield from (
                leaf for _, leaf in containers.leaves(held[index]) if isinstance(leaf, np.ndarray | torch.Tensor)
            )
