"""Finds the failing rows of a batch by experiment."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_nanguard.core import wording
from lightning_nanguard.runtime import batches
from lightning_nanguard.runtime.micro_batches import MicroBatch

_GUESSES_TRIED = 3
_TILED_REPLAYS = 24
_ROWS_TRIED_SINGLY = 8


def batch_with_rows(micro_batch: MicroBatch) -> Any:
    """The batch, or `None` if its rows are no samples. Swapping those would put its indices out of range."""
    source = micro_batch.source
    sizes = [part.most_samples for part in source.parts] if source else []
    most = max(filter(None, sizes)) if sizes and all(sizes) else None
    return None if micro_batch.iterated or not batches.has_rows(batch := micro_batch.batch, most) else batch


class RowSearch:
    """Every experiment keeps the batch's shape, and with it the random draws."""

    def __init__(
        self, batch: Any, guesses: Sequence[tuple[bool, tuple[int, ...]]], cured: str = "the step is finite"
    ) -> None:
        self._cured = cured
        self._batch, guesses = batch, () if batch is None else guesses
        self._length = batches.length(batch) or 0
        self._guesses = list(dict.fromkeys(rows for _, rows in sorted(guesses, key=lambda guess: not guess[0])))
        self.rows = next((rows for plain, rows in guesses if plain), None)
        self.confirmed = False
        self._verdict = "read off the non-finite values, not confirmed"
        self._all_fail = False

    @property
    def are_few(self) -> bool:
        """Whether a small part of the batch is shown to be the cause."""
        return self.confirmed and len(self.rows or ()) <= max(1, self._length // 4)

    def run(self, fails: Callable[[Any], bool]) -> None:
        if self._length == 1:
            self.rows, self._verdict = (0,), "the only one"
        if self._length <= 1:
            return
        tried = sorted(self._guesses[:_GUESSES_TRIED], key=len)  # A wrong guess may hold the right rows among others.
        if any(self._confirm(rows, fails) for rows in tried):
            return
        if self.rows:
            self._verdict = "not confirmed: a good row there fails too, so position or chance may be to blame"
            other = max(set(range(self._length)).difference(self.rows), default=0)
            if fails(batches.with_rows(self._batch, [other] * self._length)):
                return
        tiled = self._tile(fails)
        if tiled and len(tiled) == self._length:
            self._all_fail = True
        elif tiled and (tiled in tried or not self._confirm(tiled, fails)) and not self.rows:
            self.rows, self._verdict = tiled, "each fails alone, but so does the batch without them"

    def _confirm(self, rows: tuple[int, ...], fails: Callable[[Any], bool]) -> bool:
        failing = set(rows)
        good = next(row for row in range(self._length) if row not in failing)
        if not fails(batches.with_rows(self._batch, [good if row in failing else row for row in range(self._length)])):
            self.rows, self.confirmed = rows, True
            self._verdict = f"confirmed: with a good row there {self._cured}"
        return self.confirmed

    def _tile(self, fails: Callable[[Any], bool]) -> tuple[int, ...] | None:
        """The rows that fail when they fill the batch, found by halving. `None` if there are too many to find."""
        everything = range(self._length)
        waiting = [everything[row : row + 1] for row in everything]
        if self._length > _ROWS_TRIED_SINGLY:
            waiting = [everything[: self._length // 2], everything[self._length // 2 :]]
        failing = []
        for _ in range(_TILED_REPLAYS):
            if not waiting:
                break
            group = waiting.pop(0)
            if fails(batches.with_rows(self._batch, [group[row % len(group)] for row in everything])):
                if len(group) == 1:
                    failing.append(group[0])
                else:
                    waiting += [group[: len(group) // 2], group[len(group) // 2 :]]
                    if len(waiting) > _ROWS_TRIED_SINGLY:
                        break
        return None if waiting else tuple(sorted(failing))

    def __str__(self) -> str:
        if self.rows is None:
            return "every row fails, also on its own" if self._all_fail else "no single row was found to blame"
        return f"{wording.listing(self.rows, 10)}, in a batch of {self._length:,} ({self._verdict})"
