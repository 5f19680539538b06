"""Standing in for a method on one object, for as long as it is needed.

Lightning has no hook around the optimizer step or ahead of a checkpoint, so the guard wraps those methods on the
instances of one fit, and never on a class.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

_ABSENT = object()


@contextmanager
def replaced_item(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Set an entry, and then put back what was there, unless someone else has set it since."""
    previous = table.get(key, _ABSENT)
    table[key] = value
    try:
        yield
    finally:
        if table.get(key) is value:
            if previous is _ABSENT:
                del table[key]
            else:
                table[key] = previous


def replaced(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    return replaced_item(vars(owner), name, value)


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of a method to `wrapper`, which gets the original as its first argument."""
    return replaced(owner, name, partial(wrapper, getattr(owner, name)))


@contextmanager
def restored(owner: object, **values: Any) -> Iterator[None]:
    """Set some attributes, and afterwards put back all of them, whoever changed them."""
    saved = vars(owner).copy()
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(saved)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a method that must have no effect."""
