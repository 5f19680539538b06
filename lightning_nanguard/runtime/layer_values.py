"""One step's statistics of every module's output, and of that output's gradient."""

from dataclasses import dataclass

import numpy as np
import torch

FIELDS = ("peak", "nonfinite", "underflow", "headroom")


@dataclass(frozen=True)
class LayerValues:
    step: int
    modules: list[str]
    dtypes: list[torch.dtype]
    values: np.ndarray
    """By module, then output or gradient, then `FIELDS`. NaN where there was no gradient."""
