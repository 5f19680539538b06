"""Looks for the bad samples of one micro-batch, on one rank, with as few replays as show that they fail."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_nanguard.core.records import Diagnosis, fold_key
from lightning_nanguard.diagnosis import findings
from lightning_nanguard.diagnosis.replay.mode import NeedsCollective
from lightning_nanguard.diagnosis.replay.replayer import Failure, Replayer
from lightning_nanguard.diagnosis.samples.builders import BatchBuilder, RowBatchBuilder, SampleBatchBuilder
from lightning_nanguard.diagnosis.samples.search import SampleSearch
from lightning_nanguard.diagnosis.trace.errors import trace
from lightning_nanguard.runtime import batches, containers
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.data.fetcher import Fetcher
from lightning_nanguard.runtime.micro_batches import MicroBatch

Fields = frozenset[str]

_FETCHES = 8
"""A sample has to be non-finite in this many, or a random transform is taken to be the cause."""
_TRIALS_UNTIL_TRUSTED = 3


class EarlierResults:
    """What replays have shown about samples that are not finite in certain fields. A masked label does no harm."""

    def __init__(self) -> None:
        self._verdicts: Counter[tuple[Fields, bool]] = Counter()
        self.lone_culprits: set[int] = set()
        """The checksums of batches that were one bad sample. A copy of it needs no trial of its own."""

    def add(self, fields: Fields, is_failing: bool) -> None:
        self._verdicts[fields, is_failing] += 1

    def always(self, fields: Fields, fails: bool) -> bool:
        return self._verdicts[fields, fails] >= _TRIALS_UNTIL_TRUSTED and not self._verdicts[fields, not fails]


@dataclass(frozen=True)
class Fault:
    """The fault that a sample may have caused."""

    diagnosis: Diagnosis
    replayer: Replayer
    """It makes the kind of replay in which the fault shows."""
    fields: Sequence[str] = ()
    """Those of the batch that are not finite, though they are in healthy batches."""
    is_in_doubt: bool = False
    """Whether the cause is presumed, or was traced on another rank."""
    only_nonfinite: bool = False
    """The weights are in doubt, so a finite sample that fails may well be sound."""
    is_certain: bool = True
    """Whether each of the micro-batches is known to fail."""
    is_fatal: bool = True
    repairs: bool = False
    """Whether those that do are to get a `stand_in` with other samples."""
    may_replay: bool = True

    @property
    def is_input(self) -> bool:
        return self.diagnosis.cause.phase == "input"


class SampleTrial:
    def __init__(self, builder: BatchBuilder, kept: MicroBatch, fault: Fault, earlier: EarlierResults) -> None:
        self._builder, self._kept, self._fault, self._earlier = builder, kept, fault, earlier
        self._search = SampleSearch(builder, fault.replayer, kept)
        self.known: Sequence[int] = ()
        """The slots that have caused this very fault before."""
        self._holders: dict[int, Fields] = {}
        """The slots whose samples are not finite in themselves, and in which fields."""
        self.others: list[int] = []
        """The slots that fail for another reason."""
        self.was_chance = False
        """Whether the fault went away when the samples were fetched again."""
        self.refuses_others = False
        """Whether the step raised with other samples in the batch."""
        self.was_healthy_before = False
        """Whether a suspect has been in a healthy step, so that it takes these weights to make it fail."""

    def run(self) -> list[int]:
        """The failing slots."""
        fault = self._fault
        if fault.fields:
            self._find_holders()
        trusted = [slot for slot, fields in self._holders.items() if self._earlier.always(fields, fails=True)]
        certain = sorted({*self.known, *trusted})
        if (certain and len(trusted) == len(self._holders)) or not fault.may_replay:
            return certain
        if fault.only_nonfinite and not self._holders:
            return []
        contents = self._contents_if_alone()
        if contents in self._earlier.lone_culprits:
            return [0]
        is_blind = fault.is_input and not fault.replayer.runner.may_replay
        traced = [slot for slot, fields in self._holders.items() if fault.diagnosis.cause._field in fields or is_blind]
        try:
            has_no_peer = len(traced) == self._builder.size and self._builder.without(traced) is None
            if fault.replayer.runner.may_replay and not fault.replayer.runner.sharded and not has_no_peer:
                failing = self._search.run(self._guesses(), self._has_this_cause)
                self.was_chance = not self._search.fails_again
                self._earlier.lone_culprits.update([contents] if failing and contents is not None else [])
                return failing
        except NeedsCollective:
            pass
        except Exception:
            if not traced:
                raise
            self.refuses_others = True
        # This rank cannot replay the batch without them. The trace has shown that these hold what is fatal.
        return sorted({*certain, *traced})

    def _contents_if_alone(self) -> int | None:
        if self._builder.size > 1 or not containers.tensors_in(batch := self._kept.batch):
            return None
        contents = samples.checksum(batch)
        return contents if samples.checksum(self._builder.without(())) == contents else None

    # Samples that are not finite

    def _bad_fields(self, batch: Any) -> Fields:
        return batches.nonfinite_fields(batch).intersection(self._fault.fields)

    def _find_holders(self) -> None:
        builder, batch = self._builder, self._kept.batch
        rows = batches.nonfinite_rows(batch, self._fault.fields)
        for slots in (builder.slots_of(rows), range(builder.size)):  # A collate function may sort its samples.
            found = {slot: self._fields_of(slot) for slot in slots if slot not in self.known}
            self._holders = {slot: fields for slot, fields in found.items() if fields}
            if 0 < len(rows) <= len(self._holders) + len(self.known) or not self._fault.may_replay:
                break
        harmless = [slot for slot, fields in self._holders.items() if self._earlier.always(fields, fails=False)]
        self._holders = {slot: fields for slot, fields in self._holders.items() if slot not in harmless}

    def _fields_of(self, slot: int) -> Fields:
        builder = self._builder
        if isinstance(builder, RowBatchBuilder):
            return self._bad_fields(builder.around([slot], ())[0])
        if any(builder.ask(slot, Fetcher.is_finite, fetch > 0) for fetch in range(_FETCHES)):
            return frozenset()
        return self._bad_fields(builder.build(builder.keys_alone(slot)))

    # Replays

    def _guesses(self) -> Iterator[Sequence[int]]:
        builder, fault = self._builder, self._fault
        first = sorted({*self.known, *self._holders})
        yield first
        if builder.size == 1:
            yield [0]
        elif fault.replayer.max_grad_norm is not None:
            yield builder.slots_of(batches.outstanding_rows(self._kept.batch))
        elif not self._kept.why_not_replayable() and (taint := trace(fault.replayer, self._kept)[1].culprit):
            for _, rows in sorted(taint.row_guesses, key=lambda guess: (not guess[0], len(guess[1]))):
                yield sorted({*first, *builder.slots_of(rows)})

    def _has_this_cause(self, slot: int, suspects: Sequence[int]) -> bool:
        """Where several samples fail, each is traced on its own."""
        fault, cause = self._fault, self._fault.diagnosis.cause
        is_plain = slot in self.known or (fault.is_input and slot in self._holders)
        if (len(suspects) > 1 or fault.is_in_doubt) and (cause.op or fault.is_input) and not is_plain:
            batch = self._builder.without([other for other in suspects if other != slot])
            _, tracer = trace(fault.replayer, replace(self._kept, obstacle="", versions=[]), batch)
            if (taint := tracer.culprit) is None:
                return False
            traced = findings.traced(Failure("loss"), taint, "", 0)
            if traced.phase != "input" if fault.is_input else fold_key(traced)[1:] != fold_key(cause)[1:]:
                self.others.append(slot)
                return False
        return self._is_failing(slot, suspects)

    def _is_failing(self, slot: int, suspects: Sequence[int]) -> bool:
        if slot in self.known:
            return True
        if (fields := self._holders.get(slot)) is not None:
            if not self._earlier.always(fields, fails=True):
                self._earlier.add(fields, is_failing := self._search.is_failing(slot, suspects, by_any_draw=False))
                return is_failing
            return True
        if self._fault.only_nonfinite or (self._fault.is_input and not self._is_nonfinite_alone(slot)):
            return False
        is_op = not self._fault.is_input and self._fault.replayer.max_grad_norm is None
        if is_op and isinstance(self._builder, SampleBatchBuilder) and self._builder.has_passed(slot):
            self.was_healthy_before = True
            return False
        if is_op and isinstance(self._builder, SampleBatchBuilder) and self._builder.has_twin(slot, outside=suspects):
            return False  # The batch passes with this very sample in it.
        return self._search.is_failing(slot, suspects) and not (is_op and self._search.only_pads_others(slot))

    def _is_nonfinite_alone(self, slot: int) -> bool:
        """If a batch is padded with NaN, that is not the fault of its longest sample."""
        builder = self._builder
        if isinstance(builder, RowBatchBuilder):
            return True
        for _ in range(_FETCHES):
            builder.fetch_anew(slot)
            if not samples.nonfinite_values(builder.build(builder.keys_alone(slot))):
                return False
        return True
