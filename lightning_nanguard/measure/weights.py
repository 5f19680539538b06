"""The norm of each weight."""

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard import tensors
from lightning_nanguard.distributed import Ranks
from lightning_nanguard.measure.scan import Scan, to_host


class WeightNorms:
    """Under sharding, all ranks call this together."""

    def __init__(self, weights: list[Tensor], ranks: Ranks) -> None:
        self._weights, self._ranks = weights, ranks
        self._scan = Scan(weights, ranks.device, may_pack=not ranks.sharded)

    def __call__(self) -> np.ndarray:
        squares = self._scan([weight.detach() if tensors.is_float(weight) else None for weight in self._weights])
        if self._ranks.sharded:
            copies = torch.tensor([self._ranks.copies(weight) for weight in self._weights], device=self._ranks.device)
            squares = self._ranks.sum_(torch.as_tensor(squares) / copies)
        return np.sqrt(to_host([squares])[0])
