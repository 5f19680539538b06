"""The records that a run writes for the tab, and that the tab reads.

A record is a zlib stream: a line of JSON, and then the arrays that it lays out. TensorBoard keeps only a
sample of each tag's values, but never fewer than ten, so a tag takes ten records and the next ten get a new one.
"""

import json
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_nanguard.core import tags

VERSION = 1
RECORDS_PER_TAG = 10
_MAX_UNPACKED_BYTES = 256_000_000

OVERFLOW, FAULT, ROLLBACK, HALT, SPIKE = 1, 2, 4, 8, 16
"""The bits of a step's marks."""

LAYER_CHANNELS = tuple(
    f"{side}_{value}" for side in ("output", "gradient") for value in ("peak", "nonfinite", "underflow", "headroom")
)

NOT_FINITE = 2**16 - 1
"""A code that the page gets in place of a gradient's norm."""
_CODES_PER_OCTAVE = 64
_CODE_OF_ONE = 2**15


@dataclass(frozen=True)
class Record:
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


class NewerFormatError(ValueError):
    """The record comes from a later release."""


def tag(fit_id: str, number: int) -> str:
    return f"{tags.PLUGIN}/tab/{fit_id}/{number // RECORDS_PER_TAG:06d}"


def fit_of(tag: str) -> str:
    return tag.rpartition("/")[0].rpartition("/")[2]


def encode(record: Record) -> bytes:
    layout = {name: [array.dtype.str, array.shape] for name, array in record.arrays.items()}
    header = json.dumps({"version": VERSION, **record.header, "arrays": layout})
    return zlib.compress(b"".join([header.encode(), b"\n", *(a.tobytes() for a in record.arrays.values())]), level=1)


def decode(data: bytes) -> Record:
    stream = zlib.decompressobj()
    line, _, values = stream.decompress(data, _MAX_UNPACKED_BYTES).partition(b"\n")
    if not stream.eof:
        raise ValueError("the record is cut short, or too large")
    header = json.loads(line)
    if header["version"] > VERSION:
        raise NewerFormatError(f"format version {header['version']}")
    arrays, offset = {}, 0
    for name, (dtype, shape) in header.pop("arrays").items():
        arrays[name] = np.frombuffer(values, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    _check(header, arrays)
    return Record(header, arrays)


def _check(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Raise unless a record has everything that the tab relies on."""
    layers = header["kind"] == "layers"
    _require(header, fit=str, lineage=list, first_step=int, started=float, number=int)
    _require(header, **{"step": int} if layers else {"totals": dict, "status": str, "incidents": list})
    names = [*header["lineage"], *header.get("parameters", []), *header.get("modules", [])]
    if layers:
        shapes: dict[str, tuple[Any, ...]] = {"layers": ("<u2", len(arrays["layers"]), len(LAYER_CHANNELS))}
    else:
        _require(header["totals"], steps=int, faults=int, overflows=int, skipped_steps=int, rollbacks=int)
        for incident in header["incidents"]:
            _require(incident, id=str, step=int, action=str, count=int, phase=str, title=str, report=str)
        columns, width = arrays["grad_norm"].shape
        steps, weighed = len(arrays["steps"]), len(arrays["weight_steps"])
        shapes = {
            "steps": ("<i8", steps),
            "loss_and_scale": ("<f4", steps, 2),
            "marks": ("<i8", len(arrays["marks"]), 2),
            "columns": ("<i8", columns, 2),
            "grad_norm": ("<u2", columns, width),
            "nonfinite": ("<u2", columns, width),
            "weight_steps": ("<i8", weighed),
            "weight_norm": ("<u2", weighed, width),
        }
    found = {name: (array.dtype.str, *array.shape) for name, array in arrays.items()}
    if found != shapes or not all(isinstance(name, str) for name in names):
        raise ValueError("the record's arrays or names are malformed")


def _require(values: dict[str, Any], **kinds: type) -> None:
    if wrong := [key for key, kind in kinds.items() if not isinstance(values[key], kind)]:
        raise ValueError(f"the record's {wrong[0]} is malformed")


def to_codes(values: np.ndarray) -> np.ndarray:
    """Squeeze magnitudes into 16 bits that keep their order, to within 0.6%. Code 0 is no value, and 1 is zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = np.clip(np.rint(np.log2(values) * _CODES_PER_OCTAVE) + _CODE_OF_ONE, 1, NOT_FINITE - 1)
    return np.where(np.isfinite(values), codes, 0).astype(np.uint16)
