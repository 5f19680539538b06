"""The repairs, in the order in which they are tried. To add one, add a row; `patterns.py` says how to write it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lightning_nanguard.diagnosis.repairs import conditions
from lightning_nanguard.diagnosis.repairs.activations import BY_HAND

Kind = Literal["rewrite", "mask", "fp32", "bound"]


@dataclass(frozen=True)
class Repair:
    kind: Kind
    """A rewrite is the same function in a stable form. A mask changes only values that the result does not depend on.
    Like fp32, these are exact and need no healthy batch. A bound gives the function a value where it had none."""
    pattern: str
    changes: Mapping[str, str]
    """The new text of some names in the pattern, or of the `whole`. It may also use `callee`, `eps`, the op's
    `ignore_index` and `result_dtype`, and `kept`, which is a mask that the op's result meets later."""
    when: conditions.Condition = lambda evidence: True
    eps: tuple[str, str] = ("", "")
    """The values to try for `eps`: in general, and where the op is given fp16."""
    upstream: bool = False
    """Whether it is also tried on the ops that led to the culprit."""
    downstream: bool = False
    """Or on those after it. `log(1 + exp(x))` ends after its `exp`."""
    for_numpy: bool = False

    @property
    def is_for_masks(self) -> bool:
        return "mask" in self.pattern or "minus_inf" in self.pattern


def _rewrite(pattern: str, stable: str) -> Repair:
    return Repair("rewrite", pattern, {"whole": stable}, upstream=True, downstream=True)


def _replace(pattern: str, text: str, condition: conditions.Condition = lambda evidence: True) -> Repair:
    return Repair("bound", pattern, {"whole": text}, condition)


_FLOOR = ("1e-8 1e-12 1e-30 1e-4", "1e-4 1e-6")
_ROOT_FLOOR = ("1e-12 1e-8", "1e-4 1e-6")
_MARGIN = ("1e-6 1e-7 1e-3", "1e-3")
_JITTER = ("1e-6 1e-5 1e-4", "1e-3")
_BCE = "y * log(sigmoid(logits)) + (1 - y) * log(1 - sigmoid(logits))"
_PICKED = "gather(softmax(logits, dim), *rest)"
_LOG_2 = "0.6931471805599453"
_ENTROPIES = ("p * log(p_)", "p * log2(p_)", "p * (log(p_) - log_q)", "p * log(p_ / q)")
_MASK_KEYWORDS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask", "memory_key_padding_mask")
_FILLS = (
    "masked_fill|setitem(scores, mask, minus_inf)",
    "masked_fill(scores, mask, value=minus_inf)",
    "where(mask, scores, minus_inf)",
    "where(mask, minus_inf, scores)",
    "full_like|fill(scores, minus_inf, *rest)",
)
_LOWEST = {"minus_inf": "torch.finfo(result_dtype).min"}
_NEVER_ZERO = "divisor.masked_fill(divisor == 0, 1)"
_IN_FP32 = {"x": "x.float()"}

REPAIRS: list[Repair] = [
    # Stable forms
    _rewrite(f"-mean({_BCE})", "F.binary_cross_entropy_with_logits(logits, y)"),
    _rewrite(f"-({_BCE})", 'F.binary_cross_entropy_with_logits(logits, y, reduction="none")'),
    _rewrite("log(softmax(logits, dim))", "logits.log_softmax(dim)"),
    _rewrite("log(softmax(logits, dim) + small)", "logits.log_softmax(dim)"),
    _rewrite("log(softmax(logits, dim)[i])", "logits.log_softmax(dim)[i]"),
    _rewrite(f"log({_PICKED})", "logits.log_softmax(dim).gather(*rest)"),
    _rewrite(f"log(squeeze({_PICKED}, *last_rest))", "logits.log_softmax(dim).gather(*rest).squeeze(*last_rest)"),
    _rewrite("log(sigmoid(logits))", "F.logsigmoid(logits)"),
    _rewrite("log(sigmoid(logits) + small)", "F.logsigmoid(logits)"),
    _rewrite("log(1 - sigmoid(logits))", "F.logsigmoid(-logits)"),
    _rewrite("log(1 - sigmoid(logits) + small)", "F.logsigmoid(-logits)"),
    _rewrite("log1p(-sigmoid(logits))", "F.logsigmoid(-logits)"),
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
    _rewrite("log(cosh(value))", f"value + F.softplus(-2 * value) - {_LOG_2}"),
    _rewrite("log(1 - square(tanh(value)))", f"2 * ({_LOG_2} - value - F.softplus(-2 * value))"),
    _rewrite("log(prod(x, *rest))", "x.log().sum(*rest)"),
    _rewrite("log(det(x))", "x.logdet()"),
    *(_rewrite(pattern, "logits.softmax(dim)") for pattern in BY_HAND["softmax"]),
    *(_rewrite(pattern, "logits.sigmoid()") for pattern in BY_HAND["sigmoid"]),
    _rewrite("(exp(x) - exp(-x)) / (exp(x) + exp(-x))", "x.tanh()"),
    _rewrite("sqrt(sum(square(x)))", "x.norm()"),
    _rewrite("sqrt(sum(square(x), dim, *rest))", "x.norm(dim=dim, *rest)"),
    _rewrite("sqrt(var(x, *rest))", "x.std(*rest)"),
    # Missing labels, dead branches and 0 * inf
    *(
        Repair("mask", "anything(x, y, *rest)", changes, conditions.given_missing(index), upstream=True)
        for index, changes in [
            (1, {"y": "y.nan_to_num()"}),
            (0, {"x": "x.nan_to_num()"}),
            (1, {"x": "x[~y.isnan()]", "y": "y[~y.isnan()]"}),
            (0, {"y": "y[~x.isnan()]", "x": "x[~x.isnan()]"}),
        ]
    ),
    Repair("mask", "log|log2|log10|log1p|sqrt|rsqrt|reciprocal|pow(x, *rest)", {"x": "torch.where(kept, x, 1.0)"}),
    Repair("mask", "exp|expm1|sinh|cosh|acos|asin|atanh|square(x)", {"x": "torch.where(kept, x, 0.0)"}),
    Repair("mask", "a / b", {"b": "torch.where(kept, b, 1.0)"}, conditions.by_tensor),
    *(Repair("mask", pattern, {"p_": "p_.masked_fill(p_ == 0, 1)"}, downstream=True) for pattern in _ENTROPIES),
    Repair("mask", "exp(log_p_) * log_p", {"log_p": "log_p.masked_fill(log_p.isneginf(), 0)"}),
    Repair("mask", "xlogy(p, q)", {"q": "q.masked_fill(p == 0, 1)"}),
    Repair("mask", "kl_div|KLDivLoss(log_q, target, *rest)", {"log_q": "log_q.masked_fill(target == 0, 0)"}),
    Repair("mask", "atan2(y, x)", {"x": "x.masked_fill((x == 0) & (y == 0), 1)"}),
    Repair("mask", "mask * minus_inf", _LOWEST, upstream=True),
    # Constants and ranges that half precision cannot hold
    *(
        Repair("bound", pattern, changes, conditions.is_half, upstream=True)
        for pattern, changes in [
            ("clamp(probs, *rest, max=1 - small)", {"small": "torch.finfo(probs.dtype).eps"}),
            ("clamp(probs, low, 1 - small)", {"small": "torch.finfo(probs.dtype).eps"}),
            ("clamp(probs, *rest, max=almost_one)", {"almost_one": "1 - torch.finfo(probs.dtype).eps"}),
        ]
    ),
    Repair("fp32", "x + epsilon", _IN_FP32, conditions.adds_epsilon_in_half, upstream=True),
    Repair("fp32", "clamp|clamp_min|clamp_max(x, *rest)", _IN_FP32, conditions.is_half, upstream=True),
    Repair("fp32", "cosine_similarity|cdist(x, y, *rest)", _IN_FP32 | {"y": "y.float()"}, conditions.is_half),
    Repair("fp32", "anything(x, *rest)", _IN_FP32, conditions.is_half),
    Repair("fp32", "square|exp|sum|norm|var|std|prod|tanh(x, *rest)", _IN_FP32, conditions.is_half, upstream=True),
    # Masks that leave nothing
    *(
        Repair("bound", f"anything(*rest, {keyword}=mask)", {"mask": "mask & ~mask.all(-1, keepdim=True)"})
        for keyword in (*_MASK_KEYWORDS, "attn_mask")
    ),
    _replace("MultiheadAttention(*rest)", "callee(*rest, need_weights=False)"),
    *(
        Repair(
            "bound",
            pattern,
            {"whole": "whole.nan_to_num(neginf=0.0)"},
            conditions.gives_inf,
            upstream=True,
            downstream=True,
        )
        for pattern in ("amax(masked, *rest)", "max(masked, *rest)[0]")
    ),
    *(Repair("bound", each, {"minus_inf": "torch.finfo(scores.dtype).min"}, upstream=True) for each in _FILLS),
    Repair("bound", "full|new_full(x, *rest, fill_value=minus_inf)", _LOWEST, upstream=True),
    Repair("bound", "full(size, minus_inf, *rest)", _LOWEST, upstream=True),
    Repair("mask", "p * log_p", {"log_p": "log_p.masked_fill(p == 0, 0)"}, conditions.given_inf(1)),
    Repair("mask", "log_p * p", {"log_p": "log_p.masked_fill(p == 0, 0)"}, conditions.given_inf(0)),
    # Means of nothing
    _replace(
        "cross_entropy|nll_loss(logits, target, *rest)",
        'callee(logits, target, *rest, reduction="sum") / (target != ignore_index).sum().clamp(min=1)',
        conditions.ignores_labels,
    ),
    _replace(
        "anything(x, target, *rest)", "whole.where((target != ignore_index).any(), 0.0)", conditions.ignores_labels
    ),
    _replace("mean(selected)", "selected.sum() / max(selected.numel(), 1)", conditions.is_empty),
    _replace(
        "mean(selected, dim, *rest)", "selected.sum(dim, *rest) / max(selected.size(dim), 1)", conditions.is_empty
    ),
    _replace("anything(selected, *rest)", "whole if selected.numel() else selected.sum()", conditions.is_empty),
    *(
        _replace(f"{op}(values{dim}, *rest)", f"values.{op}(*rest{keyword}, correction=int(values.{size} > 1))")
        for op in ("std", "var")
        for dim, keyword, size in [(", dim", ", dim=dim", "size(dim)"), ("", "", "numel()")]
    ),
    # An op's own keyword
    _replace("ctc_loss(*rest)", "callee(*rest, zero_infinity=True)"),
    _replace("CTCLoss(*rest)", "F.ctc_loss(*rest, blank=callee.blank, reduction=callee.reduction, zero_infinity=True)"),
    Repair("bound", "normalize|cosine_similarity(*rest)", {"whole": "callee(*rest, eps=eps)"}, eps=("1e-8", "1e-4")),
    Repair("bound", "logit(p)", {"whole": "p.logit(eps)"}, eps=_MARGIN),
    Repair("bound", "log(p / (1 - p))", {"whole": "p.logit(eps)"}, eps=_MARGIN, downstream=True),
    Repair(
        "bound",
        "log((1 + x) / (1 - x))",
        {"whole": "2 * x.clamp(-1 + eps, 1 - eps).atanh()"},
        eps=_MARGIN,
        downstream=True,
    ),
    # Divisors
    Repair("bound", "a / divisor", {"divisor": "np.where(divisor == 0, 1, divisor)"}, for_numpy=True),
    Repair("bound", "a / count", {"count": "max(count, 1)"}, conditions.by_number),
    Repair("bound", "a / count", {"count": "count.clamp(min=1)"}, conditions.is_count),
    Repair("bound", "a / b", {"b": "b.clamp(min=eps)"}, conditions.by_magnitude, ("1e-8 1e-12", "1e-4")),
    Repair("bound", "a / divisor", {"divisor": _NEVER_ZERO}, conditions.by_tensor),
    Repair("bound", "a / sqrt(divisor)", {"divisor": _NEVER_ZERO}, downstream=True),
    Repair("bound", "reciprocal|rsqrt(divisor)", {"divisor": _NEVER_ZERO}),
    # Domains
    Repair("bound", "log|log2|log10|sqrt(x)", {"x": "np.maximum(x, eps)"}, eps=_FLOOR, for_numpy=True),
    Repair("bound", "log(count)", {"count": "count.clamp(min=1)"}, conditions.is_count_and_no_mask),
    Repair("bound", "log|log2|log10|lgamma|digamma(x)", {"x": "x.clamp(min=eps)"}, conditions.still_learns, _FLOOR),
    Repair("bound", "log1p(x)", {"x": "x.clamp(min=-1 + eps)"}, conditions.still_learns, _MARGIN),
    Repair("bound", "sqrt(clamp(x, min=zero))", {"zero": "eps"}, eps=_ROOT_FLOOR),
    Repair("bound", "sqrt|rsqrt(x)", {"x": "x.clamp(min=eps)"}, eps=_ROOT_FLOOR, upstream=True),
    Repair("bound", "x ** p", {"x": "x.clamp(min=eps)"}, conditions.is_root, _ROOT_FLOOR),
    Repair("bound", "acos|asin(clamp(x, minus_one, one))", {"minus_one": "-1 + eps", "one": "1 - eps"}, eps=_MARGIN),
    Repair("bound", "acos|asin|atanh|erfinv(x)", {"x": "x.clamp(-1 + eps, 1 - eps)"}, eps=_MARGIN),
    Repair("bound", "acosh(x)", {"x": "x.clamp(min=1 + eps)"}, eps=_MARGIN),
    Repair("bound", "exp|expm1(x)", {"x": "x.clamp(max=eps)"}, eps=("20 80", "10")),
    Repair(
        "bound",
        "cholesky|cholesky_ex|inv|inv_ex|inverse|logdet|slogdet|det|solve(matrix, *rest)",
        {"matrix": "matrix + eps * torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)"},
        eps=_JITTER,
        upstream=True,
    ),
    # The arguments of a call into a library, such as a distribution's `log_prob`
    *(
        Repair("bound", pattern, {"x": template}, conditions.is_in_library, ("1e-6", "1e-3"))
        for template in ("x.clamp(min=eps)", "x.clamp(eps, 1 - eps)", "x.clamp(-1 + eps, 1 - eps)")
        for pattern in ("anything(first, x, *rest)", "anything(x, *rest)")
    ),
]
