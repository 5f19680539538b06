"""Lets a training step run again without leaving a trace."""

import dataclasses
import inspect
import io
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_nanguard.runtime import internals, source, state, tensors
from lightning_nanguard.runtime.state import TrainingState
from lightning_nanguard.runtime.step_state import Entries

_replaying = ContextVar("replaying", default=False)
_DEPTH = 4
_ITEMS_FOLLOWED = 1000
_ARRAY_BYTES = 1_000_000


def is_replaying() -> bool:
    """Whether the current call of ``training_step`` is the guard's replay of a faulty step.

    The guard undoes what a replay does to the model, its metrics and the RNGs. Use this to shield anything else::

        if not is_replaying():
            database.mark_seen(batch["id"])
    """
    return _replaying.get()


class ModuleContents:
    """What a model's modules hold: attributes, the containers among them, and the tensors in those.

    Containers are copied shallowly at once. A tensor is copied only when an op is about to write to it.
    """

    def __init__(self, model: nn.Module, others: Sequence[object] = ()) -> None:
        """`others` are further objects whose attributes are kept."""
        self.tensors: dict[str, Tensor] = {}
        self.iterator = ""
        """The name of an iterator or a queue among them. What a replay took from it would be lost to the run."""
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._nan_numbers: list[str] = []
        self._generators: list[Callable[[], object]] = []
        self.unregistered = state.unregistered_modules(model)
        for prefix, module in (*state.named_modules(model), *self.unregistered.items()):
            if not type(module).__module__.startswith("torch.distributed.fsdp.fully_sharded"):
                self._keep_attributes(module, prefix, _DEPTH)
        for index, other in enumerate(others):
            self._keep_attributes(other, f"{type(other).__name__}[{index}]", _DEPTH)
        self._by_storage: dict[int, list[Tensor]] = {}
        for tensor in self.tensors.values():
            if (storage := storage_of(tensor)) is not None:
                self._by_storage.setdefault(storage, []).append(tensor)
        self._weights = {id(weight): name for name, weight in model.named_parameters()}
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._data = [(tensor, tensor.data) for tensor in self.tensors.values() if tensors.is_plain(tensor)]

    def _keep_attributes(self, owner: object, prefix: str, depth: int) -> None:
        attributes = vars(owner)
        self._containers[id(attributes)] = (attributes, attributes.copy())
        for key, value in attributes.items():
            if key not in internals.LINKS_TO_OTHERS:
                self._keep(value, f"{prefix}.{key}".lstrip("."), depth)

    def _keep(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, Tensor):
            self.tensors[name] = value
        elif isinstance(value, float) and math.isnan(value):
            self._nan_numbers.append(name)
        elif depth == 0 or id(value) in self._containers:
            return
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers[id(value)] = (value, dict(value) if isinstance(value, dict) else list(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for place, (key, item) in enumerate(islice(items, None if isinstance(value, dict) else _ITEMS_FOLLOWED)):
                self._keep(item, f"{name}[{place if isinstance(key, Tensor) else key!r}]", depth - 1)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _ARRAY_BYTES:
                self._containers[id(value)] = (value, value.copy())
        elif isinstance(value, np.random.Generator):
            self._generators.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, np.random.RandomState):
            self._generators.append(partial(value.set_state, value.get_state(legacy=False)))
        elif type(value) is random.Random:
            self._generators.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, torch.Generator):
            self._generators.append(partial(value.set_state, value.get_state()))
        elif (isinstance(value, Iterator) and not isinstance(value, io.IOBase)) or hasattr(type(value), "get_nowait"):
            self.iterator = self.iterator or name
        elif _is_plain_object(value) and id(vars(value)) not in self._containers:
            self._keep_attributes(value, name, depth - 1)

    def with_nan(self) -> list[Tensor]:
        bad = (self.tensors[name] for name in tensors.find_nonfinite(self.tensors))
        return [tensor for tensor in bad if tensors.is_plain(tensor) and tensors.has_nan(tensor)]

    def written_weights(self) -> list[str]:
        return [self._weights[id(tensor)] for tensor, _ in self._overwritten if id(tensor) in self._weights]

    def attributes_with_nan(self) -> list[str]:
        bad = set(map(id, self.with_nan()))
        names = [name for name, tensor in self.tensors.items() if id(tensor) in bad]
        return [name for name in names if not internals.is_registered(name)] + self._nan_numbers

    def before_write(self, tensor: Tensor) -> None:
        for held in self._by_storage.pop(storage_of(tensor) or 0, ()):
            self._overwritten.append((held, held.detach().clone()))

    def written(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._overwritten]

    def restore(self) -> None:
        for rewind in self._generators:
            rewind()
        for tensor, data in self._data:  # A momentum encoder is often updated by assigning to `.data`.
            if storage_of(tensor) != storage_of(data):
                tensor.data = data
        for tensor, saved in reversed(self._overwritten):
            tensors.overwrite(tensor, saved)
        for container, saved in self._containers.values():
            if isinstance(container, np.ndarray):
                container[...] = saved
            elif not _is_unchanged(container, saved):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _is_unchanged(container: Any, saved: Any) -> bool:
    now, before = (container.values(), saved.values()) if isinstance(container, dict) else (container, saved)
    same_keys = not isinstance(container, dict) or list(container) == list(saved)
    return same_keys and list(map(id, now)) == list(map(id, before))


def _is_plain_object(value: Any) -> bool:
    """An instance of one of the user's own classes, or an optimizer. A library's may belong to another thread."""
    if isinstance(value, nn.Module | type) or not hasattr(value, "__dict__") or inspect.isroutine(value):
        return False
    file = getattr(inspect.getmodule(type(value)), "__file__", None)
    is_users = type(value).__module__ == "__main__" or (file is not None and source.owner(file) == "user")
    return is_users or isinstance(value, SimpleNamespace | Optimizer | LRScheduler) or dataclasses.is_dataclass(value)


def storage_of(tensor: Tensor) -> int | None:
    """What identifies a tensor's memory, which its views share. Sparse tensors and wrappers have none."""
    try:
        return internals.storage_id(internals.local(tensor))
    except (RuntimeError, ValueError):
        return None


@contextmanager
def isolated(training: TrainingState, others: Sequence[object] = ()) -> Iterator[ModuleContents]:
    """Within this, user code may run, and afterwards everything that it could reach through the model is put back."""
    model, weights = training.model, training.weights()  # That reshards, which must come before the copies below.
    with ExitStack() as stack:
        stack.callback(_replaying.reset, _replaying.set(True))
        stack.enter_context(training.rngs().kept())
        module_contents = ModuleContents(model, others)
        # Batch normalization writes to its statistics without the dispatcher knowing.
        tables = map(internals.buffer_table, (*model.modules(), *module_contents.unregistered.values()))
        buffers = Entries([(table, key) for table in tables for key in table])
        buffers.capture()
        stack.callback(buffers.restore)
        stack.callback(module_contents.restore)
        for weight in weights.values():
            stack.callback(_put_back, weight, weight.grad, weight.requires_grad)
            weight.grad = None
        for group in (group for optimizer in training.optimizers for group in optimizer.param_groups):
            stack.callback(group.update, group.copy())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # Nodes are numbered per thread.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        yield module_contents


def _put_back(weight: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    weight.requires_grad_(requires_grad)
    if weight.grad is not gradient:
        weight.grad = gradient
