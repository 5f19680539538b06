"""The rows of a batch."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_nanguard.runtime import containers, tensors

_STANDS_OUT = 30
_OFFSETS = {"ptr", "edge_index", "cu_seqlens", "cu_seq_lens_q"}
"""The fields by which torch_geometric and packed attention say where a sample begins."""


def length(batch: Any) -> int | None:
    """The number of rows: the first dimension that most of its tensors share. A tie goes to a time-first layout."""
    shapes = [tensor.shape for tensor in containers.tensors_in(batch) if tensor.dim() and not tensor.is_nested]
    first, second = (Counter(shape[axis] for shape in shapes if len(shape) > axis) for axis in (0, 1))
    return max(first, key=lambda size: (first[size], second[size]), default=None)


def has_rows(batch: Any, samples: int | None) -> bool:
    """Whether a row stands for a sample. Graphs and packed sequences lie end to end instead.

    `samples` is how many the batch has at most, if that is known.
    """
    rows, leaves = length(batch), containers.leaves(batch)
    if rows is None or any(str(key) in _OFFSETS for path, _ in leaves for key in path):
        return False
    packed = [leaf for path, leaf in leaves if path[-1:] == ("batch_sizes",) and isinstance(leaf, Tensor)]
    return all(rows != sizes.sum() for sizes in packed) if samples is None else not packed and rows <= samples


def is_regular(batch: Any) -> bool:
    """Whether every tensor has the rows as its first dimension, so that nothing else can be mistaken for them."""
    rows = length(batch)
    return all(not t.is_nested and (not t.dim() or len(t) == rows) for t in containers.tensors_in(batch))


def with_rows(batch: Any, order: Sequence[int]) -> Any:
    """A batch that is made of the rows in `order`."""
    rows = length(batch) or 0

    def pick(path: containers.Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            sizes = list(leaf.shape[:2])  # In a time-first tensor the rows come second.
            return leaf[(slice(None),) * sizes.index(rows) + (list(order),)] if rows in sizes else leaf
        if isinstance(leaf, np.ndarray) and leaf.shape[:1] == (rows,):
            return leaf[list(order)]
        is_per_row = type(leaf) in (list, tuple) and len(leaf) == rows
        return type(leaf)(leaf[row] for row in order) if is_per_row else leaf

    return containers.walk(batch, pick, copies=True)


def row_fields(batch: Any, row: int) -> Iterator[tuple[containers.Path, Any]]:
    """What each field holds for one row."""
    rows = length(batch)
    for path, leaf in containers.leaves(batch):
        is_array = isinstance(leaf, np.ndarray) or (isinstance(leaf, Tensor) and not leaf.is_nested)
        if (is_array and leaf.shape == (rows,)) or (type(leaf) in (list, tuple) and len(leaf) == rows):
            yield path, leaf[row]


def nonfinite_rows(batch: Any, fields: Collection[str]) -> set[int]:
    rows, found = length(batch), set[int]()
    for name, tensor in containers.named_tensors(batch).items():
        if name in fields and tensors.is_plain(tensor) and rows in (sizes := list(tensor.shape[:2])):
            bad = ~tensor.isfinite().movedim(sizes.index(rows), 0).reshape(rows or 0, -1).all(1)
            found.update(bad.nonzero().flatten().tolist())
    return found


def nonfinite_fields(batch: Any) -> frozenset[str]:
    return frozenset(tensors.find_nonfinite(containers.named_tensors(batch)))


def outstanding_rows(batch: Any) -> set[int]:
    """Those whose largest value is far above that of most rows."""
    rows, found = length(batch), set[int]()
    for tensor in containers.tensors_in(batch):
        if tensors.is_plain(tensor) and tensor.dim() and len(tensor) == rows and tensor.numel():
            peaks = tensor.detach().reshape(len(tensor), -1).abs().amax(1).float()
            found.update((peaks > _STANDS_OUT * peaks.median().clamp(min=1)).nonzero().flatten().tolist())
    return found


def converter(given: Any, taken: Any) -> Callable[[Any], Any] | None:
    """The way from a batch like `given` to one like `taken`, if that only picks, moves, casts and reshapes fields."""
    fields, rows, places = [leaf for _, leaf in containers.leaves(given)], length(taken), {}
    for path, leaf in containers.leaves(taken):
        if (place := next((at for at, field in enumerate(fields) if _is_copy(leaf, field)), None)) is not None:
            places[path] = place
        elif isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,):
            return None

    def convert(batch: Any) -> Any:
        def pick(path: containers.Path, old: Any) -> Any:
            new = fresh[places[path]][1] if path in places else old
            is_reshaped = isinstance(old, Tensor) and path in places and old.shape != fields[places[path]].shape
            new = new.reshape(-1, *old.shape[1:]) if is_reshaped else new
            return new.to(old) if isinstance(old, Tensor) else new

        fresh = containers.leaves(batch)
        return containers.walk(taken, pick, copies=True)

    return convert if places else None


def _is_copy(leaf: Any, field: Any) -> bool:
    if not (isinstance(leaf, Tensor) and isinstance(field, Tensor)):
        return type(leaf) in (list, tuple) and type(field) is type(leaf) and leaf == field
    return leaf.numel() == field.numel() and len(set(tensors.checksums([leaf, field.to(leaf)]))) == 1
