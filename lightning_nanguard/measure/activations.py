"""Hooks that measure every module's output, and that output's gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_nanguard.core.console import Console
from lightning_nanguard.measure.scan import to_host
from lightning_nanguard.runtime import containers, internals, state, tensors
from lightning_nanguard.runtime.layer_values import FIELDS, LayerValues


def observable_modules(model: nn.Module) -> tuple[dict[str, nn.Module], list[str]]:
    """The modules that can be hooked, and the compiled ones, where a hook would be ignored or compiled in for good."""
    modules: dict[str, nn.Module] = {}
    compiled: list[str] = []
    for name, module in state.named_modules(model):
        if any(not outer or name.startswith(f"{outer}.") for outer in compiled):
            continue
        if internals.is_compiled(module):
            compiled.append(name)
        elif name and not isinstance(module, torch.jit.ScriptModule):
            modules.setdefault(name, module)
    return modules, compiled


def _measure_chunk(chunk: Tensor) -> Tensor:
    """The largest finite magnitude, and how many values are not finite and how many have underflowed."""
    magnitudes = chunk.abs()
    finite = torch.count_nonzero(magnitudes < math.inf)
    small = torch.count_nonzero(magnitudes < torch.finfo(chunk.dtype).tiny)
    underflowed = small - chunk.numel() + torch.count_nonzero(magnitudes)
    peak = magnitudes.nan_to_num_(0, 0).amax().float()
    return torch.stack([peak, (chunk.numel() - finite).float(), underflowed.float()])


class Probe:
    """Hooks that stay for one batch. They leave their results on the device until `finish`."""

    def __init__(self, modules: dict[str, nn.Module], is_muted: Callable[[], bool], console: Console) -> None:
        self._console = console
        self._names = list(modules)
        self._is_muted = is_muted
        self._found: list[tuple[str, int, torch.dtype, int, Tensor]] = []
        self._handles: list[RemovableHandle] = [
            module.register_forward_hook(partial(self._after_forward, name)) for name, module in modules.items()
        ]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model takes the hooks along, and nobody would ever remove those. So they are muted."""
        return {"_is_muted": partial(bool, True)}

    @torch.compiler.disable
    def _after_forward(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        # Only the first tensor: what follows it is often a mask or a cache.
        main = next((tensor for tensor in containers.tensors_in(output) if tensors.is_float(tensor)), None)
        if main is not None and not self._is_muted():
            self._measure(name, 0, main)
            if main.requires_grad:
                self._handles.append(main.register_hook(partial(self._measure, name, 1)))

    def _measure(self, name: str, side: int, tensor: Tensor | None) -> None:
        with self._console.attempt("measure a layer's values", "That layer is left out."):
            if tensor is None or not (numbers := tensors.values(tensor)).numel():
                return
            by_chunk = torch.stack([_measure_chunk(chunk) for chunk in tensors.chunks(numbers)])
            found = torch.cat([by_chunk[:, :1].amax(0), by_chunk[:, 1:].sum(0)])
            self._found.append((name, side, numbers.dtype, numbers.numel(), found))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def finish(self, step: int) -> LayerValues:
        self.remove()
        dtypes = {name: dtype for name, _, dtype, _, _ in reversed(self._found)}
        places = {name: place for place, name in enumerate(name for name in self._names if name in dtypes)}
        values = np.full((len(places), 2, len(FIELDS)), np.nan)
        measured = to_host([numbers for *_, numbers in self._found])
        for (name, side, dtype, size, _), (peak, nonfinite, underflowed) in zip(self._found, measured, strict=True):
            row = values[places[name], side]  # A module that was called several times keeps its worst.
            row[:3] = np.fmax(row[:3], [peak, nonfinite / size, underflowed / size])
            row[3] = np.fmin(row[3], torch.finfo(dtype).max / peak if peak else math.inf)
        return LayerValues(step, list(places), [dtypes[name] for name in places], values)
