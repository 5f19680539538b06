"""Adds the bad samples to a diagnosis and, where asked, makes the micro-batches anew without them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from lightning_nanguard.core import wording
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import MAX_SAMPLES_LISTED, Diagnosis, Stage, finding_of, fold_key
from lightning_nanguard.core.samples import BadSample
from lightning_nanguard.diagnosis.experiments.rows import batch_with_rows
from lightning_nanguard.diagnosis.repeats import Backoff
from lightning_nanguard.diagnosis.replay.mode import Deadline, Interruption, NeedsCollective, reason
from lightning_nanguard.diagnosis.samples.builders import RowBatchBuilder, SampleBatchBuilder
from lightning_nanguard.diagnosis.samples.notes import Notes, describe_sample
from lightning_nanguard.diagnosis.samples.trial import EarlierResults, Fault, SampleTrial
from lightning_nanguard.runtime import batches
from lightning_nanguard.runtime.data.fetcher import Fetcher
from lightning_nanguard.runtime.data.loaders import Part, Source
from lightning_nanguard.runtime.data.samples import as_index
from lightning_nanguard.runtime.data.worker import WorkerError
from lightning_nanguard.runtime.micro_batches import MicroBatch

_BY_ROWS = "The rows of the batch stand in for its samples."


@dataclass
class _Found:
    """On one rank."""

    failing: int = 0
    samples: list[BadSample] = field(default_factory=list)
    """The bad ones that have a name."""
    notes: Notes = field(default_factory=Notes)
    is_repaired: bool = True
    """Whether every micro-batch with a bad sample has a stand-in."""
    has_other_cause: bool = False


Gather = Callable[[_Found], list[_Found]]


class SampleFinder:
    """A search that finds nothing is made ever more rarely for the same cause. One that finds a sample is not.

    `gather` joins what the ranks have found. With one, all ranks call `find` together.
    """

    def __init__(
        self, config: Config, history: RunHistory, console: Console, stage: Stage, gather: Gather = lambda mine: [mine]
    ) -> None:
        self._console = console
        self._config, self._history, self._stage, self._gather = config, history, stage, gather
        self._earlier: defaultdict[Hashable, EarlierResults] = defaultdict(EarlierResults)
        self._backoffs: defaultdict[Hashable, Backoff] = defaultdict(Backoff)

    def find(self, fault: Fault, micro_batches: Sequence[MicroBatch]) -> Diagnosis:
        diagnosis, cause, repairs, is_fatal = fault.diagnosis, fault.diagnosis.cause, fault.repairs, fault.is_fatal
        key = fold_key(cause)
        has_enough = len(self._history.bad_samples) >= MAX_SAMPLES_LISTED and not repairs
        if not self._config.diagnose or cause.phase == "state" or (has_enough and not is_fatal):
            return diagnosis
        if fault.replayer.runner.sharded and cause.phase != "input":  # Only the trace of all ranks can name one there.
            return diagnosis
        may_replay = not self._backoffs[key].skips() and not has_enough
        fault = replace(fault, may_replay=may_replay)
        mine = _Found()
        for kept in micro_batches if may_replay or fault.fields else ():
            try:
                self._look_into(kept, fault, mine)
            except (Exception, Interruption) as error:
                if isinstance(error, Exception):
                    self._console.failed("look for the bad samples", error, "They are not named.")
                mine.notes.failed(reason(error))
                mine.is_repaired = False
        found = self._gather(mine)
        failing = sum(each.failing for each in found)
        if failing or any(each.has_other_cause for each in found):
            del self._backoffs[key]
        elif may_replay:
            self._backoffs[key].note_in_vain()
        notes = next((each for each in found if each.failing), found[min(cause.rank or 0, len(found) - 1)]).notes
        return replace(
            diagnosis,
            cause=notes.added_to(cause),
            samples=tuple(replace(sample, is_fatal=is_fatal) for each in found for sample in each.samples),
            failing_samples=failing * is_fatal,
            has_other_cause=any(each.has_other_cause for each in found),
            is_repaired=repairs and failing > 0 and all(each.is_repaired for each in found),
        )

    def _look_into(self, kept: MicroBatch, fault: Fault, found: _Found) -> None:
        if (source := kept.source) is None or kept.iterated or kept.kept is None or not _may_fail(kept, fault):
            return None
        with ExitStack() as stack:
            for part in (parts := source.known_parts):
                stack.enter_context(part.loader.fetching())
            if source.assemble is None and len(parts) == len(source.parts):
                source = replace(source, assemble=batches.converter(source.given, kept.batch))
            if source.assemble and parts and all(self._can_fetch(part, fault.replayer.deadline) for part in parts):
                try:
                    return self._look_into_samples(kept, source, fault, found)
                except WorkerError as error:
                    self._console.failed("fetch a sample again", error, _BY_ROWS)
            return self._look_into_rows(kept, source, fault, found)

    def _can_fetch(self, part: Part, deadline: Deadline) -> bool:
        """A forked process cannot use CUDA, or a connection that the dataset holds."""
        deadline.check()
        try:
            if part.loader.can_fetch and part.keys:
                part.loader.ask(Fetcher.is_finite, part.keys[0], check=deadline.check)
        except Exception as error:
            self._console.failed("fetch a sample again", error, _BY_ROWS)
            part.loader.give_up()
        return part.loader.can_fetch

    def _look_into_samples(self, kept: MicroBatch, source: Source, fault: Fault, found: _Found) -> None:
        diagnosis, deadline = fault.diagnosis, fault.replayer.deadline
        incident = self._history.find(diagnosis.cause, self._stage)
        with fault.replayer.rewound(kept, [source.datamodule] if source.datamodule else []) as held:
            builder = SampleBatchBuilder(kept, source, self._history.bad_samples, self._stage, deadline, held)
            known = {slot: sample for slot in range(builder.size) if (sample := builder.known(slot)) is not None}
            again = [slot for slot, sample in known.items() if incident and incident._id in sample.incidents]
            test = SampleTrial(builder, kept, fault, self._earlier[fold_key(diagnosis.cause)])
            test.known = again
            try:
                failing = test.run()
            except Exception:
                if not (lacking := builder.lacking_fields()):
                    raise
                found.notes.failed(f"made anew, the batch lacks {wording.listing(lacking)}")
                found.is_repaired = False
                return
            if not (self._history.applied or fault.is_input) and len(failing) > max(1, builder.size // 4):
                failing = []  # With no healthy step to compare with, so many point to the code.
            if test.was_chance:
                found.notes.was_chance(fault.is_input)
            elif not failing and test.was_healthy_before:
                found.notes.was_healthy_before()
            elif not failing and fault.is_input and incident is None:
                found.notes.follow_collation(builder)
            is_replaceable = not test.refuses_others and all(known[slot].is_replaceable for slot in again)
            for slot in failing:
                if slot in again:
                    sample = known[slot]
                else:
                    sample = describe_sample(builder, slot, with_ids=self._config.save_reproductions != 0)
                    how = found.notes.follow_sample(builder, slot) if fault.is_input else None
                    sample = self._completed(sample, builder.part(slot), diagnosis, how)
                sample.is_replaceable = is_replaceable
                found.samples += [sample] if sample.index is not None or sample.ids else []
            if failing and builder.size > 1 and (diagnosis.cause.rows is None or batch_with_rows(kept) is None):
                found.notes.positions([builder.place(slot) for slot in failing], builder.size)
            found.failing += len(failing)
            if failing and (others := sorted(set(test.others))):
                mine, rest = (builder.repaired(builder.keys_without(out) or ()) for out in (others, failing))
                kept.apart = (mine, rest) if mine and rest else None
            found.has_other_cause |= bool(test.others)
            if failing and fault.repairs:
                has_good_ones = len(failing) < builder.size or self._config.on_bad_samples == "replace"
                keys = builder.keys_without(failing)
                kept.stand_in = builder.repaired(keys) if keys and is_replaceable and has_good_ones else None
                found.is_repaired &= kept.stand_in is not None

    def _completed(self, sample: BadSample, part: Part, diagnosis: Diagnosis, how: str | None = None) -> BadSample:
        with self._console.attempt("call `sample_id`", "Samples are named by their indices."):
            sample.ids = part.loader.name(sample.index) | sample.ids
        cause = how or finding_of(diagnosis.cause).headline
        return replace(sample, stage=self._stage, first_step=diagnosis.position.global_step, cause=cause)

    def _look_into_rows(self, kept: MicroBatch, source: Source, fault: Fault, found: _Found) -> None:
        """The ids in the batch name a sample, and so does its index if the rows are known to be in order."""
        if len(source.parts) > 1 or kept.why_not_replayable() or (batch := batch_with_rows(kept)) is None:
            return
        builder, diagnosis, (part,) = RowBatchBuilder(batch), fault.diagnosis, source.parts
        has_ids = bool(builder.size and builder.ids(0))
        indices = list(map(as_index, part.keys)) if part.keys and part.loader.keeps_order else []
        indices = indices if len(indices) == builder.size else []
        keeps_ids = self._config.save_reproductions != 0
        can_repair = (has_ids or part.loader.collates) and batches.is_regular(batch)
        has_names = (has_ids and keeps_ids) or indices
        if not (has_names or (fault.repairs and can_repair) or diagnosis.cause.phase == "outlier"):
            return
        failing = (test := SampleTrial(builder, kept, fault, self._earlier[fold_key(diagnosis.cause)])).run()
        found.failing += len(failing)
        for slot in failing:
            index, ids = indices[slot] if indices else None, builder.ids(slot) if keeps_ids else {}
            origin, size = (None, None) if index is None else part.loader.describe(index)
            sample = BadSample(loader=part.number, index=index, ids=ids, origin=origin, dataset_size=size)
            found.samples += [self._completed(sample, part, diagnosis)] if index is not None or ids else []
        if failing and fault.repairs:
            repaired = builder.without(failing)
            if can_repair and not test.refuses_others and repaired is not None:
                kept.stand_in = replace(kept, kept=repaired, versions=[], is_on_host=False)
            found.is_repaired &= kept.stand_in is not None


def _may_fail(kept: MicroBatch, fault: Fault) -> bool:
    """Of several micro-batches or ranks, most have no part in a fault."""
    if fault.is_certain:
        return True
    if fault.is_input and fault.fields:
        return bool(batches.nonfinite_fields(kept.batch).intersection(fault.fields))
    if not fault.may_replay or fault.replayer.runner.sharded:
        return False
    try:
        return bool(kept.why_not_replayable() or fault.replayer.fails(kept))
    except NeedsCollective:
        return False
