"""Capturing and restoring what a step changes besides the weights: buffers, attributes, metrics and logged values."""

import operator
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_nanguard.core.console import Console
from lightning_nanguard.runtime import containers, internals, state, tensors
from lightning_nanguard.runtime.attributes import Attributes
from lightning_nanguard.runtime.state import LoggedValues, TrainingState
from lightning_nanguard.runtime.written_weights import WrittenWeights

MAY_LEAVE_A_TRACE = "A skipped step may leave a trace in them."
_LOOKING = ("look for weights that the step writes to", MAY_LEAVE_A_TRACE)
_layout = operator.attrgetter("shape", "dtype", "device")


class Entries:
    """A restorable copy of some dictionary entries, such as a model's buffers. Its storage is reused.

    Restoring undoes both ways of changing an entry: assigning to it, and editing its tensor or list in place.
    """

    def __init__(self, slots: Sequence[tuple[MutableMapping[str, Any], str]]) -> None:
        self.slots = slots
        self._getters, self._keys = [table.get for table, _ in slots], [key for _, key in slots]
        self._values: list[Any] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._tensors: list[Tensor] = []
        self._layouts: list[tuple[Any, ...]] = []
        self._copies: list[Tensor] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] | None = None
        """The copies and their sources by dtype and device, if all of them are plain."""

    def present(self) -> list[Any]:
        return list(map(operator.call, self._getters, self._keys))

    def capture(self) -> None:
        """While the same tensors are edited in place, as is usual, its work in Python does not grow with them."""
        before, self._values = self._values, self.present()
        is_same = self._groups is not None and all(map(operator.is_, before, self._values))
        if not (is_same and self._layouts == list(map(_layout, self._tensors))):
            self._plan()
        if self._lists:
            self._lists = [(items, items.copy()) for items, _ in self._lists]
        with torch.no_grad():
            for copies, sources in self._groups or ():  # One dtype at a time is one kernel on a GPU.
                internals.copy_all(copies, sources)

    def _plan(self) -> None:
        self._lists = [(value, []) for value in self._values if type(value) is list]
        self._tensors = [value for value in self._values if isinstance(value, Tensor) and not is_lazy(value)]
        are_plain = all(map(_is_ordinary, self._tensors)) and not any(map(is_lazy, self._values))
        layouts = list(map(_layout, self._tensors)) if are_plain else []
        if layouts != self._layouts or not layouts:
            self._layouts, self._copies = layouts, [tensor.detach().clone() for tensor in self._tensors]
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        for layout, copy, tensor in zip(layouts, self._copies, self._tensors, strict=False):
            copies, sources = groups.setdefault(layout[1:], ([], []))
            copies.append(copy)
            sources.append(tensor)
        self._groups = list(groups.values()) if are_plain else None

    def restore(self) -> None:
        for (table, key), value in zip(self.slots, self._values, strict=True):
            if table.get(key) is not value:
                table[key] = value
        for items, saved_items in self._lists:
            items[:] = saved_items
        for tensor, saved in zip(self._tensors, self._copies, strict=True):
            tensors.overwrite(tensor, saved)

    def turned_nonfinite(self) -> bool:
        def count(values: Any) -> int:
            return len(tensors.find_nonfinite(dict(enumerate(containers.tensors_in(values)))))

        grown = [items[len(saved) :] for items, saved in self._lists]
        now = [value for table, key in self.slots if isinstance(value := table.get(key), Tensor)]
        return count([now, grown]) > count(self._copies)

    def restore_one(self, position: int) -> None:
        (table, key), saved = self.slots[position], self.saved(position)
        if saved is not None:
            table[key] = self._values[position]
            tensors.overwrite(table[key], saved)

    def saved(self, position: int) -> Tensor | None:
        """The captured values of the slot at `position`."""
        value = self._values[position]
        return next((copy for tensor, copy in zip(self._tensors, self._copies, strict=True) if tensor is value), None)


def _is_ordinary(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return is_dense and (tensor.dtype in tensors.DTYPE_NAMES or not tensor.is_floating_point())


class StepState:
    """The buffers, attributes, torchmetrics and logged values as a step found them, and the memory of PowerSGD.

    An untrained parameter that the step writes to counts as a buffer.
    """

    def __init__(self, training: TrainingState, console: Console, validation: LoggedValues | None = None) -> None:
        """Given the values that a `validation` logs, it is for that loop's steps."""
        self.written, self.attributes = WrittenWeights(training), Attributes(training)
        self.written.is_looking = validation is None
        self._training, self._logged, self._console = training, validation or training.logged, console
        self._memory: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._find()

    def _find(self) -> None:
        model = self._training.model
        self.attributes.refresh()
        self._tables = [internals.buffer_table(module) for module in model.modules()]
        self._size = sum(map(len, self._tables))
        self.has_buffers = self._size > 0
        """Ranks agree on this, though they may have seen the step write to different parameters."""
        self.slots = [*state.buffer_slots(model), *state.parameter_slots(model, self.written.names)]
        self.buffers = Entries([(table, key) for _, table, key in self.slots])
        unregistered = state.unregistered_modules(model).values()
        self._metric_modules = [each for each in (*model.modules(), *unregistered) if isinstance(each, Metric)]
        self._metrics = [
            Entries([(vars(each), key) for key in internals.metric_fields(each)]) for each in self._metric_modules
        ]
        if slots := [(table, key) for table in map(internals.buffer_table, unregistered) for key in table]:
            self._metrics.append(Entries(slots))  # Like a metric's state, these are put back but not judged.
        self._lazy: list[Any] = list(filter(_has_lazy_statistics, model.modules()))
        self._memory_tables = self._training.communication_memory()

    def mark_stale(self) -> None:
        """Look for buffers and metrics anew at the next capture."""
        self._size = -1

    def look_for_writes(self) -> None:
        """Call this after a backward pass, ahead of any update."""
        with self._console.attempt(*_LOOKING):
            if self.written.after_backward():
                self.mark_stale()

    def capture(self) -> None:
        if sum(map(len, self._tables)) != self._size:
            self._find()
        if self._lazy:
            self._lazy = list(filter(_has_lazy_statistics, self._lazy))
        if self.written.is_looking:
            with self._console.attempt(*_LOOKING):
                self.written.before_step()
        try:
            self.attributes.capture()
        except Exception as error:
            self._console.failed("copy the modules' attributes", error, MAY_LEAVE_A_TRACE)
        try:
            if self.slots:
                self.buffers.capture()
            if self._memory_tables:
                self._memory = [(table, _copy_memory(name, table)) for name, table in self._memory_tables.items()]
            self.capture_metrics()
        except Exception as error:
            self._console.failed("copy the buffers and metrics", error, MAY_LEAVE_A_TRACE)
            self.slots, self.buffers, self._metrics, self._memory_tables = [], Entries([]), [], {}

    def capture_metrics(self) -> None:
        for metric in self._metrics:
            metric.capture()
        self._logged.capture()

    def restore(self) -> None:
        with self._console.attempt("put back the modules' attributes", MAY_LEAVE_A_TRACE):
            self.attributes.restore()
        with self._console.attempt("put back the buffers", MAY_LEAVE_A_TRACE):
            self.buffers.restore()
            for layer in self._lazy:
                if not _has_lazy_statistics(layer):  # The step made them, so there is no copy.
                    layer.reset_running_stats()
        self.restore_communication_memory()
        self.restore_metrics()

    def put_back_buffers(self, names: Collection[str]) -> list[str]:
        """Restore those of them that hold NaN and are no layer's statistics, and return their names."""
        modules, done = dict(state.named_modules(self._training.model)) if names else {}, []
        for position, (name, table, key) in enumerate(self.slots):
            is_own = name in names and not internals.is_normalization(modules[name.rpartition(".")[0]])
            if is_own and tensors.has_nan(table[key]) and self.buffers.saved(position) is not None:
                self.buffers.restore_one(position)
                done.append(name)
        return done

    def restore_communication_memory(self) -> None:
        for table, saved in self._memory:
            table.clear()
            table.update(saved)

    def restore_metrics(self, only_nonfinite: bool = False) -> None:
        with self._console.attempt("put back the metrics", MAY_LEAVE_A_TRACE):
            for metric in self._metrics:
                if not only_nonfinite or metric.turned_nonfinite():
                    metric.restore()
            self._logged.restore(only_nonfinite)

    @contextmanager
    def keeping_list_lengths(self) -> Iterator[None]:
        """A metric's list that has to be as long as the other ranks' gets empty items for those that it loses here."""
        lists = [(each, name) for each in self._metric_modules for name in internals.lists_gathered_by_item(each)]
        full = [getattr(*each).copy() for each in lists]
        yield
        with self._console.attempt("keep a metric in step with the other ranks"):
            for items, before in zip(starmap(getattr, lists), full, strict=True):
                items += [item[:0] for item in before[len(items) :]]

    @contextmanager
    def as_before(self) -> Iterator[None]:
        """Within this, the buffers, metrics and attributes are as the step found them."""
        with self.attributes.set_aside(everything=False), ExitStack() as stack:
            self.attributes.restore()
            for entries in (self.buffers, *self._metrics):
                (present := Entries(entries.slots)).capture()
                stack.callback(present.restore)
                entries.restore()
            yield


def _has_lazy_statistics(module: Any) -> bool:
    return internals.is_normalization(module) and is_lazy(module.running_mean)


def _copy_memory(name: str, table: dict[Any, Any]) -> dict[Any, Any]:
    """PowerSGD's errors are as large as the gradients, but it replaces them and never edits them."""
    return table.copy() if name.endswith("error_dict") else containers.map_tensors(table, torch.clone)
