"""Lets a dataset and a collate function run out of turn without leaving a trace."""

import functools
import inspect
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_nanguard.runtime import containers, source, tensors
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.rngs import Rngs

_ITEMS_FOLLOWED = 200
_OBJECTS_VISITED = 5000
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CACHES = (dict, list, OrderedDict, defaultdict)
_PLAIN_DATA = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic)


class Isolation:
    """Puts back the global RNGs and those that `roots` lead to.

    With `is_template`, workers do the fetching, each in a copy of the dataset. Then the attributes of the user's
    objects are put back too, since workers must not inherit a file that a first fetch opens. Without, they are left
    alone: a dataset that is in use may have closed what they held.
    """

    def __init__(self, roots: Iterable[Any], is_template: bool) -> None:
        reached = _reachable(roots)
        self._global = Rngs(nn.Identity(), torch.device("cpu"))
        self._generators = [value for value in reached if isinstance(value, _GENERATORS)]
        self._objects = [value for value in reached if is_template and _is_users(value)]

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._global.set, self._global.get())
            for generator in self._generators:
                _restore_later(generator, stack)
            for attributes in (each.__dict__ for each in self._objects):
                stack.callback(_put_back, attributes, attributes.copy())
                for cache in (value for value in attributes.values() if type(value) in _CACHES and not value):
                    stack.callback(cache.clear)
            stack.enter_context(np.errstate(all="ignore"))
            yield


def _restore_later(generator: Any, stack: ExitStack) -> None:
    if isinstance(generator, np.random.Generator):
        stack.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    elif not isinstance(generator, random.Random):
        stack.callback(generator.set_state, generator.get_state())
    elif not isinstance(generator, random.SystemRandom):
        stack.callback(generator.setstate, generator.getstate())


def _put_back(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)


@contextmanager
def rows_kept(dataset: Any, keys: Iterable[Any]) -> Iterator[None]:
    """Undo what fetching does to the stored samples, as `x = self.images[index]; x /= 255` does."""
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


def _is_users(value: Any) -> bool:
    """A library's object may belong to another thread, unless it is a dataset."""
    is_object = hasattr(value, "__dict__") and not isinstance(value, type)
    return is_object and (isinstance(value, Dataset) or _is_users_class(type(value)))


def _is_users_class(kind: type) -> bool:
    file = getattr(inspect.getmodule(kind), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and source.owner(file) == "user")


def _reachable(roots: Iterable[Any]) -> list[Any]:
    """Nearest first, so that the limit on their number cuts off a dataset's data and not its transforms."""
    seen: dict[int, Any] = {}
    waiting = deque(roots)
    while waiting and len(seen) < _OBJECTS_VISITED:
        value = waiting.popleft()
        if id(value) in seen or isinstance(value, (*_PLAIN_DATA, DataLoader)) or is_a(value, "Trainer"):
            continue
        seen[id(value)] = value
        waiting.extend(_neighbours(value))
    return list(seen.values())


def _neighbours(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return list(islice(dict.values(value), _ITEMS_FOLLOWED))
    if type(value) in (list, tuple):
        return list(value[:_ITEMS_FOLLOWED])
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        return _used_by(value) if source.owner(value.__code__.co_filename) == "user" else []
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if _is_users_class(value) else []
    return [] if inspect.ismodule(value) else [*containers.attributes(value).values(), type(value)]


def _used_by(function: Any) -> list[Any]:
    """Its defaults, and the enclosed and global variables that it names."""
    codes, used = [function.__code__], [function.__defaults__, function.__kwdefaults__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        used += map(function.__globals__.get, code.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            used.append(cell.cell_contents)
    return used
