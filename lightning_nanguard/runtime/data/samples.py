"""Questions about one sample, as its dataset gives it."""

import bisect
import math
import operator
import os
import re
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from lightning_nanguard.core import wording
from lightning_nanguard.runtime import containers, tensors

Ids = dict[str, str | int]

_FETCHES_COMPARED = 4
_MAX_IDS = 4
_MAX_ID_LENGTH = 500
_ID_NAME = re.compile(
    r"(.*[_\W])?(id|uid|uuid|guid|idx|index|path|file|file_?name|filepath|url|uri)[s_]*|(_*|sample_|row_)keys?_*", re.I
)
_ABOUT_THE_SAMPLE = re.compile(r"_.*|(.*_)?(meta|metas|metadata|info|target)", re.I)
_NOT_AN_ID = re.compile(r"input|token|label|class|target|position|edge|speaker|lang", re.I)


def as_index(key: Any) -> int | None:
    """A sampler may yield any key. Integers of NumPy and torch count as indices."""
    try:
        return operator.index(key)
    except TypeError:
        return None


def resolve(dataset: Any, index: int) -> tuple[Any, int, list[int]]:
    """The dataset and the index behind any `Subset`s and `ConcatDataset`s, and the part taken of each of the latter."""
    parts = []
    while True:
        if type(dataset).__getitem__ is Subset.__getitem__ and (key := as_index(dataset.indices[index])) is not None:
            dataset, index = dataset.dataset, key
        elif type(dataset).__getitem__ is ConcatDataset.__getitem__:
            index %= len(dataset)
            parts.append(part := bisect.bisect_right(dataset.cumulative_sizes, index))
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        else:
            return dataset, index, parts


def origin(dataset: Any, index: int) -> str | None:
    """The same in words, or `None` if `dataset` wraps no other."""
    inner, index, parts = resolve(dataset, index)
    where = f" in part {'.'.join(map(str, parts))} of the ConcatDataset" if parts else ""
    return None if inner is dataset else f"{type(inner).__name__}[{index}]{where}"


def ids_of(sample: Any) -> Ids:
    return pick_ids(containers.leaves(sample))


def pick_ids(fields: Iterable[tuple[containers.Path, Any]]) -> Ids:
    """A field is an id only by its name, and only if it is the sample's own: not in some object that it refers to."""
    ids: Ids = {}
    for path, value in fields:
        *outer, name = path or [None]
        is_own = all(not isinstance(key, str) or _ABOUT_THE_SAMPLE.fullmatch(key) for key in outer)
        if not (is_own and isinstance(name, str) and _ID_NAME.fullmatch(name)) or _NOT_AN_ID.search(name):
            continue
        if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, bytes | os.PathLike):
            value = os.fsdecode(value)
        if type(value) is int or (isinstance(value, str) and 0 < len(value) <= _MAX_ID_LENGTH):
            ids[wording.printable(name)] = value if type(value) is int else wording.printable(str(value))
    return dict(list(ids.items())[:_MAX_IDS])


def nonfinite_values(sample: Any) -> dict[str, Any]:
    """The tensors, arrays and numbers in a sample that are not finite, by the expression that reaches each."""
    return containers.named_leaves(sample, "sample", _is_nonfinite)


def _is_nonfinite(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return bool(tensors.find_nonfinite({"": leaf}))
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "fc" and not np.isfinite(leaf).all()
    numbers = leaf if isinstance(leaf, list | tuple) else [leaf]
    return any(isinstance(number, float) and not math.isfinite(number) for number in numbers)


def columns(value: Any, most_dims: int) -> str:
    """Which of a table's or a series' columns are not finite, as words to follow its name. An image has none."""
    if not isinstance(value, Tensor | np.ndarray) or not most_dims - 1 <= value.ndim <= most_dims:
        return ""
    if isinstance(value, Tensor) and not tensors.is_plain(value):
        return ""
    is_bad = ~torch.atleast_2d(torch.as_tensor(value)).isfinite().flatten(0, -2).all(0)
    bad = is_bad.nonzero().flatten().tolist()
    return f" in column{'s' * (len(bad) > 1)} {wording.listing(bad)}" if 0 < len(bad) < len(is_bad) else ""


def checksum(value: Any) -> int:
    """Of the numbers and strings in a sample or a batch."""
    return zlib.crc32(b"".join(_as_bytes(leaf) for _, leaf in containers.leaves(value)))


def fingerprint(fetch: Callable[[], Any]) -> int:
    """The checksum of a sample. Of a field that a random transform changes, it notes only whether that is finite."""
    first, *others = (dict(containers.leaves(fetch())) for _ in range(_FETCHES_COMPARED))
    parts = []
    for path, leaf in first.items():
        is_stable = all(_as_bytes(other.get(path)) == _as_bytes(leaf) for other in others)
        parts.append(_as_bytes(leaf if is_stable else _is_nonfinite(leaf)))
    return zlib.crc32(b"".join(parts))


def _as_bytes(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor) and not leaf.is_meta:
        leaf = tensors.values(leaf.dequantize() if leaf.is_quantized else leaf).cpu()
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy()
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.tobytes()
    is_value = isinstance(leaf, str | bytes | int | float | list | tuple | np.generic | os.PathLike)
    return ascii(leaf).encode() if is_value else b""


def shapes(value: Any) -> list[tuple[int, ...]]:
    """Of the tensors and arrays in a sample or a batch."""
    leaves = (leaf for _, leaf in containers.leaves(value) if not getattr(leaf, "is_nested", False))
    return [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]


def copy(sample: Any) -> Any:
    """A copy that a collate function or a hook may edit."""

    def copy_leaf(path: containers.Path, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return tensors.fresh_copy(leaf)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return containers.walk(sample, copy_leaf, copies=True)
