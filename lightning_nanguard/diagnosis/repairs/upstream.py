"""Says where the 0 or the huge value that the culprit was given came from."""

import os
from dataclasses import dataclass
from typing import Literal

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.repairs.conditions import SATURATING
from lightning_nanguard.diagnosis.repairs.flow import Op, Operand, Place

_HUGE = 50
_JUMP = 4
_NEEDS_NONZERO = ("log", "log2", "log10", "div", "reciprocal", "sqrt", "rsqrt", "pow", "xlogy")
_UNDERFLOWS = ("exp", "exp2", *SATURATING)
_MAKES_ZEROS = ("sub", "rsub", "add", "relu", "clamp", "clamp_min")
_ONLY_COPIES = ("clone", "to_copy", "unsafe_view")
_STEPS = 30

Kind = Literal["numpy", "underflow", "saturation", "zero", "huge", "dead branch", "source"]


@dataclass(frozen=True)
class Lead:
    kind: Kind
    text: str


def _at(place: Place | None) -> str:
    return f" ({os.path.basename(place.code.co_filename)}:{place.line})" if place else ""


def _named(op: Op) -> str:
    return f"`{op.name}`{_at(op.place)}"


def follow(culprit: Op) -> Lead | None:
    if culprit.numpy_error:
        return Lead("numpy", f"NumPy reported `{culprit.numpy_error}`{_at(culprit.place)}")
    if not (inputs := culprit.inputs):
        return None
    if culprit.name in _NEEDS_NONZERO and inputs[-1].values.zeros and culprit.numbers.get("exponent", 0) < 1:
        lead = _zero(inputs[-1])
    else:
        largest = max(inputs, key=lambda operand: operand.values.peak)
        is_huge = (culprit.result.inf and largest.values.peak > _HUGE) or "exp" in culprit.name
        lead = Lead("huge", _growth(largest)) if is_huge else None
    if any(op.name == "where" and op.result.are_finite for op in culprit.downstream(4)):
        return Lead("dead branch", lead.text if lead else "")
    return lead or _maker(inputs[-1 if "loss" in culprit.name else 0])


def _maker(operand: Operand) -> Lead | None:
    while operand.producer and operand.producer.name in _ONLY_COPIES and operand.producer.inputs:
        operand = operand.producer.inputs[0]
    source = _named(operand.producer) if operand.producer else operand.name and f"`{operand.name}`"
    return Lead("source", f"its input comes from {source}") if source else None


def _zero(operand: Operand) -> Lead | None:
    for _ in range(_STEPS):
        if (op := operand.producer) is None:
            return Lead("zero", f"the 0 is in `{operand.name}`") if operand.name else None
        if op.name in _UNDERFLOWS and op.inputs[0].values.are_finite:
            given = op.inputs[0].values
            span = f"from {wording.number(given.low)} to {wording.number(given.high)}"
            text = f"{_named(op)} underflowed to 0, on values {span}"
            return Lead(
                "underflow" if "exp" in op.name else "saturation",
                "; ".join(filter(None, [text, _growth(op.inputs[0])])),
            )
        saturated = [each for each in op.producers if each.name in SATURATING and each.result.high == 1]
        if op.name in _MAKES_ZEROS and saturated:
            peak = wording.number(saturated[0].inputs[0].values.high)
            return Lead("saturation", f"{_named(saturated[0])} rounded to 1, on values up to {peak}")
        with_zeros = [each for each in op.inputs if each.values.zeros]
        if not with_zeros or op.name in _MAKES_ZEROS:
            return Lead("zero", f"the 0 comes from {_named(op)}")
        operand = max(with_zeros, key=lambda each: each.values.zeros)
    return None


def _growth(operand: Operand) -> str:
    """Follow the largest values upstream, to the op that made them grow the most."""
    jumps = []
    for _ in range(_STEPS):
        if (op := operand.producer) is None or not op.inputs:
            break
        operand = max(op.inputs, key=lambda each: each.values.peak)
        jumps.append((op.result.peak / max(operand.values.peak, 1), op, operand.values.peak))
    factor, op, before = max(jumps, key=lambda jump: jump[0], default=(0, None, 0))
    if operand.name and operand.values.peak > max(factor, _HUGE):
        return f"`{operand.name}` holds values as large as {wording.number(operand.values.peak)}"
    if op is None or factor < _JUMP:
        return ""
    return f"the values grew most in {_named(op)}, from {wording.number(before)} to {wording.number(op.result.peak)}"
