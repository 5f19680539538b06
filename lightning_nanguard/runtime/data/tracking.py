"""Follows each batch of a `DataLoader` from its sampler, so that its samples are known."""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.samples import BadSamples, SampleId
from lightning_nanguard.runtime.data import internals
from lightning_nanguard.runtime.data.loaders import Loader, Part
from lightning_nanguard.runtime.patching import Wrapper, patch

UNNAMED = "Its bad samples are not named."
_BATCHES_IN_TRANSIT = 2  # A loop may fetch one ahead, to know which is the last.


Draw = Callable[[Part], Part]
"""Gets what the sampler drew for a batch, and returns what is to be fetched."""


class _StandIn:
    """Passes for `inner`, also with a stateful loader. A copy or a pickle of it is one of `inner`."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        for name in ("state_dict", "load_state_dict"):  # A check against a protocol does not ask `__getattr__`.
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.inner], 0)


class _Tap(_StandIn):
    """Sees a sampler's keys go by. `begin_pass` is called whenever the loader starts over."""

    def __init__(self, sampler: Any, loader: Loader, begin_pass: Callable[[], Draw]) -> None:
        super().__init__(sampler)
        self._loader, self._begin_pass = loader, begin_pass
        self._drawn: deque[Part] = deque(maxlen=loader.most_ahead + 1)

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Any]:
        self._loader.begin_pass()
        return _Pass(iter(self.inner), self._loader, self._begin_pass(), self._drawn)

    def delivered(self, ahead: int) -> Part | None:
        """The batch that the iterator has just handed out. Counting from the newest holds even if it skipped some."""
        while len(self._drawn) > ahead + 1:
            self._drawn.popleft()
        return self._drawn.popleft() if len(self._drawn) > ahead else None


class _Pass(_StandIn, Iterator[Any]):
    def __init__(self, iterator: Iterator[Any], loader: Loader, draw: Draw, drawn: deque[Part]) -> None:
        super().__init__(iterator)
        self._loader, self._draw, self._drawn = loader, draw, drawn

    def __next__(self) -> Any:
        drawn = next(self.inner)
        self._drawn.append(part := self._draw(Part(self._loader, None, self._loader.keys_in(drawn))))
        return self._loader.as_drawn(part.keys) if part.replaced and part.keys else drawn


class TrackedLoader:
    """The user's loader keeps its sampler. Only the iterators that it makes get a tap in its place."""

    def __init__(self, loader: DataLoader[Any], begin_pass: Callable[[], Draw], sample_id: SampleId | None) -> None:
        self.original, self._loader, self._begin_pass = loader, Loader(loader, sample_id), begin_pass
        self._sampler_name = "batch_sampler" if self._loader.collates else "sampler"
        self._in_transit: deque[tuple[Any, Part]] = deque(maxlen=_BATCHES_IN_TRANSIT)
        self._patches = ExitStack()
        patch(self._patches, loader, self._make_iterator, internals.MAKE_ITERATOR)
        if (iterator := internals.persistent_iterator(loader)) is not None:
            if (tap := self._new_tap()) is not None:
                setattr(iterator, internals.SAMPLER, tap)
            self._follow(iterator, tap)

    def _new_tap(self) -> _Tap | None:
        sampler = getattr(self.original, self._sampler_name)
        return _Tap(sampler, self._loader, self._begin_pass) if self._loader.has_keys else None

    def _make_iterator(self, original: Wrapper) -> Iterator[Any]:
        self._loader.note_settings(self.original)
        attributes = vars(self.original)
        sampler = attributes[self._sampler_name]
        if (tap := self._new_tap()) is not None:
            attributes[self._sampler_name] = tap
        try:
            iterator: Iterator[Any] = original()
        finally:
            attributes[self._sampler_name] = sampler
        if internals.is_torchs(iterator):
            self._follow(iterator, tap)
        return iterator

    def _follow(self, iterator: object, tap: _Tap | None) -> None:
        """A `Patch` would keep the iterator and its workers alive."""
        reference, next_batch = weakref.ref(iterator), getattr(type(iterator), internals.NEXT_BATCH)

        def deliver() -> Any:
            batch = next_batch(alive := reference())
            part = None if tap is None else tap.delivered(internals.batches_ahead(alive))
            self._in_transit.append((batch, part or Part(self._loader)))
            return batch

        vars(iterator)[internals.NEXT_BATCH] = deliver

    def claim(self, batch: Any) -> Part | None:
        """What is known about `batch`, if this loader gave that very object, and only once."""
        waiting = list(self._in_transit)  # A thread of the user's may be fetching ahead.
        places = [place for place, (each, _) in enumerate(waiting) if each is batch]
        if not places:
            return None
        for _ in range(places[0] + 1):
            self._in_transit.popleft()
        return waiting[places[0]][1] if len(places) == 1 else Part(self._loader)

    def claim_oldest(self) -> tuple[Any, Part] | None:
        """For a loader within a wrapper, which hands on copies of its batches in order."""
        return self._in_transit.popleft() if self._in_transit else None

    def begin_anew(self, ahead: int) -> None:
        """Forget what an earlier pass left unclaimed. The next fetches that many batches before it claims one."""
        self._in_transit = deque(maxlen=_BATCHES_IN_TRANSIT + ahead)

    def close(self) -> None:
        self._patches.close()
        self._in_transit.clear()
        self._loader.close()
        if (iterator := internals.persistent_iterator(self.original)) is not None:
            vars(iterator).pop(internals.NEXT_BATCH, None)
            if isinstance(tap := getattr(iterator, internals.SAMPLER, None), _Tap):
                setattr(iterator, internals.SAMPLER, tap.inner)


class Tracker:
    """Knows a run's loaders. Training swaps out the samples that `avoid` gives, before they are fetched."""

    def __init__(self, config: Config, avoid: Callable[[], BadSamples | None], sample_id: SampleId | None) -> None:
        self._config, self._avoid, self._sample_id, self._console = config, avoid, sample_id, Console(speaks=True)
        self._tracked: dict[int, TrackedLoader] = {}

    def _follow(self, loader: object, begin_pass: Callable[[], Draw]) -> TrackedLoader | None:
        if self._config.diagnose and isinstance(loader, DataLoader) and id(loader) not in self._tracked:
            with self._console.attempt("follow a loader", UNNAMED):
                self._tracked[id(loader)] = TrackedLoader(loader, begin_pass, self._sample_id)
        return self._tracked.get(id(loader))

    def _swap_out(self, number: int | None, part: Part) -> Part:
        """`number` is the loader's."""
        if part.keys is not None and (bad := self._avoid()) and (known := bad.of_loader("train", number)):
            with self._console.attempt("swap a bad sample out"):
                keys, replaced = part.loader.without_known(part.keys, known)
                if len(replaced) < len(keys) or self._config.on_bad_samples == "replace":
                    return part._replace(keys=keys, replaced=replaced)
        return part

    def _release(self, but: Iterable[int] = ()) -> None:
        """Let go of the loaders, but for those with these ids, so that they and their workers can be freed."""
        for key in self._tracked.keys() - but:
            self._tracked.pop(key).close()

    def close(self) -> None:
        self._release()
