"""The samples of a faulty batch, and other batches made of them. A sample's place in the batch is its slot."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from torch import distributed

from lightning_nanguard.core.samples import BadSample, BadSamples
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents
from lightning_nanguard.runtime import batches, containers
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.data.fetcher import Fetcher, Keys
from lightning_nanguard.runtime.data.loaders import Part, Source, substitute
from lightning_nanguard.runtime.micro_batches import MicroBatch

T = TypeVar("T")

_SMALL_BATCH = 4


class RowBatchBuilder:
    """For a batch whose samples cannot be fetched again. Its rows stand for them."""

    def __init__(self, batch: Any) -> None:
        self._batch, self.size = batch, batches.length(batch) or 0

    def slots_of(self, rows: Collection[int]) -> list[int]:
        """The slots that these rows of the batch are likely to be."""
        return list(rows)

    def without(self, slots: Collection[int]) -> Any:
        """The batch with good samples in these slots, or `None` if there are none to put there."""
        order = substitute(range(self.size), sorted(slots), iter(()))
        return order and batches.with_rows(self._batch, order)

    def around(self, slots: Sequence[int], good: Sequence[int]) -> tuple[Any, int]:
        """A batch, as small as is safe, of these samples and some that are `good`. Also how many it has."""
        rows = [*slots, *good]
        return batches.with_rows(self._batch, [rows[row % len(rows)] for row in range(self.size)]), self.size

    def fetch_anew(self, slot: int) -> None:
        """Let any random transform draw again for this sample, and for those that `around` puts beside it."""

    def ids(self, slot: int) -> samples.Ids:
        return samples.pick_ids(batches.row_fields(self._batch, slot))


class SampleBatchBuilder:
    """Fetches the samples again, and collates them. It is for use within a replay's sandbox."""

    def __init__(
        self, kept: MicroBatch, source: Source, known: BadSamples, stage: str, deadline: Deadline, held: ModuleContents
    ) -> None:
        self._kept, self._source, self.deadline, self._held = kept, source, deadline, held
        self._parts, self._stage = source.known_parts, stage
        self._keys = [list(part.keys or ()) for part in self._parts]
        self._known = [known.of_loader(stage, part.number) for part in self._parts]
        self._slots = [(which, place) for which, keys in enumerate(self._keys) for place in range(len(keys))]
        self._can_shrink = True
        self.size = len(self._slots)

    # One sample

    def part(self, slot: int) -> Part:
        return self._parts[self._slots[slot][0]]

    def key(self, slot: int) -> Any:
        which, place = self._slots[slot]
        return self._keys[which][place]

    def place(self, slot: int) -> int:
        """Within its own loader's batch."""
        return self._slots[slot][1]

    def known(self, slot: int) -> BadSample | None:
        return self.part(slot).loader.recognize(self.key(slot), self._known[self._slots[slot][0]])

    def has_passed(self, slot: int) -> bool:
        return self.part(slot).loader.has_passed(self.key(slot), self._stage)

    def has_twin(self, slot: int, outside: Collection[int]) -> bool:
        """Whether the same sample was drawn for another slot too."""
        others = (other for other in range(self.size) if other not in outside and self.part(other) is self.part(slot))
        return repr(self.key(slot)) in {repr(self.key(other)) for other in others}

    def ask(self, slot: int, function: Callable[..., T], *arguments: Any) -> T:
        """`function` gets the fetcher of the slot's loader, its key, and `arguments`."""
        return self.ask_loader(self._slots[slot][0], function, self.key(slot), *arguments)

    def ask_loader(self, which: int, function: Callable[..., T], *arguments: Any) -> T:
        self.deadline.check()
        return self._parts[which].loader.ask(function, *arguments, check=self.deadline.check)

    def fetch_anew(self, slot: int) -> None:
        which = self._slots[slot][0]
        self.ask_loader(which, Fetcher.forget, self.key(slot), *islice(self._spares(which), _SMALL_BATCH))

    def good_key(self, slot: int) -> Any:
        """Of a finite sample from the same loader, or `None`."""
        which = self._slots[slot][0]
        keys = [*islice(self._spares(which), 1), *self._keys[which][:_SMALL_BATCH]]
        return next((key for key in keys if self.ask_loader(which, Fetcher.is_finite, key)), None)

    def slots_of(self, rows: Collection[int]) -> list[int]:
        return [slot for slot, (which, place) in enumerate(self._slots) if place in rows or len(self._keys[which]) == 1]

    # Batches

    def collate(self, keys: Sequence[Keys]) -> list[Any]:
        return [self.ask_loader(which, _collate, own) for which, own in enumerate(keys)]

    def assemble(self, collated: Sequence[Any]) -> Any:
        mode = ReplayMode()
        mode.deadline, mode.module_contents = self.deadline, self._held
        assert self._source.assemble is not None
        with mode:
            return self._source.assemble(collated)

    def build(self, keys: Sequence[Keys]) -> Any:
        return self.assemble(self.collate(keys))

    def _spares(self, which: int) -> Iterator[Any]:
        known: Mapping[Hashable, BadSample] = self._known[which]
        return self._parts[which].loader.spares(self._keys[which], known)

    def _places(self, slots: Collection[int], which: int) -> list[int]:
        return [place for part, place in map(self._slots.__getitem__, slots) if part == which]

    def keys_without(self, slots: Collection[int]) -> list[Keys] | None:
        found = [substitute(keys, self._places(slots, at), self._spares(at)) for at, keys in enumerate(self._keys)]
        return None if None in found else [keys for keys in found if keys is not None]

    def without(self, slots: Collection[int]) -> Any:
        try:
            return (keys := self.keys_without(slots)) and self.build(keys)
        except Exception:
            if not any(part.loader.mixes for part in self._parts):
                raise
        for part in self._parts:  # Samples of other batches may have other shapes.
            part.loader.mixes = False
        return (keys := self.keys_without(slots)) and self.build(keys)

    def around(self, slots: Sequence[int], good: Sequence[int]) -> tuple[Any, int]:
        chosen = []
        for which, keys in enumerate(self._keys):
            size = min(len(keys), _SMALL_BATCH) if self._can_shrink else len(keys)
            own = [keys[place] for place in self._places(slots, which)]
            others = [*islice(self._spares(which), size), *(keys[place] for place in self._places(good, which))]
            own = own + others[: max(0, size - len(own))] or keys[:1]
            chosen.append(own if self._can_shrink else [own[place % len(own)] for place in range(size)])
        return self.build(chosen), sum(map(len, chosen))

    def keep_size(self) -> bool:
        """Make only full batches from now on, for a step that takes no others. Return whether that is a change."""
        could, self._can_shrink = self._can_shrink, False
        return could

    def keys_alone(self, slot: int) -> list[Keys]:
        """The sample by itself. Any other loader has to give one too."""
        mine = self._slots[slot][0]
        return [
            [self.key(slot) if which == mine else next(self._spares(which), keys[0])]
            for which, keys in enumerate(self._keys)
        ]

    def filled_with(self, slot: int) -> Any:
        """The batch with this sample in every slot of its loader."""
        mine = self._slots[slot][0]
        return self.build([[self.key(slot)] * len(keys) if at == mine else keys for at, keys in enumerate(self._keys)])

    def lacking_fields(self) -> list[str]:
        """Those that the step got and a batch made anew has not, as where `on_train_batch_start` adds one."""
        made = containers.named_tensors(self.build(self._keys))
        return [name for name in containers.named_tensors(self._kept.batch) if name not in made]

    def repaired(self, keys: Sequence[Keys]) -> MicroBatch | None:
        """The micro-batch with these samples, if it can be made just as the first was."""
        if self._source.was_edited or not _is_alike(batch := self.build(keys), self._kept.batch):
            return None
        source = self._source.with_keys(keys)
        return replace(self._kept, kept=batch, versions=[], obstacle="", is_on_host=False, source=source, apart=None)


BatchBuilder = RowBatchBuilder | SampleBatchBuilder


def _collate(fetcher: Fetcher, keys: Keys) -> Any:
    """The mode stops a collective, which a collate function may hold too. It is slow, so it is used sparingly."""
    may_communicate = distributed.is_available() and distributed.is_initialized() and not fetcher.runs_only_torch
    with ReplayMode() if may_communicate else nullcontext():
        return fetcher.collate(keys)


def _is_alike(batch: Any, other: Any) -> bool:
    def kinds(each: Any) -> set[tuple[Any, ...]]:
        return {(tensor.dtype, tensor.dim(), tensor.device) for tensor in containers.tensors_in(each)}

    return type(batch) is type(other) and kinds(batch) == kinds(other)
