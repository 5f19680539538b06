"""The norm of each weight, now and then."""

from collections import deque

import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.measure.scan import Scan, Squares, to_host
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.ranks import Ranks

_LEAST_STEPS_BETWEEN = 50
_MOST_STEPS_BETWEEN = 250
_SUDDEN_GROWTH = 10


class WeightNorms:
    """Scans the weights every 50 steps, and less often as the run grows."""

    def __init__(self, weights: list[Tensor], ranks: Ranks) -> None:
        self._weights, self._ranks = weights, ranks
        self._scan = Scan(weights, ranks.device, may_pack=not ranks.sharded)
        self._totals: deque[tuple[int, float]] = deque(maxlen=2)
        self.due_at = 0
        if ranks.sharded:
            self._copies = torch.tensor([ranks.copies(weight) for weight in weights], device=ranks.device)

    def scan(self) -> Squares:
        """The squared norms. Under sharding, this rank's terms of a sum over the ranks."""
        squares = self._scan([weight.detach() if tensors.is_float(weight) else None for weight in self._weights])
        return torch.as_tensor(squares) / self._copies if self._ranks.sharded else squares

    def accept(self, step: int, squares: list[float]) -> None:
        self.due_at = step + min(max(_LEAST_STEPS_BETWEEN, step // 100), _MOST_STEPS_BETWEEN)
        self._totals.append((step, sum(squares) ** 0.5))

    def sudden_growth(self) -> str:
        """Describe it, if the weights have grown tenfold since one of the last two scans. All ranks call this."""
        squares = self.scan()
        (squares,) = to_host([self._ranks.sum_(torch.as_tensor(squares)) if self._ranks.sharded else squares])
        now = sum(squares) ** 0.5
        for step, then in reversed(self._totals):
            if now > _SUDDEN_GROWTH * max(then, 1):
                return f"their norm went from {wording.number(then)} at step {step:,} to {wording.number(now)}"
        return ""
