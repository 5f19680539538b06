"""Mistakes that would harm a run in silence. Each is refused before it has changed anything."""

import functools
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.core import wording
from lightning_nanguard.runtime import containers
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.optimizers import parameters_of


def refuse_unsupported(name: str, model: nn.Module, has_deepspeed: bool = False) -> None:
    if has_deepspeed or any(is_a(each, "DeepSpeedEngine") for each in model.modules()):
        raise ValueError(
            f"{name} does not support DeepSpeed, whose engine scales, clips and steps out of its sight. Remove the"
            " guard, or shard with FSDP."
        )
    if any(weight.device.type == "xla" for weight in model.parameters()):
        raise ValueError(f"{name} does not support XLA, whose graph a read of each step's gradients would break.")


def check_arguments(model: nn.Module, optimizer: Optimizer, max_norm: float | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"NanGuard needs a module, got a {type(model).__name__}. For several, pass an `nn.ModuleList`.")
    refuse_unsupported("NanGuard", model)
    if not hasattr(optimizer, "param_groups"):
        raise ValueError(
            f"NanGuard takes one optimizer, got a {type(optimizer).__name__}. For several optimizers, use"
            " `NanGuardCallback` under Lightning's Trainer, or give one optimizer several parameter groups."
        )
    own = set(map(id, model.parameters()))
    if foreign := [list(weight.shape) for weight in parameters_of(optimizer) if id(weight) not in own]:
        raise ValueError(
            f"NanGuard: the optimizer has {wording.count(len(foreign), 'parameter')} that the model does not (of shape"
            f" {wording.listing(foreign)}). Pass all that is trained as the model, such as"
            " `nn.ModuleList([model, criterion, nn.ParameterList([temperature])])`."
        )
    if max_norm is not None and not max_norm > 0:
        raise ValueError(f"NanGuard: `max_norm` should be above 0 or None, got {max_norm!r}")


def check_inputs(inputs: object) -> None:
    """A replay would get the same outputs whatever the weights, and so would never roll back."""
    if any(tensor.grad_fn is not None for tensor in containers.tensors_in(inputs)):
        raise ValueError(
            "An input of `guard.loss` has a `grad_fn`, so part of the forward pass is out of the guard's sight. Pass"
            " the batch, and call the model within: `guard.loss(lambda x, y: criterion(model(x), y), x, y)`."
        )


def require_step(usage: str, model: nn.Module, loss_fn: object) -> None:
    if loss_fn is None and not is_a(model, "LightningModule"):
        raise TypeError(f"A {type(model).__name__} has no `training_step`. Pass the function for the loss: `{usage}`.")


class ScalerWatch(AbstractContextManager["ScalerWatch"]):
    """Until the first step, notices a `GradScaler` at work. The update would take its gradients as they are, scaled."""

    def __init__(self, is_on: bool) -> None:
        self._is_on, self._has_seen, self._original = is_on, False, GradScaler.scale

        @functools.wraps(GradScaler.scale)
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            self._has_seen |= self._is_on and scaler.is_enabled()
            return self._original(scaler, outputs)

        self._wrapper = scale
        if is_on:
            GradScaler.scale = scale  # type: ignore[method-assign,assignment]

    def check(self) -> None:
        if self._has_seen:
            raise RuntimeError(
                "The loss was scaled, but the guard has no scaler. Write `NanGuard(..., scaler=scaler)`."
            )
        if self._is_on:
            self.__exit__()

    def __exit__(self, *details: object) -> None:
        self._is_on = False
        if GradScaler.scale is self._wrapper:
            GradScaler.scale = self._original  # type: ignore[method-assign]
