"""The records that a run writes for the tab, and that the tab reads.

A record is a zlib stream: a line of JSON, and then the arrays that it lays out. TensorBoard keeps only a
sample of each tag's values, but never fewer than ten, so a tag takes ten records and the next ten get a new one.

Each record of steps comes with a small summary of the run so far. Summaries share one tag, of which TensorBoard always
keeps the latest value, so an overview of many runs reads nothing else.
"""

import json
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from lightning_nanguard.core import tags
from lightning_nanguard.core.health import Health

VERSION = 4
RECORDS_PER_TAG = 10
_MAX_UNPACKED_BYTES = 256_000_000

OVERFLOW, FAULT, ROLLBACK, HALT, SPIKE, EVALUATION = 1, 2, 4, 8, 16, 32
"""The bits of a step's marks."""

LAYER_CHANNELS = tuple(
    f"{side}_{value}" for side in ("output", "gradient") for value in ("peak", "nonfinite", "underflow", "headroom")
)

NO_VALUE, ZERO = 0, 1
NOT_FINITE = 2**16 - 1
TOO_LARGE = NOT_FINITE - 1
"""The code of a norm that is Inf. Its tensor holds an Inf, or values whose squares overflow."""
OVERFLOWED = NOT_FINITE - 2
"""A code that the page gets for a gradient that was not finite in an overflow."""
_OLD_PATIENCE = 10
_CODES_PER_OCTAVE = 64
_CODE_OF_ONE = 2**15
_HEALTH = TypeAdapter(Health)


@dataclass(frozen=True)
class Record:
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


class NewerFormatError(ValueError):
    """The record comes from a later release."""


def tag(fit_id: str, number: int) -> str:
    return f"{tags.PLUGIN}/tab/{fit_id}/{number // RECORDS_PER_TAG:06d}"


def summary_tag(fit_id: str) -> str:
    return f"{tags.PLUGIN}/summary/{fit_id}/latest"


def is_summary(tag: str) -> bool:
    return tag == summary_tag(fit_of(tag))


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
    if header["version"] == 1 and header["kind"] == "steps":
        _upgrade(header, arrays)
    if header["version"] <= 2:
        _upgrade_from_2(header)
    _check(header, arrays)
    return Record(header, arrays)


def _upgrade(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Version 1 knew non-finite gradients by column only, had no code for such a weight, and did not list repeats."""
    rows = np.flatnonzero(arrays["nonfinite"].any(1))
    arrays["nonfinite_spans"] = np.column_stack([arrays["columns"][rows], np.arange(len(rows))])
    arrays["nonfinite"] = arrays["nonfinite"][rows]
    arrays["weight_norm"] = np.where(arrays["weight_norm"] == NO_VALUE, np.uint16(TOO_LARGE), arrays["weight_norm"])
    for incident in header["incidents"]:
        incident.update(stage="train", global_step=incident["step"], samples=[], sample_count=0, events=[])


def _upgrade_from_2(header: dict[str, Any]) -> None:
    """Version 2 said nothing about a single occurrence, and left the verdict to be worked out from counts."""
    for incident in header.get("incidents", ()):
        incident["events"] = [[*event, ""] for event in incident["events"]]
    if header["kind"] == "summary":
        header["hyperparameters"], health = {}, header["health"]
        if high := health.get("high_loss"):
            health["concern"] = high[0], f"the loss rose by orders of magnitude, and is still at {high[2]:.3g}"
        elif (streak := health.get("faults_in_a_row", 0)) >= _OLD_PATIENCE:
            health["concern"] = health["last_step"] - streak + 1, f"the last {streak:,} steps gave faults"


def _check(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Raise unless a record has everything that the tab relies on."""
    _require(header, fit=str, lineage=list, first_step=int, started=float, number=int)
    names = [*header["lineage"], *header.get("parameters", []), *header.get("modules", [])]
    shapes: dict[str, tuple[Any, ...]] = {}
    if header["kind"] == "layers":
        _require(header, step=int)
        shapes = {"layers": ("<u2", len(arrays["layers"]), len(LAYER_CHANNELS))}
    else:
        _require(header, totals=dict, status=str)
        counts = ("steps", "faults", "overflows", "skipped_steps", "rollbacks", *header["totals"])
        _require(header["totals"], **dict.fromkeys(counts, int))
        if header["kind"] == "summary":
            _require(header, error=str, trained=bool, hyperparameters=dict, longest_gap=float)
            header["health"] = _HEALTH.validate_python(header["health"])
        else:
            shapes = _check_steps(header, arrays)
    found = {name: (array.dtype.str, *array.shape) for name, array in arrays.items()}
    if found != shapes or not all(isinstance(name, str) for name in names):
        raise ValueError("the record's arrays or names are malformed")


def _check_steps(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, tuple[Any, ...]]:
    """Return the dtype and shape that each array must have."""
    for incident in header["incidents"]:
        _require(incident, id=str, step=int, action=str, count=int, phase=str, title=str, report=str)
        _require(incident, stage=str, global_step=int, samples=list, sample_count=int, events=list)
        for step, action, text in incident["events"]:
            _require({"event": step, "action": action, "text": text}, event=int, action=str, text=str)
    columns, width = arrays["grad_norm"].shape
    steps, weighed, rows = len(arrays["steps"]), len(arrays["weight_steps"]), arrays["nonfinite_spans"][:, 2]
    if ((rows < 0) | (rows >= len(arrays["nonfinite"]))).any():
        raise ValueError("the record's non-finite steps are malformed")
    return {
        "steps": ("<i8", steps),
        "loss_and_scale": ("<f4", steps, 2),
        "marks": ("<i8", len(arrays["marks"]), 2),
        "columns": ("<i8", columns, 2),
        "grad_norm": ("<u2", columns, width),
        "nonfinite_spans": ("<i8", len(rows), 3),  # The first and last step, and their row of `nonfinite`.
        "nonfinite": ("<u2", len(arrays["nonfinite"]), width),
        "weight_steps": ("<i8", weighed),
        "weight_norm": ("<u2", weighed, width),
    }


def _require(values: dict[str, Any], **kinds: type) -> None:
    if wrong := [key for key, kind in kinds.items() if not isinstance(values[key], kind)]:
        raise ValueError(f"the record's {wrong[0]} is malformed")


def to_codes(values: np.ndarray) -> np.ndarray:
    """Squeeze magnitudes into 16 bits that keep their order, to within 0.6%."""
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = np.clip(np.rint(np.log2(values) * _CODES_PER_OCTAVE) + _CODE_OF_ONE, ZERO, OVERFLOWED - 1)
    return np.where(np.isfinite(values), codes, NO_VALUE).astype(np.uint16)


def norm_codes(norms: np.ndarray, nan: int) -> np.ndarray:
    """`to_codes` for norms, with the code `nan` for NaN."""
    codes = to_codes(norms)
    codes[np.isnan(norms)], codes[np.isinf(norms)] = nan, TOO_LARGE
    return codes
