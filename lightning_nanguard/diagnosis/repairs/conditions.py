"""What a row of the table may ask about the values that an op met."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_nanguard.diagnosis.repairs.flow import Op, Operand, Values

SATURATING = ("softmax", "safe_softmax", "sigmoid")
"""The ops whose result rounds to 0 or 1 while their input is still ordinary."""
_HAS_DOMAIN = re.compile(r"x?log(1p|y|2|10)?|r?sqrt|square|pow|div|reciprocal|a(cos|sin|tanh)|lgamma")
_NEVER_NEGATIVE = re.compile(r"(linalg_vector_)?norm|std|var|sqrt|abs|exp|relu|sigmoid|softplus|(safe_)?softmax")
_KEEPS_SIGN = re.compile(r"sum|mean|a?max|add|mul|div|to_copy|clone")


@dataclass(frozen=True)
class Evidence:
    op: Op
    usual: Op | None
    """The same op on a healthy batch."""
    called: str | None
    """The function, method or module that the user's expression calls."""
    loss_is_finite: bool

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Those that the expression was given, before autocast changed them."""
        same_call = [self.op, *(op for op in self.op.upstream(8) if op.place == self.op.place)]
        return {operand.values.dtype for op in same_call for operand in op.inputs} | {self.op.result.dtype}

    @property
    def last_operands(self) -> list[Values]:
        """Such as the divisor: in the failing step and, if there is one, on a healthy batch."""
        return [op.inputs[-1].values for op in (self.op, self.usual) if op is not None and op.inputs]


Condition = Callable[[Evidence], bool]


def is_half(evidence: Evidence) -> bool:
    return bool(evidence.dtypes & {torch.float16, torch.bfloat16})


def adds_epsilon_in_half(evidence: Evidence) -> bool:
    return is_half(evidence) and 0 < evidence.op.numbers.get("other", 0) <= 1e-3


def is_in_library(evidence: Evidence) -> bool:
    """Whether an op with a limited domain lies within something else that the user called."""
    is_called_directly = evidence.called is None or _HAS_DOMAIN.fullmatch(evidence.called)
    return bool(_HAS_DOMAIN.fullmatch(evidence.op.name)) and not is_called_directly and still_learns(evidence)


def is_empty(evidence: Evidence) -> bool:
    return any(operand.values.size == 0 for op in (evidence.op, *evidence.op.upstream(2)) for operand in op.inputs)


def ignores_labels(evidence: Evidence) -> bool:
    return "nll_loss" in evidence.op.name


def gives_inf(evidence: Evidence) -> bool:
    return evidence.op.result.inf


def given_inf(index: int) -> Condition:
    return lambda evidence: any(operand.values.inf for operand in evidence.op.inputs[index : index + 1])


def given_missing(index: int) -> Condition:
    """Whether an operand holds a NaN that the loss leaves out, like a label that is marked as missing."""
    return lambda evidence: (
        evidence.loss_is_finite and any(each.values.nan for each in evidence.op.inputs[index : index + 1])
    )


def still_learns(evidence: Evidence) -> bool:
    """A clamp behind a softmax or sigmoid that saturates on healthy batches too would cut off the gradient for good."""
    if not any(op.name in SATURATING for op in evidence.op.upstream(3)):
        return True
    pole = -1 if evidence.op.name == "log1p" else 0
    return evidence.usual is not None and evidence.last_operands[-1].low > pole + 1e-4


def is_count(evidence: Evidence) -> bool:
    operands = evidence.last_operands
    return by_tensor(evidence) and len(operands) == 2 and all(each.are_integers and each.low >= 0 for each in operands)


def is_count_and_no_mask(evidence: Evidence) -> bool:
    """The logarithm of zeros and ones is a mask, which a floor of 1 would remove."""
    return is_count(evidence) and any(values.high > 1 for values in evidence.last_operands)


def by_number(evidence: Evidence) -> bool:
    return evidence.op.numbers.get("other") == 0


def by_tensor(evidence: Evidence) -> bool:
    return "other" not in evidence.op.numbers


def by_magnitude(evidence: Evidence) -> bool:
    """A floor suits only a divisor that is never negative. A few batches cannot show that of a mean, say."""
    if not by_tensor(evidence) or any(values.low < 0 for values in evidence.last_operands):
        return False
    return all(_is_magnitude(operand, depth=8) for operand in evidence.op.inputs[-1:])


def _is_magnitude(operand: Operand, depth: int) -> bool:
    if (op := operand.producer) is None or not depth:
        return operand.values.low >= 0
    is_square = op.name == "pow" and op.numbers.get("exponent", 1) % 2 == 0
    if is_square or _NEVER_NEGATIVE.fullmatch(op.name):
        return True
    keeps_sign = _KEEPS_SIGN.fullmatch(op.name) and op.numbers.get("other", 0) >= 0
    return bool(keeps_sign) and all(_is_magnitude(each, depth - 1) for each in op.inputs)


def is_root(evidence: Evidence) -> bool:
    """Whether a power is fractional or negative. A floor under any other would wipe out negative values."""
    exponent = evidence.op.numbers.get("exponent", 0.5)
    return "self" not in evidence.op.numbers and (exponent % 1 != 0 or exponent < 0)
