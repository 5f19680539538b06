"""The repairs, in the order in which they are tried. To add one, add a row; `patterns.py` says how to write it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from lightning_nanguard.diagnosis.repairs.activations import BY_HAND
from lightning_nanguard.diagnosis.repairs.flow import Op, Values

SATURATING = ("softmax", "safe_softmax", "sigmoid")
"""The ops whose result rounds to 0 or 1 while their input is still ordinary."""
_HAS_DOMAIN = re.compile(r"x?log(1p|y|2|10)?|r?sqrt|square|pow|div|reciprocal|a(cos|sin|tanh)|lgamma")


@dataclass(frozen=True)
class Evidence:
    """What a row's condition may ask about: an op in the failing step, and the same op on a healthy batch."""

    op: Op
    usual: Op | None
    called: str | None
    """The function, method or module that the user's expression calls."""

    def values(self, index: int) -> Values | None:
        return self.op.inputs[index].values if index < len(self.op.inputs) else None

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Those that the expression was given, before autocast changed them."""
        same_call = [self.op, *(op for op in self.op.upstream(8) if op.place == self.op.place)]
        return {operand.values.dtype for op in same_call for operand in op.inputs} | {self.op.result.dtype}


Condition = Callable[[Evidence], bool]
Kind = Literal["rewrite", "mask", "fp32", "bound"]


@dataclass(frozen=True)
class Repair:
    kind: Kind
    """A rewrite is the same function in a stable form. A mask changes only values that the result does not depend on.
    With fp32 these are exact, and need no healthy batch. A bound changes the function where it had no value."""
    pattern: str
    changes: Mapping[str, str]
    """The new text of some names in the pattern. `kept` is a mask that the result meets later, and `eps` a bound."""
    when: Condition = lambda evidence: True
    eps: tuple[str, str] = ("", "")
    """The values to try for `eps`: in general, and where the op is given fp16."""
    upstream: bool = False
    """Whether it is also tried on the ops that led to the culprit."""
    for_numpy: bool = False

    @property
    def looks_downstream(self) -> bool:
        """A pattern of several ops may end after the culprit, as `log(1 + exp(x))` does after an `exp`."""
        return self.kind == "rewrite" or self.pattern.startswith(("p * ", "log(", "a / sqrt"))


def _rewrite(pattern: str, stable: str) -> Repair:
    return Repair("rewrite", pattern, {"whole": stable}, upstream=True)


def _is_half(evidence: Evidence) -> bool:
    return bool(evidence.dtypes & {torch.float16, torch.bfloat16})


def _is_in_library(evidence: Evidence) -> bool:
    """Whether an op with a limited domain lies within something else that the user called."""
    is_called_directly = evidence.called is None or _HAS_DOMAIN.fullmatch(evidence.called)
    return bool(_HAS_DOMAIN.fullmatch(evidence.op.name)) and not is_called_directly and _still_learns(evidence)


def _is_empty(evidence: Evidence) -> bool:
    return any(operand.values.size == 0 for op in (evidence.op, *evidence.op.upstream(2)) for operand in op.inputs)


def _is_named(*names: str) -> Condition:
    return lambda evidence: any(name in evidence.op.name for name in names)


def _given_nan(index: int) -> Condition:
    """Whether an operand holds NaN or Inf as it comes from outside the step, as a missing label does."""

    def holds(evidence: Evidence) -> bool:
        if (values := evidence.values(index)) is None or values.are_finite:
            return False
        producer = evidence.op.inputs[index].producer
        return producer is None or producer.name in ("to_copy", "index", "clone")

    return holds


def _given_inf(index: int) -> Condition:
    return lambda evidence: (values := evidence.values(index)) is not None and values.inf


def _still_learns(evidence: Evidence) -> bool:
    """A clamp behind a softmax or sigmoid that saturates on healthy batches too would cut off the gradient for good."""
    if not any(op.name in SATURATING for op in evidence.op.upstream(3)):
        return True
    pole = -1 if evidence.op.name == "log1p" else 0
    return evidence.usual is not None and evidence.usual.inputs[-1].values.low > pole + 1e-4


def _divides_by_number(evidence: Evidence) -> bool:
    return evidence.op.numbers.get("other") == 0


def _divides_by_count(evidence: Evidence) -> bool:
    both = [op for op in (evidence.op, evidence.usual) if op is not None and len(op.inputs) == 2]
    return len(both) == 2 and all(op.inputs[1].values.are_integers and op.inputs[1].values.low >= 0 for op in both)


def _divides_by_tensor(evidence: Evidence) -> bool:
    return "other" not in evidence.op.numbers


def _divides_by_size(evidence: Evidence) -> bool:
    """A floor suits only a divisor that is never negative."""
    divisors = [op.inputs[-1].values for op in (evidence.op, evidence.usual) if op is not None and op.inputs]
    return _divides_by_tensor(evidence) and all(values.low >= 0 for values in divisors)


def _is_fractional(evidence: Evidence) -> bool:
    exponent = evidence.op.numbers.get("exponent", 0.5)
    return len(evidence.op.inputs) > 0 and "self" not in evidence.op.numbers and (exponent % 1 != 0 or exponent < 0)


_FLOOR = ("1e-8 1e-12 1e-30", "1e-4 1e-6")
_ROOT_FLOOR = ("1e-12 1e-8", "1e-4 1e-6")
_MARGIN = ("1e-6 1e-7 1e-2", "1e-3")
_JITTER = ("1e-6 1e-5 1e-4", "1e-3")
_BCE = "y * log(sigmoid(logits)) + (1 - y) * log(1 - sigmoid(logits))"
_ONE_SIDED = "log|log2|log10|sqrt|rsqrt|reciprocal"
_MASK_KEYWORDS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask", "memory_key_padding_mask")
_IDENTITY = "torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)"
_LOWEST = {"minus_inf": "torch.finfo(scores.dtype).min"}

REPAIRS: list[Repair] = [
    # Stable forms
    _rewrite(f"-mean({_BCE})", "F.binary_cross_entropy_with_logits(logits, y)"),
    _rewrite(f"-({_BCE})", 'F.binary_cross_entropy_with_logits(logits, y, reduction="none")'),
    _rewrite("log(softmax(logits, dim))", "logits.log_softmax(dim)"),
    _rewrite("log(softmax(logits, dim)[i])", "logits.log_softmax(dim)[i]"),
    _rewrite("log(gather(softmax(logits, dim), *rest))", "logits.log_softmax(dim).gather(*rest)"),
    _rewrite(
        "log(squeeze(gather(softmax(logits, dim), *rest), *last_rest))",
        "logits.log_softmax(dim).gather(*rest).squeeze(*last_rest)",
    ),
    _rewrite("log(sigmoid(logits))", "F.logsigmoid(logits)"),
    _rewrite("log(1 - sigmoid(logits))", "F.logsigmoid(-logits)"),
    _rewrite("log1p(-sigmoid(logits))", "F.logsigmoid(-logits)"),
    _rewrite("log(softmax(logits, dim) + small)", "logits.log_softmax(dim)"),
    _rewrite("log(sigmoid(logits) + small)", "F.logsigmoid(logits)"),
    _rewrite("log(1 - sigmoid(logits) + small)", "F.logsigmoid(-logits)"),
    _rewrite("log(1 + exp(x))", "F.softplus(x)"),
    _rewrite("log1p(exp(x))", "F.softplus(x)"),
    _rewrite("log(sum(exp(scores)))", "scores.flatten().logsumexp(0)"),
    _rewrite("log(sum(exp(scores), dim, *rest))", "scores.logsumexp(dim, *rest)"),
    _rewrite("log(mean(exp(scores)))", "scores.flatten().logsumexp(0) - torch.tensor(scores.numel()).log()"),
    _rewrite("log(exp(own) / sum(exp(scores), dim, *rest))", "own - scores.logsumexp(dim, *rest)"),
    _rewrite("log(exp(a) + exp(b))", "torch.logaddexp(a, b)"),
    _rewrite("log(1 - exp(x))", "(-x.expm1()).log()"),
    _rewrite("log(exp(value) - 1)", "value + (-(-value).expm1()).log()"),
    _rewrite("log(expm1(value))", "value + (-(-value).expm1()).log()"),
    _rewrite("log(exp(x))", "x"),
    _rewrite("log(cosh(value))", "value + F.softplus(-2 * value) - 0.6931471805599453"),
    _rewrite("log(1 - square(tanh(value)))", "2 * (0.6931471805599453 - value - F.softplus(-2 * value))"),
    _rewrite("log(prod(x, *rest))", "x.log().sum(*rest)"),
    _rewrite("log(det(x))", "x.logdet()"),
    *(_rewrite(pattern, "logits.softmax(dim)") for pattern in BY_HAND["softmax"]),
    *(_rewrite(pattern, "logits.sigmoid()") for pattern in BY_HAND["sigmoid"]),
    _rewrite("(exp(x) - exp(-x)) / (exp(x) + exp(-x))", "x.tanh()"),
    _rewrite("sqrt(sum(square(x)))", "x.norm()"),
    _rewrite("sqrt(sum(square(x), dim, *rest))", "x.norm(dim=dim, *rest)"),
    _rewrite("sqrt(var(x, *rest))", "x.std(*rest)"),
    # Values that the result does not depend on
    Repair("mask", "anything(x, y, *rest)", {"y": "y.nan_to_num()"}, _given_nan(1), upstream=True),
    Repair("mask", "anything(x, *rest)", {"x": "x.nan_to_num()"}, _given_nan(0), upstream=True),
    Repair("mask", "anything(x, y, *rest)", {"x": "x[~y.isnan()]", "y": "y[~y.isnan()]"}, _given_nan(1), upstream=True),
    Repair("mask", f"{_ONE_SIDED}|log1p|pow(x, *rest)", {"x": "torch.where(kept, x, 1.0)"}),
    Repair("mask", "exp|expm1|sinh|cosh|acos|asin|atanh|square(x)", {"x": "torch.where(kept, x, 0.0)"}),
    Repair("mask", "a / b", {"b": "torch.where(kept, b, 1.0)"}, _divides_by_tensor),
    Repair("mask", "p * log(p_)", {"p_": "p_.masked_fill(p_ == 0, 1)"}),
    Repair("mask", "p * log2(p_)", {"p_": "p_.masked_fill(p_ == 0, 1)"}),
    Repair("mask", "p * (log(p_) - log_q)", {"p_": "p_.masked_fill(p_ == 0, 1)"}),
    Repair("mask", "p * log(p_ / q)", {"p_": "p_.masked_fill(p_ == 0, 1)"}),
    Repair("mask", "exp(log_p_) * log_p", {"log_p": "log_p.masked_fill(log_p.isneginf(), 0)"}),
    Repair("mask", "xlogy(p, q)", {"q": "q.masked_fill(p == 0, 1)"}),
    Repair("mask", "kl_div|KLDivLoss(log_q, target, *rest)", {"log_q": "log_q.masked_fill(target == 0, 0)"}),
    Repair("mask", "atan2(y, x)", {"x": "x.masked_fill((x == 0) & (y == 0), 1)"}),
    Repair("mask", "mask * minus_inf", {"minus_inf": "torch.finfo(result_dtype).min"}, upstream=True),
    # Constants and ranges that half precision cannot hold
    *(
        Repair("bound", pattern, changes, _is_half, upstream=True)
        for pattern, changes in [
            ("clamp(p, *rest, max=1 - small)", {"small": "torch.finfo(p.dtype).eps"}),
            ("clamp(p, low, 1 - small)", {"small": "torch.finfo(p.dtype).eps"}),
            ("clamp(p, *rest, max=almost_one)", {"almost_one": "1 - torch.finfo(p.dtype).eps"}),
        ]
    ),
    Repair("fp32", "x + small", {"x": "x.float()"}, _is_half, upstream=True),
    Repair("fp32", "clamp|clamp_min|clamp_max(x, *rest)", {"x": "x.float()"}, _is_half, upstream=True),
    Repair("fp32", "cosine_similarity|cdist(x, y, *rest)", {"x": "x.float()", "y": "y.float()"}, _is_half),
    Repair("fp32", "anything(x, *rest)", {"x": "x.float()"}, _is_half),
    Repair("fp32", "square|exp|sum|norm|var|std|prod(x, *rest)", {"x": "x.float()"}, _is_half, upstream=True),
    # Masks that leave nothing
    *(
        Repair("bound", f"anything(*rest, {keyword}=mask)", {"mask": "mask & ~mask.all(-1, keepdim=True)"})
        for keyword in (*_MASK_KEYWORDS, "attn_mask")
    ),
    Repair("bound", "masked_fill(scores, mask, minus_inf)", _LOWEST, upstream=True),
    Repair("bound", "masked_fill(scores, mask, value=minus_inf)", _LOWEST, upstream=True),
    Repair("bound", "where(mask, scores, minus_inf)", _LOWEST, upstream=True),
    Repair("bound", "where(mask, minus_inf, scores)", _LOWEST, upstream=True),
    Repair("bound", "full_like(scores, minus_inf, *rest)", _LOWEST, upstream=True),
    Repair("bound", "setitem(scores, mask, minus_inf)", _LOWEST, upstream=True),
    Repair("bound", "anything(x, minus_inf, *rest)", {"minus_inf": "torch.finfo(result_dtype).min"}, upstream=True),
    # Means of nothing
    Repair(
        "bound",
        "cross_entropy|nll_loss(logits, target, *rest)",
        {"whole": 'callee(logits, target, *rest, reduction="sum") / (target != ignore_index).sum().clamp(min=1)'},
        _is_named("nll_loss"),
    ),
    Repair(
        "bound",
        "anything(logits, target, *rest)",
        {"whole": "whole.where((target != ignore_index).any(), 0.0)"},
        _is_named("nll_loss"),
    ),
    Repair("bound", "mean(selected)", {"whole": "selected.sum() / max(selected.numel(), 1)"}, _is_empty),
    Repair(
        "bound",
        "mean(selected, dim, *rest)",
        {"whole": "selected.sum(dim, *rest) / max(selected.size(dim), 1)"},
        _is_empty,
    ),
    Repair("bound", "anything(selected, *rest)", {"whole": "whole if selected.numel() else selected.sum()"}, _is_empty),
    Repair("bound", "std(values)", {"whole": "values.std(correction=int(values.numel() > 1))"}),
    Repair("bound", "var(values)", {"whole": "values.var(correction=int(values.numel() > 1))"}),
    Repair(
        "bound", "std(values, dim, *rest)", {"whole": "values.std(dim, *rest, correction=int(values.size(dim) > 1))"}
    ),
    Repair(
        "bound", "var(values, dim, *rest)", {"whole": "values.var(dim, *rest, correction=int(values.size(dim) > 1))"}
    ),
    # An op's own keyword
    Repair("bound", "ctc_loss(*rest)", {"whole": "callee(*rest, zero_infinity=True)"}),
    Repair(
        "bound",
        "CTCLoss(*rest)",
        {"whole": "F.ctc_loss(*rest, blank=callee.blank, reduction=callee.reduction, zero_infinity=True)"},
    ),
    Repair("bound", "normalize|cosine_similarity(*rest)", {"whole": "callee(*rest, eps=eps)"}, eps=_FLOOR),
    Repair("bound", "log(p / (1 - p))", {"whole": "p.logit(eps)"}, eps=_MARGIN),
    Repair("bound", "log((1 + x) / (1 - x))", {"whole": "2 * x.clamp(-1 + eps, 1 - eps).atanh()"}, eps=_MARGIN),
    # Divisors
    Repair("bound", "a / divisor", {"divisor": "np.where(divisor == 0, 1, divisor)"}, for_numpy=True),
    Repair("bound", "a / count", {"count": "max(count, 1)"}, _divides_by_number),
    Repair("bound", "a / count", {"count": "count.clamp(min=1)"}, _divides_by_count),
    Repair("bound", "a / b", {"b": "b.clamp(min=eps)"}, _divides_by_size, ("1e-8 1e-12", "1e-4")),
    Repair("bound", "a / divisor", {"divisor": "divisor.masked_fill(divisor == 0, 1)"}, _divides_by_tensor),
    Repair("bound", "a / sqrt(squared)", {"squared": "squared.masked_fill(squared == 0, 1)"}),
    Repair("bound", "reciprocal|rsqrt(divisor)", {"divisor": "divisor.masked_fill(divisor == 0, 1)"}),
    # Domains
    Repair("bound", "log|log2|log10|sqrt(x)", {"x": "np.maximum(x, eps)"}, eps=_FLOOR, for_numpy=True),
    Repair("bound", "log|log2|log10|lgamma|digamma(x)", {"x": "x.clamp(min=eps)"}, _still_learns, _FLOOR),
    Repair("bound", "log1p(x)", {"x": "x.clamp(min=-1 + eps)"}, _still_learns, _MARGIN),
    Repair("bound", "sqrt|rsqrt(x)", {"x": "x.clamp(min=eps)"}, eps=_ROOT_FLOOR, upstream=True),
    Repair("bound", "x ** p", {"x": "x.clamp(min=eps)"}, _is_fractional, _ROOT_FLOOR),
    Repair("bound", "acos|asin|atanh|erfinv(x)", {"x": "x.clamp(-1 + eps, 1 - eps)"}, eps=_MARGIN),
    Repair("bound", "acosh(x)", {"x": "x.clamp(min=1 + eps)"}, eps=_MARGIN),
    Repair("bound", "logit(p)", {"p": "p.clamp(eps, 1 - eps)"}, eps=_MARGIN),
    Repair("bound", "exp|expm1(x)", {"x": "x.clamp(max=eps)"}, eps=("20 80", "10")),
    Repair(
        "bound",
        "cholesky|cholesky_ex|inv|inv_ex|inverse|logdet|slogdet|det|solve(matrix, *rest)",
        {"matrix": f"matrix + eps * {_IDENTITY}"},
        eps=_JITTER,
        upstream=True,
    ),
    Repair("mask", "p * log_p", {"log_p": "log_p.masked_fill(p == 0, 0)"}, _given_inf(1)),
    Repair("mask", "log_p * p", {"log_p": "log_p.masked_fill(p == 0, 0)"}, _given_inf(0)),
    # The arguments of a call into a library
    *(
        Repair("bound", pattern, {"x": template}, _is_in_library, ("1e-6", "1e-3"))
        for template in ("x.clamp(min=eps)", "x.clamp(eps, 1 - eps)", "x.clamp(-1 + eps, 1 - eps)")
        for pattern in ("anything(x, *rest)", "anything(first, x, *rest)")
    ),
]
