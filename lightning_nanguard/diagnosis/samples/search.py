"""Finds bad samples by experiment: the batch passes without the suspects, and each of them fails among good samples."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from lightning_nanguard.diagnosis.replay.mode import ReplayMode
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.diagnosis.samples.builders import BatchBuilder, SampleBatchBuilder
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.micro_batches import MicroBatch

_OTHER_DRAWS = 5
"""Where chance has a part, a suspect has to fail with this many other random draws too."""
_GUESSES_TRIED = 3


class SampleSearch:
    """`replayer` makes the kind of replay in which the batch fails."""

    def __init__(self, builder: BatchBuilder, replayer: Replayer, kept: MicroBatch) -> None:
        self._builder, self._replayer = builder, replayer
        self._kept = replace(kept, obstacle="", versions=[])
        self._step_is_random = False
        self.fails_again = True
        """Whether the same samples fail when they are fetched again."""

    def fails(self, batch: Any, size: int | None = None, seed: int | None = None) -> bool:
        bound, mode = self._replayer.max_grad_norm, ReplayMode()
        if bound is not None and size:  # The mean of fewer samples is noisier.
            bound *= math.sqrt(self._builder.size / size)
        failure = replace(self._replayer, seed=seed, max_grad_norm=bound).run(self._kept, mode, batch).failure
        self._step_is_random |= mode.drew_random_numbers
        return failure is not None

    def run(self, guesses: Iterable[Sequence[int]], is_failing: Callable[[int, Sequence[int]], bool]) -> list[int]:
        """The failing slots. The callback gets a slot and all the suspects, and will usually call `self.is_failing`."""
        tried: list[Sequence[int]] = []
        for suspects in guesses:
            if not suspects or suspects in tried:
                continue
            tried.append(suspects)
            if self._passes_without(suspects) and (bad := [slot for slot in suspects if is_failing(slot, suspects)]):
                return bad
            if len(tried) == _GUESSES_TRIED:
                break
        self.fails_again = self.fails(self._builder.without(()))
        suspects = self._halve() if self.fails_again else []
        if not suspects or suspects in tried or not self._passes_without(suspects):
            return []
        return [slot for slot in suspects if is_failing(slot, suspects)]

    def _passes_without(self, suspects: Sequence[int]) -> bool:
        batch = self._builder.without(suspects)
        return batch is not None and not self.fails(batch)

    def is_failing(self, slot: int, suspects: Sequence[int], by_any_draw: bool = True) -> bool:
        """Put one suspect back into the batch that passes without them."""
        if not self.fails(self._builder.without([other for other in suspects if other != slot])):
            return False
        good = [other for other in range(self._builder.size) if other not in suspects]
        seen = samples.checksum(self._builder.around([slot], good)[0]) if by_any_draw else None
        for seed in range(_OTHER_DRAWS if by_any_draw else 0):
            self._builder.fetch_anew(slot)
            if not self._fails_around([slot], good, seed, unless_same_as=seen):
                return False
        return True

    def only_pads_others(self, slot: int) -> bool:
        """Whether it is the longest sample, and passes in a batch that needs no padding."""
        if not isinstance(builder := self._builder, SampleBatchBuilder) or builder.size == 1:
            return False
        with_it, without = (sum(map(math.prod, samples.shapes(builder.without(slots)))) for slots in ((), [slot]))
        try:
            return with_it > without and not self.fails(builder.filled_with(slot))
        except Exception:
            return False

    def _fails_around(
        self, slots: Sequence[int], good: Sequence[int], seed: int | None = None, unless_same_as: int | None = None
    ) -> bool:
        try:
            batch, size = self._builder.around(slots, good)
            is_same = unless_same_as is not None and not self._step_is_random
            return (is_same and samples.checksum(batch) == unless_same_as) or self.fails(batch, size, seed)
        except Exception:
            if not (isinstance(self._builder, SampleBatchBuilder) and self._builder.keep_size()):
                raise
        return self._fails_around(slots, good, seed)

    def _halve(self) -> list[int]:
        """The slots that fail among good samples. None, if those are more than half, as with broken weights."""
        size, depth = self._builder.size, self._builder.size.bit_length()
        waiting, good, suspects = [range(size // 2, size), range(size // 2)], list[int](), list[int]()
        while waiting:
            if not (group := waiting.pop()):
                continue
            if not self._fails_around(group, good):
                good += group
            elif len(group) == 1:
                suspects.append(group[0])
            else:
                waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
            if len(suspects) > max(1, size // 2) or (len(suspects) > depth and not good):
                return []
        return suspects
