"""The rows of a batch."""

from collections import Counter
from typing import Any

from lightning_nanguard.runtime import containers


def length(batch: Any) -> int | None:
    """The number of rows: the first dimension that most of its tensors share. A tie goes to a time-first layout."""
    shapes = [tensor.shape for tensor in containers.tensors_in(batch) if tensor.dim() and not tensor.is_nested]
    first, second = (Counter(shape[axis] for shape in shapes if len(shape) > axis) for axis in (0, 1))
    return max(first, key=lambda size: (first[size], second[size]), default=None)
