"""Copies to the host that run beside the device's other work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class SideStream:
    """On a device without streams, each copy takes its turn."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        has_streams = device.type != "cpu" and hasattr(self._backend, "Stream")
        self._stream = self._backend.Stream(device) if has_streams else None
        self._sources: list[Tensor] = []
        """Held, so that their memory is not reused while it is being read."""

    @property
    def is_busy(self) -> bool:
        return bool(self._sources)

    @contextmanager
    def reading(self, source: object) -> Iterator[None]:
        """Within this, copy `source`. Nothing may write to it, or read the copy, until `wait` has returned."""
        if self._stream is None or not isinstance(source, Tensor) or source.device != self._device:
            yield
            return
        self._sources.append(source)
        self._stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(self._stream):
            yield

    def wait(self) -> None:
        if self._stream is not None and self._sources:
            self._stream.synchronize()
            self._sources.clear()
