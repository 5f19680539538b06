"""The state that training carries from step to step."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.runtime import fsdp_internals, internals
from lightning_nanguard.runtime.optimizers import Table, drop_gradients, parameters_of, tables
from lightning_nanguard.runtime.rngs import Rngs

_ITEMS_SEARCHED = 100


def named_modules(model: nn.Module, duplicates: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules()`, under the names that they had before FSDP wrapped them."""
    for name, module in model.named_modules(remove_duplicate=not duplicates):
        yield f"{name}.".replace(fsdp_internals.PREFIX, "").removesuffix("."), module


def unregistered_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that the model keeps in a plain dict, list or tuple, as is often done with metrics or a teacher."""
    seen, found = set(model.modules()), dict[str, nn.Module]()
    for prefix, owner in named_modules(model):
        for attribute, value in vars(owner).items():
            for name, held in _modules_in(value, f"{prefix}.{attribute}".lstrip("."), depth=2):
                found |= dict(held.named_modules(memo=seen, prefix=name))
    return found


def _modules_in(value: Any, name: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield name, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _ITEMS_SEARCHED:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, nn.Module | dict | list | tuple) and isinstance(key, str | int):
                yield from _modules_in(item, f"{name}[{key!r}]", depth - 1)


def buffer_slots(model: nn.Module) -> Iterator[tuple[str, MutableMapping[str, Any], str]]:
    """Each buffer's full name, the table that holds it and its key there."""
    for prefix, module in named_modules(model):
        table = internals.buffer_table(module)
        for key in table:
            yield f"{prefix}.{key}".lstrip("."), table, key


def parameter_slots(model: nn.Module, names: Collection[str]) -> Iterator[tuple[str, MutableMapping[str, Any], str]]:
    """The same for the parameters with these names."""
    for prefix, module in named_modules(model) if names else ():
        table = internals.parameter_table(module)
        yield from ((name, table, key) for key in table if (name := f"{prefix}.{key}".lstrip(".")) in names)


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: table[key] for name, table, key in buffer_slots(model) if table[key] is not None}


class LoggedValues:
    """The values that the user's code has logged, and their running means. A plain loop has none."""

    def capture(self) -> None:
        pass

    def restore(self, only_nonfinite: bool = False) -> None:
        pass

    def latest(self) -> dict[str, Tensor]:
        """The values that callbacks monitor."""
        return {}

    def publish(self, values: Mapping[str, Tensor]) -> None:
        """Set some of those."""


class TrainingState:
    """The model, optimizers, schedulers, scaler and weight averages. All but the model may change in mid-run."""

    framework_attributes: frozenset[str] = frozenset(vars(nn.Module()))
    """Those that every module has, or that the training loop keeps on the model."""
    optimizers: Sequence[Optimizer] = ()
    schedulers: Sequence[Any] = ()
    logged = LoggedValues()

    def __init__(self, model: nn.Module, device: torch.device, scaler: object = None, wrapped: Any = None) -> None:
        """`wrapped` is the model within any wrapper, such as DDP's."""
        self.model, self.device = model, device
        self.wrapped: nn.Module = model if wrapped is None else wrapped
        self.scaler = scaler if isinstance(scaler, GradScaler) and scaler.is_enabled() else None
        self._fully_sharded: list[Any] = [part for part in model.modules() if internals.is_a(part, "FSDPModule")]

    def step_schedulers(self, optimizer: Optimizer) -> Sequence[Any]:
        """Those that follow each update of `optimizer`, and so wait for one that is skipped."""
        return self.schedulers

    def averages(self) -> dict[str, Tensor]:
        """The tensors of EMA and SWA."""
        return {}

    def callbacks(self) -> dict[str, Any]:
        """Those whose `state_dict` may hold weights, and then goes back with the model's."""
        return {}

    def communication_memory(self) -> dict[str, dict[Any, Any]]:
        """What gradient compression, such as PowerSGD, carries from step to step."""
        return {
            f"{type(state).__name__}.{name}": getattr(state, name)
            for state in internals.communication_states(self.wrapped)
            for name in ("error_dict", "p_memory_dict", "q_memory_dict")
            if hasattr(state, name)
        }

    def after_skip(self) -> None:
        """Called when a step has been undone."""

    def after_error(self) -> None:
        """Called when a step has been left by an exception, and the run goes on."""

    def after_restore(self) -> None:
        """Called when a snapshot has been put back."""

    def weights(self, more: Sequence[Optimizer] = ()) -> dict[str, Tensor]:
        """The model's parameters in its own order, then any that only an optimizer knows."""
        for module in self._fully_sharded:
            module.reshard()  # A validation pass leaves gathered copies in their place.
        weights: dict[str, Tensor] = {
            name.replace(fsdp_internals.PREFIX, ""): weight for name, weight in self.model.named_parameters()
        }
        known = {id(weight) for weight in weights.values()}
        for index, optimizer in enumerate([*self.optimizers, *more]):
            for position, weight in enumerate(parameters_of(optimizer)):
                if id(weight) not in known:
                    known.add(id(weight))
                    weights[f"optimizer{index}.parameter{position}"] = weight
        return weights

    def rngs(self) -> Rngs:
        return Rngs(self.model, self.device)

    def buffers(self) -> dict[str, Tensor]:
        return named_buffers(self.model)

    def tables(self) -> dict[str, Table]:
        """The state of the optimizers and of gradient compression."""
        found = {name: Table("state", entries) for name, entries in self.communication_memory().items()}
        seen: set[int] = set()
        for index, optimizer in enumerate(self.optimizers):
            found.update(tables(optimizer, f"optimizer{index}", seen))
        return found

    def optimizer_modules(self) -> dict[str, Tensor]:
        """The tensors of the modules that optimizers keep, other than the model's own."""
        found = {
            f"{label}<{type(module).__name__} {index}>.{name}": tensor
            for label, table in self.tables().items()
            for index, module in enumerate(table.modules())
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        own = set(map(id, (*self.weights().values(), *self.buffers().values()))) if found else set()
        return {name: tensor for name, tensor in found.items() if id(tensor) not in own}

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            drop_gradients(optimizer)
