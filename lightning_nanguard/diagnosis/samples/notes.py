"""Puts what was measured about samples into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning_nanguard.core import wording
from lightning_nanguard.core.finding import Fact
from lightning_nanguard.core.records import Cause, with_facts
from lightning_nanguard.core.samples import BadSample
from lightning_nanguard.diagnosis import findings
from lightning_nanguard.diagnosis.samples.builders import SampleBatchBuilder
from lightning_nanguard.diagnosis.samples.loading import Maker, find_maker
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.data.fetcher import Fetcher, Keys

_LOADING = "Loading"
_FIX_THE_LINE = "Make this line safe for such a sample, for example by clamping a divisor, or drop the sample."
_FIX_THE_PIPELINE = (
    "Look in the collate function and in the random transforms for a division by something that can be 0, or a"
    " logarithm or a root of it. Dropping samples will not help."
)


def describe_sample(builder: SampleBatchBuilder, slot: int, with_ids: bool) -> BadSample:
    part, key = builder.part(slot), builder.key(slot)
    sample = BadSample(loader=part.number, index=samples.as_index(key))
    if with_ids:
        own_key = {"key": wording.printable(f"{key!s:.200}")} if sample.index is None else {}
        sample.ids = builder.ask(slot, Fetcher.ids) | own_key
    if sample.index is not None:
        sample.origin, sample.dataset_size = part.loader.describe(sample.index)
        sample.checksum = builder.ask(slot, Fetcher.fingerprint)
        part.loader.note_checked(sample)
    return sample


@dataclass
class Notes:
    """What a search adds to the cause. It describes the first thing that it is told of each kind."""

    facts: dict[str, list[Fact]] = field(default_factory=dict)
    changes: dict[str, Any] = field(default_factory=dict)

    def added_to(self, cause: Cause) -> Cause:
        facts = [fact for group in self.facts.values() for fact in group]
        return with_facts(replace(cause, **self.changes), *facts) if facts else cause

    def failed(self, why: str) -> None:
        self.facts.setdefault("failed", [("Cut short", f"the search for the samples: {why}")])

    def positions(self, places: Sequence[int], size: int) -> None:
        """For a batch whose rows are no samples, or in which none was found."""
        if "Position" not in self.facts:
            self.facts["Position"] = [("Position", f"{wording.listing(places, 10)} among the batch's {size:,} samples")]
            self.changes["rows"] = tuple(places)

    def was_chance(self, is_input: bool) -> None:
        if is_input:
            text = "fetched again, the same samples are finite. A random transform or the collate function made this"
            self._loading(f"{text}, and no sample is to blame", advice=_FIX_THE_PIPELINE)
        else:
            self._loading("fetched again, the same samples do not fail, so none of them is named")

    def was_healthy_before(self) -> None:
        text = "the sample that fails has been in a healthy step, so it is not named"
        self.facts.setdefault("Earlier", [("Earlier", text)])

    def follow_sample(self, builder: SampleBatchBuilder, slot: int) -> str:
        """Say how a bad sample comes to be non-finite."""
        if not builder.ask(slot, Fetcher.is_finite):
            what, maker = builder.ask(slot, _follow_fetch, builder.good_key(slot))
            how = f"{what} as stored: no op of torch or NumPy computes that" if maker is None else ""
            how = how or f"{what} because of {maker} in the dataset's `__getitem__`"
        else:
            maker, where = _find_later_maker(builder, builder.keys_alone(slot))
            how = f"the sample is finite until {f'{maker} in ' if maker else ''}{where}"
        self._loading(how, maker, _FIX_THE_LINE if maker and maker.line else None)
        return how

    def follow_collation(self, builder: SampleBatchBuilder) -> None:
        """For a batch that is not finite, though no sample is to blame."""
        if all(builder.ask(slot, Fetcher.is_finite) for slot in range(builder.size)):
            maker, where = _find_later_maker(builder, builder.keys_without(()) or ())
            if maker is not None:
                self._loading(f"every sample is finite until {maker} in {where}", maker, _FIX_THE_PIPELINE)
            else:
                self.was_chance(is_input=True)

    def _loading(self, text: str, maker: Maker | None = None, advice: str | None = None) -> None:
        if _LOADING in self.facts:
            return
        self.facts[_LOADING] = [(_LOADING, text)]
        self.changes |= {"advice": advice} if advice else {}
        if maker is not None and maker.line is not None:
            self.facts[_LOADING] += [*findings.source_line("Where", maker.line), ("Inputs", maker.inputs)]
            self.changes |= {"op": maker.op, "file": maker.line[0], "line": maker.line[1]}


def _follow_fetch(fetcher: Fetcher, key: Any, good: Any) -> tuple[str, Maker | None]:
    name, value = next(iter(samples.nonfinite_values(fetcher.sample(key)).items()))
    load_good = None if good is None else partial(fetcher.sample, good, anew=True)
    what = f"`{name}` is not finite{samples.columns(value, most_dims=2)}"
    return what, find_maker(partial(fetcher.sample, key, anew=True), load_good)


def _follow_collate(fetcher: Fetcher, keys: Keys) -> Maker | None:
    return find_maker(partial(fetcher.collate, keys), None)


def _find_later_maker(builder: SampleBatchBuilder, keys: Sequence[Any]) -> tuple[Maker | None, str]:
    for which, batch in enumerate(collated := builder.collate(keys)):
        if samples.nonfinite_values(batch):
            return builder.ask_loader(which, _follow_collate, keys[which]), "the collate function"
    maker = find_maker(partial(builder.assemble, collated), None, builder.deadline)
    is_cast = maker is not None and maker.line is None and maker.op == "_to_copy"
    return (None, "its cast to the run's precision") if is_cast else (maker, "a batch transfer hook")
