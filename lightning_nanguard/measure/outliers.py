"""Notices a finite gradient that would wreck the run."""

import math

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_nanguard.core.trouble import Outlier, Reading
from lightning_nanguard.runtime import internals, tensors
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.optimizers import parameters_of

_KEEP_SQUARES = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta)


def _limit(optimizer: Optimizer) -> float:
    """A gradient's element above this is sure to overflow the optimizer's sum of squares."""
    if type(optimizer) not in _KEEP_SQUARES:  # A subclass may clip.
        return math.inf
    limits = []
    for group in optimizer.param_groups:
        decay = float(group["betas"][1] if "betas" in group else group.get("alpha", group.get("rho", 0)))
        dtypes = {weight.dtype for weight in group["params"] if weight.is_floating_point() and weight.requires_grad}
        limits += [math.sqrt(torch.finfo(dtype).max) / math.sqrt(1 - decay) for dtype in dtypes if decay < 1]
    return max(limits, default=math.inf)


class OutlierCheck:
    """All ranks call `measure` together, and get the same answer."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._limits: dict[int, float] = {}

    def measure(self, reading: Reading, optimizer: Optimizer, spike_bound: float) -> Outlier | None:
        """The gradients are read again, since their squares may have overflowed, or the step may have clipped them."""
        if (limit := self._limits.get(id(optimizer))) is None:
            limit = self._limits[id(optimizer)] = _limit(optimizer)
        if not reading.grad_norm > min(limit, spike_bound) or self._loop.clips_below(min(limit, spike_bound)):
            return None
        ranks, mine = self._loop.ranks, (0.0, 0.0)
        with self._loop.console.attempt("measure a huge gradient"):
            mine = self._peak_and_norm(reading, optimizer)
        peaks, norms = zip(*ranks.gather(mine), strict=True)
        norm = math.hypot(*norms) if ranks.sharded else max(norms)
        if max(peaks) > limit:
            return Outlier(norm, overflows=type(optimizer).__name__)
        return Outlier(norm) if norm > spike_bound else None

    def _peak_and_norm(self, reading: Reading, optimizer: Optimizer) -> tuple[float, float]:
        peaks, norms, scaler = [0.0], [], self._loop.state.scaler
        gradients = (tensors.values(weight.grad) for weight in parameters_of(optimizer) if weight.grad is not None)
        for chunk in (chunk for gradient in gradients if gradient.numel() for chunk in tensors.chunks(gradient)):
            if peak := chunk.abs().max().item():
                peaks.append(peak)
                norms.append(peak * (chunk / peak).float().norm().item())
        is_scaled = scaler is not None and not internals.is_unscaled(scaler, optimizer)
        unit = reading.scale or 1 if is_scaled else 1
        return max(peaks) / unit, math.hypot(*norms) / unit
