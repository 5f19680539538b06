"""Measures a gradient exactly, once its norm has raised a suspicion."""

import math

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_nanguard.core.trouble import Gradient
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.optimizers import parameters_of
from lightning_nanguard.runtime.ranks import Ranks

_KEEP_SQUARES = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta)


def limit(optimizer: Optimizer) -> float:
    """A gradient's element above this is sure to overflow the optimizer's sum of squares."""
    if type(optimizer) not in _KEEP_SQUARES:  # A subclass may clip.
        return math.inf
    limits = []
    for group in optimizer.param_groups:
        decay = float(group["betas"][1] if "betas" in group else group.get("alpha", group.get("rho", 0)))
        dtypes = {weight.dtype for weight in group["params"] if weight.is_floating_point() and weight.requires_grad}
        limits += [math.sqrt(torch.finfo(dtype).max) / math.sqrt(1 - decay) for dtype in dtypes if decay < 1]
    return max(limits, default=math.inf)


def peak_and_norm(optimizer: Optimizer) -> tuple[float, float]:
    """Of this rank's gradients, without squares that could overflow. The norm is NaN if they are not finite."""
    peaks, norms = [0.0], []
    gradients = (tensors.values(weight.grad) for weight in parameters_of(optimizer) if weight.grad is not None)
    for chunk in (chunk for gradient in gradients if gradient.numel() for chunk in tensors.chunks(gradient)):
        if peak := chunk.abs().max().item():
            peaks.append(peak)
            norms.append(peak * (chunk / peak).float().norm().item())
    return max(peaks), math.hypot(*norms)


def of_all_ranks(mine: tuple[float, float], unit: float, optimizer: Optimizer, ranks: Ranks) -> Gradient:
    """`unit` is the loss scale that `mine` still holds."""
    peaks, norms = zip(*ranks.gather(mine), strict=True)
    norm = math.hypot(*norms) / math.sqrt(1 if ranks.sharded else len(norms))
    return Gradient(norm / unit, type(optimizer).__name__ if max(peaks) / unit > limit(optimizer) else "")
