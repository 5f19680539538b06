"""The records that a run writes for the tab, and that the tab reads.

A record is a compressed NumPy archive of plain arrays, one of which holds a JSON header. TensorBoard keeps only a
sample of each tag's values, but never fewer than ten, so a tag takes ten records and the next ten get a new one.
"""

import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_nanguard import tags

VERSION = 1
_RECORDS_PER_TAG = 10
_MAX_UNPACKED_BYTES = 256_000_000

OVERFLOW, FAULT, ROLLBACK, HALT, SPIKE = 1, 2, 4, 8, 16
"""The bits of a step's marks."""

_CODES_PER_OCTAVE = 64
_CODE_OF_ONE = 2**15


@dataclass(frozen=True)
class Record:
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


class NewerFormatError(ValueError):
    """The record comes from a later release."""


def tag(fit_id: str, number: int) -> str:
    return f"{tags.PLUGIN}/tab/{fit_id}/{number // _RECORDS_PER_TAG:06d}"


def encode(record: Record) -> bytes:
    header = json.dumps({"version": VERSION, **record.header}).encode()
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in {"header": np.frombuffer(header, np.uint8), **record.arrays}.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array, allow_pickle=False)
    return file.getvalue()


def decode(data: bytes) -> Record:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        if sum(member.file_size for member in archive.zip.infolist()) > _MAX_UNPACKED_BYTES:
            raise ValueError("the record is too large")
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").tobytes())
    if header["version"] > VERSION:
        raise NewerFormatError(f"format version {header['version']}")
    return Record(header, arrays)


def to_codes(values: np.ndarray) -> np.ndarray:
    """Squeeze magnitudes into 16 bits that keep their order, to within 0.6%. Code 0 is no value, and 1 is zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = np.clip(np.rint(np.log2(values) * _CODES_PER_OCTAVE) + _CODE_OF_ONE, 1, 2**16 - 1)
    return np.where(np.isfinite(values), codes, 0).astype(np.uint16)
