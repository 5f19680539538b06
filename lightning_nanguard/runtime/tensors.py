"""Looking at and changing the values of any kind of tensor: sharded, quantized, sparse, complex or plain."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nanguard.runtime import internals

Key = TypeVar("Key")

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
CHUNK = 1 << 20
"""How many elements are worked on at a time, where that takes temporary memory."""


def parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors in which this rank's share of the data lies. Writing to them changes `tensor`."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return [tensor]
    if is_lazy(tensor):
        return []
    if (inner := internals.wrapped_tensors(tensor)) is not None:
        return [part for each in inner for part in parts(each)]
    return [internals.without_subclass(tensor)]


def _holds_floats(part: Tensor) -> bool:
    can_be_nan = (part.is_floating_point() and "float4" not in str(part.dtype)) or part.is_complex()
    return can_be_nan and not part.is_meta


def is_float(tensor: Tensor) -> bool:
    """Whether it can hold a NaN."""
    if tensor.dtype in DTYPE_NAMES and type(tensor) in (Tensor, nn.Parameter):
        return not tensor.is_meta
    return any(map(_holds_floats, parts(tensor)))


def is_plain(tensor: Tensor) -> bool:
    """Whether it is its own `values`."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and is_dense and tensor.dtype in DTYPE_NAMES


def values(tensor: Tensor) -> Tensor:
    """The numbers that this rank holds, as a dense real tensor. Of a quantized one, those that can be NaN."""
    found = parts(tensor)
    if len(found) != 1:
        floats = [values(part) for part in found if _holds_floats(part)]
        return floats[0] if len(floats) == 1 else torch.cat([torch.zeros(0, device=tensor.device), *map(_flat, floats)])
    tensor = found[0].detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()  # Duplicate entries can overflow when they are added up.
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout is not torch.strided or tensor.is_nested:
        tensor = tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.dtype not in DTYPE_NAMES else tensor  # fp8


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).float()


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most `CHUNK` elements that cover a dense tensor in order."""
    if tensor.numel() <= CHUNK:
        yield tensor
    elif (rows := CHUNK // tensor[0].numel()) > 0:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from chunks(row)


def to_numbers(scalars: Sequence[Tensor]) -> list[float]:
    """Fetch scalars of one dtype, with one wait for each device that they are on."""
    by_device = defaultdict(list)
    for index, scalar in enumerate(scalars):
        by_device[scalar.device].append(index)
    numbers = [0.0] * len(scalars)
    for indices in by_device.values():
        for index, number in zip(indices, torch.stack([scalars[i] for i in indices]).tolist(), strict=True):
            numbers[index] = number
    return numbers


def count_nonfinite(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """For each tensor, how many of its values are not finite, and how many there are."""
    sizes, finite = [], []
    for tensor in tensors:
        sizes.append((numbers := values(tensor)).numel())
        finite.append(torch.stack([chunk.isfinite().count_nonzero() for chunk in chunks(numbers)]).sum())
    return [(size - int(good), size) for size, good in zip(sizes, to_numbers(finite), strict=True)]


def has_nan(tensor: Tensor) -> bool:
    return (numbers := values(tensor)).numel() > 0 and bool(numbers.max().isnan())


def squared_norms(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Each tensor's squared L2 norm in fp32, without waiting for the device. `None` counts as 0.

    A result that is finite proves its tensor finite. The converse fails, since squares can overflow.
    """
    norms = [torch.zeros((), dtype=torch.float32, device=device)] * len(tensors)

    def measure(members: list[tuple[int, Tensor]]) -> None:
        first = members[0][1]
        found = internals.norms([numbers for _, numbers in members], torch.promote_types(first.dtype, torch.float32))
        if first.device != device or first.dtype is torch.float64:
            found = torch.stack(list(found)).float().to(device, non_blocking=device.type != "cpu").unbind()
        for (index, _), norm in zip(members, found, strict=True):
            norms[index] = norm

    groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, Tensor]]] = defaultdict(list)
    with torch.no_grad():
        for index, tensor in enumerate(tensors):
            if tensor is None or not (numbers := tensor if is_plain(tensor) else values(tensor)).numel():
                continue
            if numbers.dtype is tensor.dtype:
                groups[numbers.device, numbers.dtype].append((index, numbers))
            else:  # It may be a converted copy, of which only one should exist at a time.
                measure([(index, numbers)])
        for members in groups.values():
            measure(members)
    return torch.stack(norms).square_() if norms else torch.zeros(0, dtype=torch.float32, device=device)


def find_nonfinite(tensors: Mapping[Key, Tensor]) -> list[Key]:
    """The names of the tensors that hold a NaN or an Inf, at the cost of about one read."""
    floats = {name: tensor for name, tensor in tensors.items() if is_float(tensor)}
    if not floats:
        return []
    device = next((t.device for t in floats.values() if t.device.type != "cpu"), torch.device("cpu"))
    finite = squared_norms(list(floats.values()), device).cpu().isfinite().tolist()
    suspects = [name for name, is_finite in zip(floats, finite, strict=True) if not is_finite]
    counts = count_nonfinite([floats[name] for name in suspects])
    return [name for name, (bad, _) in zip(suspects, counts, strict=True) if bad]


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the sum of its bits in 32-bit words. It is the same on any device."""
    sums = []
    for tensor in tensors:
        total = torch.zeros((), dtype=torch.int64, device=tensor.device)
        for part in parts(tensor.detach()):
            dense = part.int_repr() if part.is_quantized else part if part.layout is torch.strided else values(part)
            for chunk in chunks(dense):
                data = chunk.resolve_conj().reshape(-1).contiguous().view(torch.uint8)
                if len(data) % 4 or data.storage_offset() % 4:
                    data = torch.cat([data, data.new_zeros(-len(data) % 4)])
                total += data.view(torch.int32).sum(dtype=torch.int64).to(total.device)
        sums.append(total)
    return list(map(int, to_numbers(sums)))


def size_in_bytes(tensor: Tensor) -> int:
    if is_plain(tensor):
        return tensor.nbytes
    dense = (part if part.layout is torch.strided else values(part) for part in parts(tensor))
    return sum(part.numel() * part.element_size() for part in dense)


def copy_to_host(source: Tensor, storage: Tensor | None = None, pinned: bool = True) -> Tensor:
    """A copy in `storage`, if that has the dtype. Nothing waits for a `pinned` one, so do not read that at once."""
    source = source.detach()
    if source.layout is not torch.strided or source.is_quantized or source.is_nested or type(source) is not Tensor:
        return source.to("cpu", copy=True)
    if storage is None or storage.dtype is not source.dtype:
        storage = torch.empty_like(source, device="cpu", pin_memory=pinned and source.is_cuda)
    return storage.copy_(source, non_blocking=not source.is_mps)  # MPS has no pinned memory to make that safe.


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Give `tensor` the values of `saved` behind autograd's back, even if it was resized or expanded."""
    for target, source in zip(parts(tensor), parts(saved), strict=True):
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            if target.layout is not torch.strided or target.is_quantized or target.is_nested:
                target.copy_(source)
            elif target.shape != source.shape:
                target.data = source.to(target.device, copy=True)
            else:
                once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
                target.data[once].copy_(source[once])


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
