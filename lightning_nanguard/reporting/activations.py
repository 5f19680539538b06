"""Layer values as a table, and as records for the tab."""

import math

import numpy as np

from lightning_nanguard.core import wording
from lightning_nanguard.core.formats import events
from lightning_nanguard.reporting.timeline import Records
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.layer_values import LayerValues

_HEADINGS = ("max", "non-finite", "underflow", "headroom")


def _cells(peak: float, nonfinite: float, underflow: float, headroom: float) -> list[str]:
    if math.isnan(peak):
        return ["-"] * len(_HEADINGS)
    shares = [f"{100 * share:.3g}%" for share in (nonfinite, underflow)]
    largest = "not finite" if nonfinite == 1 else wording.number(peak)
    return [largest, *shares, "-" if math.isinf(headroom) else f"{wording.number(headroom)}x"]


def table(sample: LayerValues) -> str:
    rows = [["module", "dtype", f"output {_HEADINGS[0]}", *_HEADINGS[1:], f"gradient {_HEADINGS[0]}", *_HEADINGS[1:]]]
    for name, dtype, (output, gradient) in zip(sample.modules, sample.dtypes, sample.values.tolist(), strict=True):
        rows.append([wording.printable(name), tensors.DTYPE_NAMES[dtype], *_cells(*output), *_cells(*gradient)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join([f"Layer values at step {sample.step:,}", *lines])


class LayerValuesWriter:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._described: dict[str, list[str]] = {}

    def write(self, sample: LayerValues) -> None:
        described = {"modules": sample.modules}
        header = {"kind": "layers", "step": sample.step} | ({} if described == self._described else described)
        self._described = described
        self._records.write(
            header, {"layers": events.to_codes(np.reshape(sample.values, (-1, len(events.LAYER_CHANNELS))))}
        )
