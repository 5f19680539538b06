"""The factor on the learning rate, and how a cut is lifted."""

import math

from lightning_nanguard.core.formats.stored_policy import StoredCut

_WORSE = 0.02


class RateCut:
    """A cut is lifted by doubling. A doubling after which the loss is higher, or the run lost, is undone for good."""

    def __init__(self, factor: float, stored: StoredCut) -> None:
        self.factor, self._ceiling, self._doublings = factor, stored.ceiling, stored.doublings
        self._lowest, self._total, self._count = stored.lowest, stored.total, stored.count

    def add(self, level: float) -> None:
        """Take in the loss's level at the present rate."""
        if math.isfinite(level):
            self._total, self._count = self._total + level, self._count + 1

    def lift(self) -> None:
        mean, lowest = self._total / self._count if self._count else self._lowest, self._lowest
        self._lowest, self._total, self._count = min(mean, lowest), 0.0, 0
        if self._doublings and mean > lowest + _WORSE * abs(lowest):
            self.factor = self._ceiling = self.factor / 2
            self._doublings -= 1
        elif self.factor < self._ceiling:
            self.factor = min(2 * self.factor, self._ceiling)
            self._doublings += 1
        elif self.factor == 1:  # It has held at its own rate.
            self._doublings = 0

    def cut(self, by: float) -> None:
        self._ceiling = self.factor / 2 if self._doublings else self._ceiling
        self.factor = min(self.factor * by, self._ceiling)
        self._doublings, self._lowest, self._total, self._count = 0, math.inf, 0.0, 0

    def stored(self) -> StoredCut:
        return StoredCut(**{name: getattr(self, f"_{name}") for name in StoredCut.model_fields})
