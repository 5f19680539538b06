"""Capturing and restoring what a step changes besides the weights: buffers, metrics and logged values."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_nanguard.runtime import internals, state, tensors
from lightning_nanguard.runtime.loop import LoggedValues


class Entries:
    """A restorable copy of some dictionary entries, such as a model's buffers. Its storage is reused.

    Restoring undoes both ways of changing an entry: assigning to it, and editing its tensor or list in place.
    """

    def __init__(self, slots: Sequence[tuple[MutableMapping[str, Any], str]]) -> None:
        self._slots = slots
        self._values: list[Any] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._tensors: list[Tensor] = []
        self._layouts: list[tuple[Any, ...]] = []
        self._copies: list[Tensor] = []
        self._plain = True

    @torch.no_grad()
    def capture(self) -> None:
        self._values = [table.get(key) for table, key in self._slots]
        self._lists = [(value, value.copy()) for value in self._values if type(value) is list]
        self._tensors = [value for value in self._values if isinstance(value, Tensor) and not is_lazy(value)]
        layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in self._tensors]
        if layouts != self._layouts or not self._plain:
            self._layouts = layouts
            self._copies = [tensor.clone() for tensor in self._tensors]
            self._plain = all(type(copy) is Tensor and copy.layout is torch.strided for copy in self._copies)
            groups: dict[Any, list[int]] = {}
            for index, layout in enumerate(layouts):
                groups.setdefault(layout[1:], []).append(index)
            self._groups = list(groups.values())
        elif layouts:
            for group in self._groups:  # One dtype at a time is one kernel on a GPU.
                internals.copy_all([self._copies[i] for i in group], [self._tensors[i] for i in group])

    def restore(self) -> None:
        for (table, key), value in zip(self._slots, self._values, strict=True):
            if table.get(key) is not value:
                table[key] = value
        for items, saved_items in self._lists:
            items[:] = saved_items
        for tensor, saved in zip(self._tensors, self._copies, strict=True):
            tensors.overwrite(tensor, saved)

    def saved(self, position: int) -> Tensor | None:
        """The captured values of the slot at `position`."""
        value = self._values[position]
        return next((copy for tensor, copy in zip(self._tensors, self._copies, strict=True) if tensor is value), None)


class StepState:
    """The buffers, torchmetrics and logged values as they were when a step began."""

    def __init__(self, model: nn.Module, logged: LoggedValues) -> None:
        self._model, self._logged = model, logged
        self._find()

    def _find(self) -> None:
        model = self._model
        self._tables = [internals.buffer_table(module) for module in model.modules()]
        self._size = sum(map(len, self._tables))
        self.slots = list(state.buffer_slots(model))
        self.buffers = Entries([(table, key) for _, table, key in self.slots])
        metrics = [module for module in model.modules() if isinstance(module, Metric)]
        self._metric_slots = [(vars(metric), key) for metric in metrics for key in internals.metric_fields(metric)]
        self._metrics = Entries(self._metric_slots)

    def mark_stale(self) -> None:
        """Look for buffers and metrics anew at the next capture."""
        self._size = -1

    def capture(self) -> None:
        if sum(map(len, self._tables)) != self._size:
            self._find()
        if self.slots:
            self.buffers.capture()
        self.capture_metrics()

    def capture_metrics(self) -> None:
        if self._metric_slots:
            self._metrics.capture()
        self._logged.capture()

    def restore(self) -> None:
        self.buffers.restore()
        self.restore_metrics()

    def restore_metrics(self) -> None:
        self._metrics.restore()
        self._logged.restore()
