"""The one way to stand in for a method of one object. `patches.py` lists every use of it."""

import operator
from collections.abc import Callable
from typing import Any, Self

_ABSENT = object()


class Patch:
    """Sends the calls of `owner.name` to `wrapper`, which gets the original as its first argument.

    Patches come off in any order, even from under someone else's. A copy or a pickle of `owner` has none of them.
    """

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self.__wrapped__ = getattr(owner, name)
        self.wrapper: Callable[..., Any] | None = wrapper
        self.covered = vars(owner).get(name, _ABSENT)
        """What the instance itself held under the name."""
        self._table, self._name = vars(owner), name
        self._table[name] = self
        self._hiding = None if name == "__getstate__" else Patch(owner, "__getstate__", without_patches)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        self.wrapper = None
        while isinstance(top := self._table.get(self._name), Patch) and top.wrapper is None:
            if top.covered is _ABSENT:
                del self._table[self._name]
            else:
                self._table[self._name] = top.covered
        if self._hiding is not None:
            self._hiding.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()

    def __getattr__(self, name: str) -> Any:
        """Others mark and inspect methods: a scheduler does so with `Optimizer.step`."""
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """For an owner that copies its attributes without asking `__getstate__`."""
        return operator.getitem, ([self.__wrapped__], 0)


def without_patches(get_attributes: Callable[[], Any]) -> Any:
    """Wraps a method that returns an object's attributes."""
    attributes = get_attributes()
    if not isinstance(attributes, dict):
        return attributes
    plain = {}
    for name, value in attributes.items():
        while isinstance(value, Patch):
            value = value.covered
        if value is not _ABSENT:
            plain[name] = value
    return plain


def is_patched(owner: object, name: str, wrapper: Callable[..., Any]) -> bool:
    """Whether `wrapper`, or a `partial` of it, is the outermost patch."""
    top = vars(owner).get(name)
    return isinstance(top, Patch) and getattr(top.wrapper, "func", top.wrapper) is wrapper
