"""Reading and setting every random generator that a training step may draw from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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


def has_cudnn_dropout(model: nn.Module, device: torch.device) -> bool:
    """cuDNN draws an RNN's dropout from a state of its own, which is seeded anew whenever torch's generator is set."""
    recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    return device.type == "cuda" and any(module.dropout and module.training for module in recurrent)


class _SlowState:
    """A generator's state that is slow to read. While nothing draws from it, it is seldom read."""

    def __init__(self, read: Callable[[], Any], mark: Callable[[Any], object]) -> None:
        """`mark` makes states comparable."""
        self.read, self._state, self._mark = read, read(), mark
        self._is_used = False
        self._steps = 0

    def for_step(self) -> Any:
        self._steps += 1
        if self._is_used or self._steps < _STEPS_BETWEEN_LOOKS or self._steps % _STEPS_BETWEEN_LOOKS == 0:
            previous, self._state = self._state, self.read()
            self._is_used = self._is_used or self._mark(previous) != self._mark(self._state)
        return self._state


def _numpy_mark(state: dict[str, Any]) -> object:
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in state["state"].values()]


class Rngs:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        held = (value for module in model.modules() for value in vars(module).values())
        self._held = [value for value in held if isinstance(value, torch.Generator)]
        self._python = _SlowState(random.getstate, tuple)
        self._numpy = _SlowState(partial(np.random.get_state, legacy=False), _numpy_mark)

    def get(self) -> RngState:
        return self._with(self._python.read(), self._numpy.read())

    def get_for_step(self) -> RngState:
        return self._with(self._python.for_step(), self._numpy.for_step())

    def _with(self, python: Any, numpy: Any) -> RngState:
        return RngState(
            python,
            numpy,
            torch.get_rng_state(),
            self._backend and self._backend.get_rng_state(self._device),
            list(map(torch.Generator.get_state, self._held)),
        )

    def set(self, state: RngState) -> None:
        random.setstate(state.python)
        np.random.set_state(state.numpy)
        torch.set_rng_state(state.cpu)
        if self._backend and state.device is not None:
            self._backend.set_rng_state(state.device, self._device)
        for generator, saved in zip(self._held, state.held, strict=False):
            generator.set_state(saved)

    @contextmanager
    def kept(self) -> Iterator[None]:
        state = self.get()
        try:
            yield
        finally:
            self.set(state)

    def seed(self, seed: int) -> None:
        """Start other random draws in torch, such as other dropout masks."""
        torch.default_generator.manual_seed(seed)
        if self._backend:
            self._backend.manual_seed(seed)
