"""Stands between a sampler and a loader's iterator, and sees the keys go by."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from lightning_nanguard.runtime.data.loaders import Loader, Part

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


class SamplerTap(_StandIn):
    """`begin_pass` is called whenever the loader starts over."""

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
