"""One call of an op, and which of its non-finite inputs can account for a non-finite result."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.origins import Taint
from lightning_nanguard.diagnosis.trace.values import Contents
from lightning_nanguard.runtime import containers, precision, tensors
from lightning_nanguard.runtime.containers import tensors_in


def op_name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or op_name(op) in ("_to_copy", "to", "mse_loss", "masked_fill")


class BadInput(NamedTuple):
    """An input's NaNs, or its Infs. One that holds both is listed twice."""

    tensor: Tensor
    contents: Contents
    taint: Taint


@dataclass(frozen=True)
class Call:
    op: Any
    arguments: dict[str, Any]
    """Those that the op read and did not overwrite."""
    in_place: bool
    bad_inputs: list[BadInput]
    node: Any
    """The autograd node that ran it, in backward."""

    def suspects(self, output: Tensor, found: Contents, nan: bool) -> list[Taint]:
        """What may have led to the NaNs of `output`, or to its Infs, likeliest first. An Inf never comes from NaN."""
        name = op_name(self.op)
        bad = [entry for entry in self.bad_inputs if nan or not entry.taint.nan]
        if not self.in_place and is_pointwise(self.op):
            bad = self._overlapping_inputs(output, nan, bad)
        elif "mm" in name and found.plus_inf and not nan:  # A product overflowed beside an additive mask.
            bad = [entry for entry in bad if entry.contents.plus_inf or not entry.taint.is_passive]
        return sorted((entry.taint for entry in bad), key=lambda taint: taint.rank)

    def _overlapping_inputs(self, output: Tensor, nan: bool, bad: list[BadInput]) -> list[BadInput]:
        """Of an elementwise op's bad inputs, those in the same places as its bad results."""
        selects = op_name(self.op) == "where"
        if not bad or (len(bad) == 1 and not bad[0].taint.is_passive and not selects):
            return bad
        if any(t.dim() > output.dim() or not values.is_dense(t) for t in (output, *(entry.tensor for entry in bad))):
            return bad  # A loss that also reduces, or a sparse tensor.
        mask = values.mask(output, nan)
        overlapping, explained = [], torch.zeros_like(mask)
        for entry in bad:
            overlap = mask & values.mask(entry.tensor, entry.taint.nan)
            if selects:
                condition = self.arguments["condition"]
                overlap &= condition if entry.tensor is self.arguments["self"] else ~condition
            if overlap.any():
                overlapping.append(entry)
                explained |= overlap
        is_fresh = all(entry.taint.is_passive for entry in overlapping) and not torch.equal(explained, mask)
        return [] if is_fresh else overlapping

    def describe_inputs(self, output: Tensor, nan: bool) -> str:
        pointwise = is_pointwise(self.op) and not self.in_place
        return values.describe_inputs(op_name(self.op), self.arguments, values.first_bad(output, nan), pointwise)

    def measure_overflow(self, output: Tensor) -> str:
        """Repeat a half-precision op in fp32, and say how far past the limit its result is, if it is."""
        is_half = output.dtype in (torch.float16, torch.bfloat16)
        if not is_half or self.in_place or torch.Tag.nondeterministic_seeded in self.op.tags:
            return ""
        try:
            if op_name(self.op) in ("_to_copy", "to"):
                wide = self.arguments["self"]
            else:
                widened = containers.map_tensors(self.arguments, precision.to_float32)
                positional = [widened.pop("self")] if "self" in widened else []
                wide = tensors_in(self.op(*positional, **widened))[0]
        except (RuntimeError, TypeError, IndexError):
            return ""
        peak, limit = values.peak(wide), torch.finfo(output.dtype).max
        dtype = tensors.DTYPE_NAMES[output.dtype]
        return f"{wording.number(peak)} against {dtype}'s {wording.number(limit)}" if peak > limit else ""
