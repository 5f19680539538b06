"""Plain Python versions of torch's higher-order ops, for a replay. `tests/runtime/test_higher_order_internals.py`
compares each with the op that it stands for.

These ops have Dynamo find the tensors that their functions close over. A replay runs without Dynamo, so they would
lose those gradients or raise. As plain Python they are differentiated like any code, and a trace sees into them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

_Function = Callable[..., Any]


def _cond(predicate: Any, if_true: _Function, if_false: _Function, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on: _Function, body: _Function, carried: Any, others: Sequence[Any], **hints: Any) -> Any:
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return tuple(carried)


def _stacked(results: list[Any]) -> Any:
    return tree_map(lambda *items: None if items[0] is None else torch.stack(items), *results)


def _map(function: _Function, inputs: Sequence[Tensor], others: Sequence[Any], **hints: Any) -> Any:
    return _stacked([function(*row, *others) for row in zip(*inputs, strict=True)])


def _scan(
    combine: _Function, carried: Any, inputs: Sequence[Tensor], additional_inputs: Sequence[Any], **hints: Any
) -> Any:
    outputs, count = [], len(carried)
    for row in zip(*inputs, strict=True):
        results = combine(*carried, *row, *additional_inputs)
        carried = results[:count]
        outputs.append(list(results[count:]))
    return (*carried, *_stacked(outputs))


def _associative_scan(combine: _Function, inputs: Sequence[Tensor], additional_inputs: Sequence[Any]) -> Any:
    first, *rows = zip(*inputs, strict=True)
    results = [list(first)]
    for row in rows:
        results.append(list(combine(*results[-1], *row, *additional_inputs)))
    return _stacked(results)


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    """The scores are computed again in backward, so that only one layer's exist at a time."""
    from torch._higher_order_ops.flex_attention import math_attention

    device = query.device.type
    if torch.is_autocast_enabled(device):
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    with torch.autocast(device, enabled=False):
        return checkpoint(lambda *three: math_attention(*three, *others), query, key, value, use_reentrant=False)


_PLAIN: dict[str, _Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "map_impl": _map,
    "scan": _scan,
    "associative_scan": _associative_scan,
    "flex_attention": _flex_attention,
}


def _dispatch(plain: _Function, original: _Function, key: object, /, *args: Any, **kwargs: Any) -> Any:
    if torch._dynamo.eval_frame._stance.stance == "force_eager":
        return plain(*args, **kwargs)
    return original(key, *args, **kwargs)  # This replay is meant to run as the step did.


def plain_versions() -> Iterator[tuple[object, _Function]]:
    """Each op that has been imported, and a wrapper for its `dispatch` method."""
    for name, plain in _PLAIN.items():
        if (op := torch._ops._higher_order_ops.get(name)) is not None:
            yield op, partial(_dispatch, plain)


class Opaque:
    """Any other higher-order op, with the attributes of an ATen op."""

    namespace, tags, is_view = "higher_order", (), False
    _schema = SimpleNamespace(arguments=())

    def __init__(self, op: Any) -> None:
        self.overloadpacket, self.__name__ = op, op.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overloadpacket(*args, **kwargs)


def is_higher_order(op: object) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)
