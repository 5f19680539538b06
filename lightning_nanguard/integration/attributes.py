"""Putting an object's attributes back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def restored(owner: object, **values: Any) -> Iterator[None]:
    """Set some attributes, and afterwards put back all of them, whoever changed them."""
    saved = vars(owner).copy()
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(saved)
