"""The norm of each weight, now and then."""

import math
from collections import deque

import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.measure.scan import Scan, Squares, to_host
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.ranks import Ranks

_USUAL_STEPS_BETWEEN = 50
_MOST_STEPS_BETWEEN = 250
_SUDDEN_GROWTH = 10


class WeightNorms:
    """Scans the weights every 50 steps, and less often as the run grows.

    Before step 50 the gaps double, since healthy weights that start small may well grow tenfold by then.
    """

    def __init__(self, weights: list[Tensor], ranks: Ranks, console: Console) -> None:
        self._weights, self._ranks, self._console = weights, ranks, console
        self._scan = Scan(weights, ranks.device, is_whole=not ranks.sharded)
        self._scans: deque[tuple[int, list[float]]] = deque(maxlen=2)
        self.due_at = 0
        if ranks.sharded:
            self._copies = torch.tensor([ranks.copies(weight) for weight in weights], device=ranks.device)

    def scan(self) -> Squares:
        """The squared norms. Under sharding, this rank's terms of a sum over the ranks."""
        squares: Squares = [0.0] * len(self._weights)
        with self._console.attempt("measure the weights' norms"):
            squares = self._scan([weight.detach() if tensors.is_float(weight) else None for weight in self._weights])
        return torch.as_tensor(squares, device=self._ranks.device) / self._copies if self._ranks.sharded else squares

    def accept(self, step: int, squares: list[float]) -> None:
        self.due_at = step + min(max(min(step, _USUAL_STEPS_BETWEEN), step // 100, 1), _MOST_STEPS_BETWEEN)
        if step >= _USUAL_STEPS_BETWEEN or not self._describe_growth(squares):  # Or growth would be forgotten.
            self._scans.append((step, squares))

    def sudden_growth(self) -> str:
        """Describe it, if the weights have grown tenfold since one of the last two scans. All ranks call this."""
        squares = self.scan()
        (squares,) = to_host([self._ranks.sum_(torch.as_tensor(squares)) if self._ranks.sharded else squares])
        return next(filter(None, self._ranks.gather(self._describe_growth(squares))), "")

    def _describe_growth(self, squares: list[float]) -> str:
        for step, earlier in reversed(self._scans):
            pairs = [pair for pair in zip(earlier, squares, strict=True) if math.isfinite(pair[0])]  # Not the masks.
            then, now = (sum(pair[side] for pair in pairs) ** 0.5 for side in (0, 1))
            if now > _SUDDEN_GROWTH * max(then, 1):
                reached = wording.number(now) if math.isfinite(now) else "over 1e19"  # The squares have overflowed.
                return f"their norm went from {wording.number(then)} at step {step:,} to {reached}"
        return ""
