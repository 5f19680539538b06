"""One fast read of many tensors, giving the squared norm of each."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from lightning_nanguard.runtime import internals, tensors

Squares: TypeAlias = list[float] | Tensor
"""A list if it was computed on the host, or a tensor that may still be on its way."""

_SMALL = 8192
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Scan:
    """Squared norms of tensors that keep their kind from call to call, as gradients do.

    On an accelerator this is one fused kernel. On a CPU that kernel uses one thread, so large tensors go to BLAS.
    """

    def __init__(self, like: Sequence[Tensor], device: torch.device, is_whole: bool = True) -> None:
        """`is_whole` says that they are no shards."""
        self._device, self._is_on_host = device, device.type == "cpu"
        kinds = {(tensor.device, tensor.dtype, is_whole and tensors.is_plain(tensor)) for tensor in like}
        self._are_alike = any(kinds == {(device, dtype, True)} for dtype in _FLOATS)
        is_for_blas = self._are_alike and kinds == {(torch.device("cpu"), torch.float32, True)}
        self._large = [index for index, tensor in enumerate(like) if is_for_blas and tensor.numel() > _SMALL]

    def __call__(self, items: Sequence[Tensor | None]) -> Squares:
        if self._are_alike:
            try:
                return self._scan_alike(list(items))
            except (RuntimeError, TypeError):  # A tensor is sparse, or has changed its kind.
                self._are_alike = False
        return tensors.squared_norms(items, self._device)

    def _scan_alike(self, items: list[Tensor | None]) -> Squares:
        """It spares the host from asking each tensor what kind it is."""
        large = {}
        for index in self._large:
            if (tensor := items[index]) is not None and tensor.is_contiguous():
                large[index], items[index] = (flat := tensor.view(-1)).dot(flat).item(), None
        present = [item for item in items if item is not None]
        norms = list(internals.norms(present, torch.float32)) if present else []
        if len(present) < len(items):
            zero, found = torch.zeros((), dtype=torch.float32, device=self._device), iter(norms)
            norms = [zero if item is None else next(found) for item in items]
        if not self._is_on_host:
            return torch.stack(norms).detach().square_()
        on_host = [norm * norm for norm in map(Tensor.item, norms)]  # Stacking them would take longer.
        for index in large:
            on_host[index] = large[index]
        return on_host


def to_host(parts: Sequence[Squares]) -> list[list[float]]:
    """Fetch all of `parts` as flat lists, waiting for the device once."""
    return fetch(parts, later=False)()


def fetch(parts: Sequence[Squares], later: bool) -> Callable[[], list[list[float]]]:
    """With `later` the copy is only queued. Its result waits for that copy, and not for what was queued after it."""
    remote = [part.reshape(-1) for part in parts if isinstance(part, Tensor) and not part.is_cpu]
    flat, arrival = None, None
    if remote:
        device = remote[0].device
        flat = torch.cat([part.to(device, torch.float32) for part in remote])
        flat = tensors.copy_to_host(flat) if later else flat.cpu()
        if later and hasattr(backend := torch.get_device_module(device), "Event"):
            (arrival := backend.Event()).record()

    def result() -> list[list[float]]:
        if arrival is not None:
            arrival.synchronize()
        fetched = iter(() if flat is None else flat.split([len(part) for part in remote]))
        on_host = (part if isinstance(part, list) or part.is_cpu else next(fetched) for part in parts)
        return [part if isinstance(part, list) else part.reshape(-1).tolist() for part in on_host]

    return result
