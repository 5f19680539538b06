"""Reading and setting every random generator that a training step may draw from."""

import ctypes
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MT19937_BYTES = 625 * 4


@dataclass(slots=True)
class RngState:
    python: Any
    numpy: Any
    cpu: Tensor
    device: Tensor | None
    held: list[Tensor]
    """Of the generators that modules hold."""


class _Exporter:
    """Exports a generator's state only when its memory has changed.

    Most steps never draw from Python's or NumPy's, whose exports would cost a small model a tenth of its step.
    """

    def __init__(self, owner: object, address: int, size: int, export: Callable[[], Any]) -> None:
        self.owner = owner  # This keeps the memory alive.
        self._memory = memoryview((ctypes.c_char * size).from_address(address))
        self._export = export
        self._seen: bytes | None = None
        self._state: Any = None

    def get(self) -> Any:
        if (raw := self._memory.tobytes()) != self._seen:
            self._seen, self._state = raw, self._export()
        return self._state


class Rngs:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        held = (value for module in model.modules() for value in vars(module).values())
        self._held = [value for value in held if isinstance(value, torch.Generator)]
        # In CPython an object's id is its address, and its own fields follow the header that all objects have.
        self._random: Any = random.getstate.__self__  # type: ignore[attr-defined]
        header, size = object.__basicsize__, random.Random.__mro__[1].__basicsize__
        self._python = _Exporter(self._random, id(self._random) + header, size - header, random.getstate)
        self._numpy: _Exporter | None = None

    def get(self) -> RngState:
        version, words, _ = self._python.get()
        return RngState(
            (version, words, self._random.gauss_next),
            self._get_numpy(),
            torch.default_generator.get_state(),
            self._backend and self._backend.get_rng_state(self._device),
            [generator.get_state() for generator in self._held],
        )

    def _get_numpy(self) -> Any:
        source = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if self._numpy is None or source is not self._numpy.owner:
            if not isinstance(source, np.random.MT19937):
                return _export_numpy()
            self._numpy = _Exporter(source, source.ctypes.state_address, _MT19937_BYTES, _export_numpy)
        state = self._numpy.get()
        return _export_numpy() if state["has_gauss"] else state  # A spare normal is used up without a draw.

    def set(self, state: RngState) -> None:
        random.setstate(state.python)
        np.random.set_state(state.numpy)
        torch.default_generator.set_state(state.cpu)
        if self._backend and state.device is not None:
            self._backend.set_rng_state(state.device, self._device)
        for generator, saved in zip(self._held, state.held, strict=False):
            generator.set_state(saved)

    def seed(self, seed: int) -> None:
        """Start other random draws in torch, such as other dropout masks."""
        torch.default_generator.manual_seed(seed)
        if self._backend:
            self._backend.manual_seed(seed)


def _export_numpy() -> Any:
    return np.random.get_state(legacy=False)
