"""Capturing and restoring what a step changes besides the weights: buffers, metrics and logged values."""

from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_nanguard.runtime import compat, tensors


def named_modules(model: nn.Module, duplicates: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules()`, under the names that they had before FSDP wrapped them."""
    for name, module in model.named_modules(remove_duplicate=not duplicates):
        yield f"{name}.".replace(compat.FSDP_PREFIX, "").removesuffix("."), module


def named_weights(trainer: Trainer, more: Sequence[Optimizer] = ()) -> dict[str, Tensor]:
    """The model's parameters in its own order, then any that only an optimizer knows."""
    if compat.is_a(trainer.strategy, "ModelParallelStrategy"):
        for module in trainer.lightning_module.modules():
            if compat.is_a(module, "FSDPModule"):
                module.reshard()  # type: ignore[operator]  # A validation pass leaves gathered copies in their place.
    weights: dict[str, Tensor] = {
        name.replace(compat.FSDP_PREFIX, ""): weight for name, weight in trainer.lightning_module.named_parameters()
    }
    known = {id(weight) for weight in weights.values()}
    for index, optimizer in enumerate([*trainer.optimizers, *more]):
        for position, weight in enumerate(weight for group in optimizer.param_groups for weight in group["params"]):
            if id(weight) not in known:
                known.add(id(weight))
                weights[f"optimizer{index}.parameter{position}"] = weight
    return weights


def named_buffers(model: nn.Module) -> Iterator[tuple[str, MutableMapping[str, Any], str]]:
    """Each buffer's full name, the table that holds it and its key there."""
    for prefix, module in named_modules(model):
        table = compat.buffer_table(module)
        for key in table:
            yield f"{prefix}.{key}".lstrip("."), table, key


def buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: table[key] for name, table, key in named_buffers(model) if table[key] is not None}


def averages(trainer: Trainer) -> dict[str, Tensor]:
    """The tensors of Lightning's EMA and SWA callbacks."""
    return {
        f"{type(callback).__name__}[{index}].{name}": tensor
        for index, callback in enumerate(compat.averaging_callbacks(trainer))
        for name, tensor in compat.averaged_tensors(callback).items()
    }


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
                compat.copy_all([self._copies[i] for i in group], [self._tensors[i] for i in group])

    def restore(self) -> None:
        for (table, key), value in zip(self._slots, self._values, strict=True):
            if table.get(key) is not value:
                table[key] = value
        for items, saved_items in self._lists:
            items[:] = saved_items
        for tensor, saved in zip(self._tensors, self._copies, strict=True):
            overwrite(tensor, saved)

    def saved(self, position: int) -> Tensor | None:
        """The captured values of the slot at `position`."""
        value = self._values[position]
        return next((copy for tensor, copy in zip(self._tensors, self._copies, strict=True) if tensor is value), None)


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Give `tensor` the values of `saved` behind autograd's back, even if it was resized or expanded."""
    target, saved = compat.local(tensor), compat.local(saved)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.layout is not torch.strided:
            target.copy_(saved)
        elif target.shape != saved.shape:
            target.data = saved.to(target.device, copy=True)
        else:
            once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
            target.data[once].copy_(saved[once])


@contextmanager
def holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    """Let a tensor hold other values, of any dtype, for a while."""
    original, tensor.data = tensor.data, values
    try:
        yield
    finally:
        tensor.data = original


class StepState:
    """The buffers, torchmetrics and logged values as they were when a step began."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._results = compat.logged_results(trainer)
        self._logged: list[tuple[str, Any, Any]] = []
        self._callback_metrics: dict[str, Tensor] = {}
        self._find()

    def _find(self) -> None:
        model = self._trainer.lightning_module
        self._tables = [compat.buffer_table(module) for module in model.modules()]
        self._size = sum(map(len, self._tables))
        self.slots = list(named_buffers(model))
        self.buffers = Entries([(table, key) for _, table, key in self.slots])
        metrics = [module for module in model.modules() if isinstance(module, Metric)]
        self._metric_slots = [(vars(metric), key) for metric in metrics for key in compat.metric_fields(metric)]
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
        self._logged = [(key, result, compat.result_state(result)) for key, result in self._results.items()]
        self._callback_metrics = compat.callback_metrics(self._trainer).copy()

    def restore(self) -> None:
        self.buffers.restore()
        self.restore_metrics()

    def restore_metrics(self) -> None:
        self._metrics.restore()
        self._results.clear()
        for key, result, attributes in self._logged:
            compat.rewind_result(result, attributes)
            self._results[key] = result
        current = compat.callback_metrics(self._trainer)
        for name in tensors.find_nonfinite({k: v for k, v in current.items() if isinstance(v, Tensor)}):
            if name in self._callback_metrics:
                current[name] = self._callback_metrics[name]
            else:
                del current[name]
