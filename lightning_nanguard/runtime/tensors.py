"""Looking at the values of any kind of tensor: sharded, sparse, complex or plain."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nanguard.runtime import internals

Key = TypeVar("Key")

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


def is_float(tensor: Tensor) -> bool:
    return (tensor.dtype in DTYPE_NAMES or tensor.is_complex()) and not tensor.is_meta and not is_lazy(tensor)


def values(tensor: Tensor) -> Tensor:
    """The numbers that this rank holds, as a dense real tensor."""
    tensor = internals.local(tensor).detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()  # Duplicate entries can overflow when they are added up.
    elif tensor.layout is not torch.strided or tensor.is_nested:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def count_nonfinite(tensor: Tensor) -> int:
    numbers = values(tensor)
    return numbers.numel() - int(numbers.isfinite().count_nonzero())


def squared_norms(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Each tensor's squared L2 norm in fp32, without waiting for the device. `None` counts as 0.

    A result that is finite proves its tensor finite. The converse fails, since squares can overflow.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, Tensor]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
            numbers = tensor if plain and not tensor.is_complex() else values(tensor)
            if numbers.numel():
                groups[numbers.device, numbers.dtype].append((index, numbers))
    norms = [torch.zeros((), dtype=torch.float32, device=device)] * len(tensors)
    for (home, dtype), members in groups.items():
        found = internals.norms([numbers for _, numbers in members], torch.promote_types(dtype, torch.float32))
        if home != device or dtype is torch.float64:
            found = torch.stack(list(found)).to(device, torch.float32).unbind()
        for (index, _), norm in zip(members, found, strict=True):
            norms[index] = norm
    return torch.stack(norms).square_() if norms else torch.zeros(0, dtype=torch.float32, device=device)


def find_nonfinite(tensors: Mapping[Key, Tensor]) -> list[Key]:
    """The names of the tensors that hold a NaN or an Inf, at the cost of about one read."""
    floats = {name: tensor for name, tensor in tensors.items() if is_float(tensor)}
    if not floats:
        return []
    squares = squared_norms(list(floats.values()), next(iter(floats.values())).device).cpu().numpy()
    names = list(floats)
    suspects = (names[index] for index in np.flatnonzero(~np.isfinite(squares)))
    return [name for name in suspects if count_nonfinite(floats[name])]


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Give `tensor` the values of `saved` behind autograd's back, even if it was resized or expanded."""
    target, saved = internals.local(tensor), internals.local(saved)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.layout is not torch.strided:
            target.copy_(saved)
        elif target.shape != saved.shape:
            target.data = saved.to(target.device, copy=True)
        else:
            once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
            target.data[once].copy_(saved[once])


@contextmanager
def holding(tensor: Tensor, values: Tensor) -> Iterator[None]:
    """Let a tensor hold other values, of any dtype, for a while."""
    original, tensor.data = tensor.data, values
    try:
        yield
    finally:
        tensor.data = original


def fresh_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
