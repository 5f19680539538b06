"""Checks an op's arguments for what its CUDA kernel would assert on.

A failed assert ends the process's use of the GPU. A replay can meet one where the step did not, since experiments
rearrange the batch and try other weights, so these checks raise first, as the CPU's kernels do.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_Arguments = Mapping[str, Any]


class BadArgument(IndexError, RuntimeError):
    """The CPU's kernels raise one or the other."""


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise BadArgument(problem)


def _within(values: Tensor, lowest: float, highest: float, what: str = "index") -> None:
    if values.numel():
        for bound in torch.stack(torch.aminmax(values)).tolist():
            _require(lowest <= bound <= highest, f"{what} {bound} is not between {lowest} and {highest}")


def _index(indices: Tensor, size: int, wraps: bool = False) -> None:
    _within(indices, -size if wraps else 0, size - 1)


def _size(given: _Arguments) -> int:
    tensor, dim = given["self"], given.get("dim")
    return int(tensor.numel() if dim is None or not tensor.dim() else tensor.shape[dim])


def _advanced_indexing(given: _Arguments) -> None:
    sizes = iter(given["self"].shape)
    for indices in given["indices"]:
        is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
        covered = [next(sizes, 0) for _ in range(indices.dim() if is_mask else 1)]
        if indices is not None and not is_mask:
            _index(indices, covered[0], wraps=True)


def _embedding_bag(given: _Arguments) -> None:
    indices, offsets = given["indices"], given["offsets"]
    _index(indices, len(given["weight"]))
    _within(offsets[:1], 0, 0, "the first offset")
    _within(offsets, 0, len(indices), "offset")
    _within(offsets.diff(), 0, len(indices), "the size of a bag")


def _classes(given: _Arguments) -> int:
    return int(given["self"].shape[given["self"].dim() > 1])


def _labels(given: _Arguments) -> None:
    if not (target := given["target"]).is_floating_point():
        _within(target[target != given.get("ignore_index", -100)], 0, _classes(given) - 1, "target")


def _one_hot(given: _Arguments) -> None:
    classes = given.get("num_classes", -1)
    _within(given["self"], 0, classes - 1 if classes >= 0 else math.inf, "class")


def _ctc_labels(given: _Arguments) -> None:
    """Its kernel reads past its input instead of asserting. Other lengths would make labels of the padding."""
    targets = given["targets"]
    if targets.dim() == 2:
        lengths = torch.as_tensor(given["target_lengths"], device=targets.device).reshape(-1, 1)
        targets = targets[torch.arange(targets.shape[1], device=targets.device) < lengths]
    _within(targets, 0, given["log_probs"].shape[-1] - 1, "target")


def _masked_scatter(given: _Arguments) -> None:
    mask, _ = torch.broadcast_tensors(given["mask"], given["self"])
    _require(mask.count_nonzero() <= given["source"].numel(), "the mask selects more elements than the source has")


def _repeat_interleave(given: _Arguments) -> None:
    if isinstance(repeats := given["repeats"], Tensor):
        _within(repeats, 0, math.inf, "the number of repeats")
        total = int(repeats.sum()) * (_size(given) if "self" in given and repeats.numel() == 1 else 1)
        _require(given.get("output_size") in (None, total), "the repeats do not add up to `output_size`")


def _binary_cross_entropy(given: _Arguments) -> None:
    _within(given["self"], 0, 1, "input")
    _within(given["target"], 0, 1, "target")


def _multinomial(given: _Arguments) -> None:
    weights = given["self"]
    _within(weights, 0, torch.finfo(weights.dtype).max, "probability")
    _require((weights > 0).any(-1).all(), "the probabilities add up to 0")


def _bernoulli(given: _Arguments) -> None:
    if isinstance(probabilities := given.get("p"), Tensor):
        _within(probabilities, 0, 1, "probability")


def _assert_async(given: _Arguments) -> None:
    _require(given["self"], given.get("assert_msg", "the asserted tensor is 0"))


# Under inference mode, ops such as `one_hot` arrive whole, and not as the ops that they are made of.
_CHECKS_BY_NAMES: dict[str, Callable[[_Arguments], None]] = {
    "index index_put index_put_impl unsafe_index unsafe_index_put": _advanced_indexing,
    "gather index_select index_add index_copy index_reduce scatter scatter_add scatter_reduce": lambda given: _index(
        given["index"], _size(given)
    ),
    "index_fill take put": lambda given: _index(given["index"], _size(given), wraps=True),
    "take_along_dim": lambda given: _index(given["indices"], _size(given), wraps=given.get("dim") is not None),
    "embedding": lambda given: _index(given["indices"], len(given["weight"])),
    "embedding_renorm": lambda given: _index(given["indices"], len(given["self"]), wraps=True),
    "embedding_bag embedding_bag_forward_only": _embedding_bag,
    "nll_loss nll_loss_forward nll_loss2d nll_loss2d_forward nll_loss_nd cross_entropy_loss": _labels,
    "multi_margin_loss": lambda given: _index(given["target"], _classes(given)),
    "multilabel_margin_loss multilabel_margin_loss_forward": lambda given: _within(
        given["target"], -1, _classes(given) - 1, "target"
    ),
    "max_unpool2d max_unpool3d": lambda given: _index(given["indices"], math.prod(given["output_size"])),
    "ctc_loss cudnn_ctc_loss": _ctc_labels,
    "one_hot": _one_hot,
    "masked_scatter": _masked_scatter,
    "repeat_interleave": _repeat_interleave,
    "binary_cross_entropy": _binary_cross_entropy,
    "multinomial": _multinomial,
    "bernoulli": _bernoulli,
    "poisson": lambda given: _within(given["self"], 0, math.inf, "rate"),
    "assert_async": _assert_async,
}
_CHECKS = {name: check for names, check in _CHECKS_BY_NAMES.items() for name in names.split()}


def check(op: Any, given: _Arguments) -> None:
    """Raise `BadArgument` if the op's kernel would assert. That takes a wait for the device."""
    name, _, overload = op.__name__.partition(".")
    if op.namespace != "aten" or (checker := _CHECKS.get(name.strip("_"))) is None:
        return
    if name == "bernoulli" and overload in ("default", "out"):
        given = {"p": given["self"]}
    try:
        checker(given)
    except BadArgument as error:
        raise BadArgument(f"`{name}`: {error}") from None
