"""The samples that were found to cause a fault."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_nanguard.core import wording

MAX_SAMPLES = 100_000
SampleId = Callable[[Any, int], str]
"""Gives the owner's name for a sample, from its dataset and its index there."""


@dataclass(kw_only=True)
class BadSample:
    """A sample, and all that is known about it. Checkpoints store the fields under these names."""

    stage: str = "train"
    loader: int | None = None
    """Its loader's place, where there are several."""
    index: int | None = None
    """Into that loader's dataset."""
    origin: str | None = None
    """The same sample behind any `Subset` and `ConcatDataset`."""
    ids: dict[str, str | int] = field(default_factory=dict)
    count: int = 1
    """In how many faults it had a part."""
    first_step: int = 0
    cause: str = ""
    is_fatal: bool = True
    """Whether it cost a step."""
    is_replaceable: bool = True
    """Not if its batch raised with another sample in its place, as where samples come in pairs."""
    dataset_size: int | None = None
    checksum: int | None = None
    """Of those of its contents that are the same at every fetch."""
    incidents: list[str] = field(default_factory=list)
    """Their ids."""

    @property
    def key(self) -> Hashable:
        return tuple(self.ids.items()) if self.index is None else self.index

    def __str__(self) -> str:
        ids = [f"{name} {value!r}" for name, value in self.ids.items()]
        details = ", ".join(filter(None, [self.origin, *ids]))
        where = "" if self.loader is None else f" of loader {self.loader}"
        if self.index is None:
            return details + where
        return f"dataset[{self.index}]{where}" + (f" ({details})" if details else "")


class BadSamples:
    """Those of a whole run, up to `MAX_SAMPLES`. Every rank holds the same."""

    def __init__(self, samples: Iterable[BadSample] = ()) -> None:
        self._by_loader: dict[tuple[str, int | None], dict[Hashable, BadSample]] = {}
        self.changes = 0
        """Grows whenever a sample is added or counted."""
        for sample in samples:
            self.add(sample)

    def __iter__(self) -> Iterator[BadSample]:
        return (sample for known in self._by_loader.values() for sample in known.values())

    def __len__(self) -> int:
        return sum(map(len, self._by_loader.values()))

    def of_loader(self, stage: str, loader: int | None) -> Mapping[Hashable, BadSample]:
        return self._by_loader.get((stage, loader), {})

    def give_new_chance(self) -> None:
        """After a resume the code may have been mended, so no sample is avoided until it has cost another step."""
        for sample in self:
            sample.is_fatal = False

    def take_ids_from(self, others: Iterable[BadSample]) -> None:
        for other in others:
            if (sample := self.of_loader(other.stage, other.loader).get(other.key)) is not None:
                sample.ids = sample.ids or other.ids

    def add(self, sample: BadSample) -> BadSample:
        """Add a sample or count it again, and return what is kept for it."""
        self.changes += 1
        known = self._by_loader.setdefault((sample.stage, sample.loader), {})
        old = known.get(sample.key)
        if old is not None and (old.origin, old.dataset_size) == (sample.origin, sample.dataset_size):
            old.count, old.checksum = old.count + 1, sample.checksum
            old.is_fatal |= sample.is_fatal
            return old
        if old is not None or len(self) < MAX_SAMPLES:
            known[sample.key] = sample
        return sample


@dataclass
class Blame:
    """What the samples have to do with one incident. It is stored under these names."""

    shown: list[str] = field(default_factory=list)
    """The first few of them, as the report names them."""
    samples: int = 0
    faults: int = 0
    """How many of the incident's faults were traced to a sample."""

    def describe(self, all_faults: int) -> str:
        more = self.samples - len(self.shown)
        rest = f" and {more:,} more" if self.shown else f"{more:,}"
        text = ", ".join(self.shown) + (f"{rest} in bad_samples.jsonl" if more else "")
        if all_faults <= 1 or not self.samples:
            return text
        who = "This one sample" if self.samples == 1 else "They"
        share = "all" if self.faults >= all_faults else f"{self.faults:,} of the"
        return f"{text}. {who} caused {share} {wording.count(all_faults, 'fault')}."
