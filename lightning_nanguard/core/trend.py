"""Tells a spike by orders of magnitude from the ordinary noise of a loss or a gradient norm."""

import itertools
import math
import statistics
from collections import deque

from lightning_nanguard.core.formats.callback_state import StoredTrend
from lightning_nanguard.core.trouble import Point, Spike

_FACTOR = 100
_BLOCK = 5
_BLOCKS_KEPT = 200
_RECENT = 25
_ORDINARY_FACTOR = 10
_LASTING = 20


class Trend:
    """Follows one series through the medians of its blocks of five values.

    The series is `spiking` while three of its last five values pass the limit: 100 times the baseline, which is the
    lowest median of the last 1,000 values. For a signed series, the baseline is the median magnitude. A series that
    falls to almost nothing may bounce by any factor, so the limit is at least `floor` and a tenth of the first median.

    A series that has been high for 20 values and has stopped rising is not diverging, so that becomes its baseline.
    """

    def __init__(self, name: str, floor: float, first_level: float | None = None) -> None:
        self._name, self._floor = name, floor
        self._first_level = first_level
        self._clear()

    def _clear(self) -> None:
        self._levels: deque[float] = deque(maxlen=_BLOCKS_KEPT)
        self._block: list[float] = []
        self._signed = False
        self._lowest = self.limit = math.inf
        self._above: deque[bool] = deque(maxlen=_BLOCK)
        self._history: deque[tuple[int, float]] = deque(maxlen=_BLOCK * _BLOCKS_KEPT)
        self._unsettled_for = 0
        self.spiking = False
        self.is_settled = True
        """Whether none of the last five values passed the limit."""

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            return
        self._history.append((step, value))
        if value > self.limit or not self.is_settled:
            self._above.append(value > self.limit)
            self.spiking, self.is_settled = sum(self._above) >= 3, not any(self._above)
            self._unsettled_for = 0 if self.is_settled else self._unsettled_for + 1
        self._signed |= value < 0
        self._block.append(abs(value))
        if len(self._block) == _BLOCK:
            self._close_block()
        if self._unsettled_for and not self._unsettled_for % _LASTING:
            self._follow_rise()

    def _follow_rise(self) -> None:
        """Compare the last two quarters of the rise, so that a slow one does not pass for level."""
        spike, history = self.spike(), list(self._history)
        if spike is None:
            return
        part = max(_LASTING // 2, len(spike.points) // 4)
        parts = (history[-2 * part : -part], history[-part:])
        early, late = (statistics.median(abs(value) for _, value in each) for each in parts)
        if late <= (1.25 if part > _LASTING // 2 else 2) * early:
            self._clear()
            for step, value in history[-_LASTING:]:
                self.add(step, value)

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
        baseline = statistics.median_low(self._levels) if self._signed else self._lowest
        self.limit = max(_FACTOR * baseline, self._first_level / 10, self._floor)

    @property
    def rise_has_lasted(self) -> bool:
        return self._unsettled_for >= _LASTING

    @property
    def has_history(self) -> bool:
        return len(self._history) >= 3

    def is_ordinary(self, value: float) -> bool:
        """Whether a value is above 0 and within ten times the upper quartile of the latest ones."""
        return (usual := self.upper_quartile()) is not None and 0 < value <= _ORDINARY_FACTOR * usual

    def upper_quartile(self) -> float | None:
        """Of the latest values."""
        recent = [value for _, value in itertools.islice(reversed(self._history), _RECENT)]
        return statistics.quantiles(recent, n=4, method="inclusive")[-1] if self.has_history else None

    def spike(self) -> Spike | None:
        """The values since the series left its usual level, if it rose by orders of magnitude."""
        values = [value for _, value in self._history]
        start = len(values) - 1
        if self.spiking:
            start -= 2  # Past any ordinary values among the last five.
            while start > 0 and values[start] > 3 * self.limit / _FACTOR:
                start -= 1
        else:  # A run can also blow up before there is a usual level to compare with.
            while start > 0 and values[start - 1] < values[start] / 2:
                start -= 1
            if len(values) - start <= 3 or values[-1] <= max(_FACTOR**2 * abs(values[start]), self._floor):
                return None
        return Spike(self._name, tuple(Point(*point) for point in list(self._history)[start:]))

    def as_of(self, step: float) -> "Trend":
        """The trend that the state from `step` had. It knows the first few values that this state gave, too."""
        history = [(at, value) for at, value in self._history if at < step + _BLOCK and not value > self.limit]
        return self.loaded(StoredTrend(history=history, first_level=self._first_level if history else None))

    def at_present_level(self) -> "Trend":
        """A trend that knows only the last few values."""
        return self.loaded(StoredTrend(history=list(self._history)[-_BLOCK:], first_level=None))

    def stored(self) -> StoredTrend:
        return StoredTrend(history=list(self._history), first_level=self._first_level)

    def loaded(self, stored: StoredTrend) -> "Trend":
        trend = Trend(self._name, self._floor, stored.first_level)
        for step, value in stored.history:
            trend.add(step, value)
        return trend
