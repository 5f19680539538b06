"""The factor on the learning rate, and how a cut is lifted."""

import math

from lightning_nanguard.core.formats.stored_policy import StoredCut

_WORSE = 0.02


class RateCut:
    """A cut is lifted by doubling. A doubling that raises the loss, or ends in a rollback, is taken back for good."""

    def __init__(self, factor: float, stored: StoredCut) -> None:
        self.factor, self._ceiling, self._before_doubling = factor, stored.ceiling, stored.before_doubling
        self._total, self._count = stored.total, stored.count

    def add(self, level: float) -> None:
        """Take in the loss's level at the present rate."""
        if math.isfinite(level):
            self._total, self._count = self._total + level, self._count + 1

    def lift(self) -> None:
        mean, before = self._total / self._count if self._count else math.inf, self._before_doubling
        self._restart(failed=before is not None and mean > before + _WORSE * abs(before))
        if self.factor < self._ceiling:
            self.factor, self._before_doubling = min(2 * self.factor, self._ceiling), mean

    def cut(self, by: float) -> None:
        factor = self.factor * by
        self._restart(failed=self._before_doubling is not None)
        self.factor = min(factor, self.factor)

    def _restart(self, failed: bool) -> None:
        if failed:
            self.factor = self._ceiling = self.factor / 2
        self._before_doubling, self._total, self._count = None, 0.0, 0

    def stored(self) -> StoredCut:
        return StoredCut(
            ceiling=self._ceiling, before_doubling=self._before_doubling, total=self._total, count=self._count
        )
