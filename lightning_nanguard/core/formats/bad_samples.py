"""Bad samples as they are stored: in `bad_samples.jsonl` and in a callback's state."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter

from lightning_nanguard.core import files
from lightning_nanguard.core.samples import BadSample, BadSamples

FILE = "bad_samples.jsonl"
_LISTED = ("stage", "loader", "index", "origin", "ids", "count", "first_step", "cause")
_ADAPTER = TypeAdapter(BadSample)


def to_dicts(samples: BadSamples) -> list[dict[str, Any]]:
    """For a checkpoint, and so without ids."""
    indexed = (sample for sample in samples if sample.index is not None)
    return [_ADAPTER.dump_python(sample, exclude={"ids"}) for sample in indexed]


def from_dicts(stored: Iterable[Any]) -> BadSamples:
    return BadSamples(map(_ADAPTER.validate_python, stored))


def read(folder: str) -> BadSamples:
    with files.opened(files.join(folder, FILE), "rb") as file:
        return from_dicts(map(json.loads, file))


def write(folder: str, samples: BadSamples) -> None:
    lines = (json.dumps({key: getattr(sample, key) for key in _LISTED}, ensure_ascii=False) for sample in samples)
    files.write(files.join(folder, FILE), "".join(f"{line}\n" for line in lines))
