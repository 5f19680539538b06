"""Follows the loaders of a plain loop, to know which samples each call of the loss gets."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from lightning_nanguard.runtime.data.loaders import Part, Source
from lightning_nanguard.runtime.data.tracking import TrackedLoader

T = TypeVar("T")


class Followed(Generic[T]):
    """Like the loader, it begins a pass at each `iter`, which may draw a seed. `next` works on it too."""

    def __init__(self, loader: Any, begin_pass: Callable[[Any], Iterator[Any]]) -> None:
        self._loader, self._begin_pass = loader, begin_pass
        self._begun: Iterator[T] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[T]:
        if self._begun is not None:
            return self._begun
        next(batches := self._begin_pass(self._loader))
        return batches

    def __next__(self) -> T:
        self._begun = iter(self)
        return next(self._begun)


class Following:
    def __init__(self, track: Callable[[Any, int | None], TrackedLoader | None]) -> None:
        self._track, self._claims, self._passes = track, 0, 0
        self._drawn: dict[object, tuple[Any, Part]] = {}
        """The latest batch of each pass that is under way."""
        self.epoch, self.has_stepped = 0, False
        """A pass without a step, such as validation's, is no epoch."""
        self.batch_idx: int | None = None

    def follow(self, loader: Iterable[T]) -> Followed[T]:
        return Followed(loader, self._one_pass)

    def _one_pass(self, loader: Iterable[Any]) -> Iterator[Any]:
        """It yields `None` first, once the pass has begun."""
        key, number, claims, is_in_step = object(), self._passes or None, -1, True
        if number is None:
            self.epoch, self.has_stepped = self.epoch + self.has_stepped, False
        tracked, batches = self._track(loader, number), enumerate(loader)  # That calls `iter`, once.
        self._passes += 1
        try:
            yield None
            for self.batch_idx, batch in batches:
                # A loop that draws twice for one loss, as a prefetcher does, is not using the latest batch.
                is_in_step, claims = is_in_step and claims != self._claims, self._claims
                self._drawn.pop(key, None)
                if tracked is not None and (drawn := tracked.claim_oldest()) is not None and is_in_step:
                    self._drawn[key] = drawn[0], drawn[1]._replace(number=number) if number else drawn[1]
                yield batch
        finally:
            self._passes -= 1
            self._drawn.pop(key, None)

    def claim(self) -> Source | None:
        self._claims += 1
        if not self._drawn:
            return None
        given, parts = zip(*self._drawn.values(), strict=True)
        return Source(parts, None, given=given)
