"""Looks through the wrappers of torch, Fabric and Accelerate. `tests/adapters/plain/test_wrappers.py` runs each."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_nanguard.runtime import containers
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.patching import Wrapper, patch
from lightning_nanguard.runtime.precision import AUTOCAST_DTYPES

_INNER_MODULES = {
    "_FabricModule": "_forward_module",
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
}


def layers(model: nn.Module) -> list[nn.Module]:
    """Each wrapper from the outside in, and last the model itself."""
    inner = next((name for kind, name in _INNER_MODULES.items() if is_a(model, kind)), None)
    return [model, *([] if inner is None else layers(getattr(model, inner)))]


def plain_optimizer(optimizer: Any) -> Optimizer:
    is_wrapper = is_a(optimizer, "_FabricOptimizer") or is_a(optimizer, "AcceleratedOptimizer")
    return plain_optimizer(optimizer.optimizer) if is_wrapper else optimizer


def own_scaler(optimizer: Any) -> Any:
    """The one that a wrapped optimizer steps by itself, if any."""
    if is_a(optimizer, "_FabricOptimizer"):
        return getattr(optimizer._strategy.precision, "scaler", None)
    return optimizer.scaler if is_a(optimizer, "AcceleratedOptimizer") else None


def plain_loader(loader: Any) -> Any:
    """Accelerate's dispatcher is left as it is, since rank 0 fetches for all."""
    if is_a(loader, "tqdm"):
        return plain_loader(loader.iterable)
    if is_a(loader, "_FabricDataLoader"):
        return loader._dataloader
    return loader.base_dataloader if is_a(loader, "DataLoaderShard") else loader


def allow_backward(stack: ExitStack) -> None:
    """Under mixed precision Fabric's module raises in any backward pass that `fabric.backward` did not start."""
    for namespace in ("lightning.fabric", "lightning_fabric"):
        if (wrappers := sys.modules.get(f"{namespace}.wrappers")) is not None:
            stack.callback(setattr, wrappers, "_in_fabric_backward", wrappers._in_fabric_backward)
            vars(wrappers)["_in_fabric_backward"] = True


def pass_by_ddp(stack: ExitStack, ddp: Any) -> None:
    """Its forward would communicate, and wait for a backward pass."""

    def forward(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        if ddp.device_ids:
            args, kwargs = containers.map_tensors((args, kwargs), lambda tensor: tensor.to(ddp.device))
        return ddp.module(*args, **kwargs)

    patch(stack, ddp, forward, "forward")


def autocast_dtype(module: Any) -> torch.dtype | None:
    """Fabric and Accelerate turn autocast on within the model's forward."""
    name = getattr(module._strategy.precision, "precision", "") if is_a(module, "_FabricModule") else ""
    if "_original_forward" in vars(module) and "accelerate" in sys.modules:
        name = sys.modules["accelerate"].state.AcceleratorState().mixed_precision
    return AUTOCAST_DTYPES.get(name)


def pass_by_autocast(stack: ExitStack, module: Any) -> None:
    inner = module._forward_module if is_a(module, "_FabricModule") else vars(module).get("_original_forward")
    if inner is not None:
        patch(stack, module, lambda original, *args, **kwargs: inner(*args, **kwargs), "forward")
