"""Tells a climb by orders of magnitude from the ordinary noise of a loss or a gradient norm."""

import math
import statistics
from collections import deque
from typing import Any

_FACTOR = 100
_BLOCK = 5
_BLOCKS_KEPT = 200


class Trend:
    """Follows one series through the medians of its blocks of five values.

    The series is `climbing` while three of its last five values pass the limit: 100 times the lowest median of the
    last 1,000 values. A series that falls to almost nothing may bounce by any factor, so the limit is never under
    `floor` or a tenth of the first median. Once a value has been negative, zero is no landmark, and the middle
    median takes the place of the lowest.
    """

    def __init__(self, floor: float) -> None:
        self._floor = floor
        self._levels: deque[float] = deque(maxlen=_BLOCKS_KEPT)
        self._block: list[float] = []
        self._first_level: float | None = None
        self._signed = False
        self._lowest = self._limit = math.inf
        self._above = 0  # One bit for each of the last five values.
        self.history: deque[tuple[int, float]] = deque(maxlen=_BLOCK * _BLOCKS_KEPT)
        self.climbing = False

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        self.history.append((step, value))
        self._above = (self._above << 1 | (value > self._limit)) & 0b11111
        self.climbing = self._above.bit_count() >= 3
        self._signed |= value < 0
        self._block.append(abs(value))
        if len(self._block) == _BLOCK:
            self._close_block()

    def _close_block(self) -> None:
        level = sorted(self._block)[_BLOCK // 2]
        self._block.clear()
        if level == 0:  # A loss that is switched off says nothing about its usual size.
            return
        lowest_leaves = len(self._levels) == _BLOCKS_KEPT and self._levels[0] == self._lowest
        self._levels.append(level)
        self._lowest = min(self._levels) if lowest_leaves else min(self._lowest, level)
        if self._first_level is None:
            self._first_level = level
        usual = statistics.median_low(self._levels) if self._signed else self._lowest
        self._limit = max(_FACTOR * usual, self._first_level / 10, self._floor)

    @property
    def is_settled(self) -> bool:
        """Whether none of the last five values passed the limit."""
        return not self._above

    def is_usual(self, value: float) -> bool:
        return self.is_settled and not value > self._limit

    def climb(self) -> list[tuple[int, float]]:
        """The steps and values since the series left its usual level; empty unless it rose by orders of magnitude."""
        values = [value for _, value in self.history]
        start = len(values) - 1
        if self.climbing:
            start -= 2  # Past any ordinary values among the last five.
            while start > 0 and values[start] > 3 * self._limit / _FACTOR:
                start -= 1
            return list(self.history)[start:]
        # A run can also blow up before there is a usual level to compare with.
        while start > 0 and values[start - 1] < values[start] / 2:
            start -= 1
        if len(values) - start > 3 and values[-1] > max(_FACTOR**2 * abs(values[start]), self._floor):
            return list(self.history)[start:]
        return []

    def state_dict(self) -> dict[str, Any]:
        return {"history": [list(point) for point in self.history], "first_level": self._first_level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first_level = state["first_level"]
        for step, value in state["history"]:
            self.add(step, value)
