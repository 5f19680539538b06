"""Reading and setting every random generator that a training step may draw from."""

import pickle
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_STEPS_BETWEEN_LOOKS = 32


@dataclass(slots=True)
class RngState:
    python: Any
    numpy: Any
    cpu: Tensor
    device: Tensor | None
    held: list[Tensor]
    """Of the generators that modules hold."""


class Rngs:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        held = (value for module in model.modules() for value in vars(module).values())
        self._held = [value for value in held if isinstance(value, torch.Generator)]
        self._numpy = np.random.get_state(legacy=False)
        self._numpy_is_used = False
        self._steps = 0

    def get(self) -> RngState:
        return self._with_numpy(np.random.get_state(legacy=False))

    def get_for_step(self) -> RngState:
        """`get`, for every step. NumPy's state is slow to read, so while nothing draws from it, it is seldom read."""
        self._steps += 1
        if self._numpy_is_used or self._steps < _STEPS_BETWEEN_LOOKS or self._steps % _STEPS_BETWEEN_LOOKS == 0:
            previous, self._numpy = self._numpy, np.random.get_state(legacy=False)
            self._numpy_is_used = self._numpy_is_used or pickle.dumps(previous) != pickle.dumps(self._numpy)
        return self._with_numpy(self._numpy)

    def _with_numpy(self, numpy: Any) -> RngState:
        return RngState(
            random.getstate(),
            numpy,
            torch.get_rng_state(),
            self._backend and self._backend.get_rng_state(self._device),
            [generator.get_state() for generator in self._held],
        )

    def set(self, state: RngState) -> None:
        random.setstate(state.python)
        np.random.set_state(state.numpy)
        torch.set_rng_state(state.cpu)
        if self._backend and state.device is not None:
            self._backend.set_rng_state(state.device, self._device)
        for generator, saved in zip(self._held, state.held, strict=False):
            generator.set_state(saved)

    def seed(self, seed: int) -> None:
        """Start other random draws in torch, such as other dropout masks."""
        torch.default_generator.manual_seed(seed)
        if self._backend:
            self._backend.manual_seed(seed)
