"""Reaching the tensors in a batch, an output or an optimizer's state, whatever holds them.

Containers are read and filled through their built-in base class, since their own methods may refuse or do more.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

Path = tuple[Any, ...]
"""The keys, indices and `Attribute`s that lead to a value."""

_MAX_DEPTH = 8
_MAX_ITEMS = 10_000
_MUTABLE = (list, dict, deque, OrderedDict, defaultdict)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Opaque:
    """What derives from this is not looked into."""


_OPAQUE = (
    Opaque,
    Tensor,
    nn.Module,
    Dataset,
    Iterator,
    np.ndarray,
    np.generic,
    type,
    ModuleType,
    FunctionType,
    PurePath,
)


class Attribute(str):
    """The name of an attribute, as opposed to a key."""


def attributes(value: object) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    state: Any = object.__getstate__(value) or {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state


def children(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)
    if kind is list or kind is tuple:
        return list(enumerate(value)) if len(value) <= _MAX_ITEMS and not SCALARS.issuperset(map(type, value)) else []
    if kind is dict or kind is MappingProxyType:
        return list(value.items()) if len(value) <= _MAX_ITEMS else []
    if kind in SCALARS or isinstance(value, _OPAQUE) or hasattr(kind, "__del__"):  # A copy would free what it shares.
        return []
    items: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        items = list(dict.items(value) if not isinstance(value, OrderedDict) else OrderedDict.items(value))
    elif isinstance(value, list | tuple | deque):
        items = list(zip(map(Attribute, getattr(kind, "_fields", ())), value, strict=False)) or list(enumerate(value))
    if isinstance(value, tuple) or getattr(value, "__dict__", None) is value:
        return items
    return items + [(Attribute(name), item) for name, item in attributes(value).items()]


def blank(kind: type) -> Any:
    """An instance on which none of its class's own code has run."""
    built_in: Any = next(base for base in kind.__mro__ if isinstance(base.__new__, BuiltinFunctionType))
    return built_in.__new__(kind)


def can_be_blank(kind: type) -> bool:
    """Whether its items and attributes are all that an instance holds. One written in C may hold more."""
    native = next(base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))
    try:
        return native in (object, SimpleNamespace, *_MUTABLE) and blank(kind) is not None
    except TypeError:
        return False


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is dict:
        return value.copy()
    if isinstance(value, tuple | MappingProxyType):
        return value
    if hasattr(kind, "__copy__") and (twin := copy.copy(value)) is not value:
        return twin
    twin = blank(kind)
    if isinstance(value, list):
        list.extend(twin, value)
    if getattr(value, "__dict__", None) is value:  # A dict whose keys are its attributes.
        object.__setattr__(twin, "__dict__", twin)
    return fill(twin, children(value))


def fill(twin: Any, children: list[tuple[Any, Any]]) -> Any:
    kind = type(twin)
    if isinstance(twin, tuple):
        items = [item for _, item in children]
        return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    if kind is MappingProxyType:
        return MappingProxyType(dict(children))
    base: Any = next((base for base in (list, OrderedDict, dict, deque) if isinstance(twin, base)), None)
    for key, item in children:
        if type(key) is Attribute:
            _set_attribute(twin, str(key), item)
        else:
            base.__setitem__(twin, key, item)
    return twin


def _set_attribute(owner: object, name: str, value: Any) -> None:
    """Past a property of the same name, which may have no setter."""
    if isinstance(getattr(type(owner), name, None), MemberDescriptorType):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def _flat_tensors(value: Any) -> Collection[Tensor]:
    """The items of a plain container that holds different tensors and nothing else, as most batches do."""
    kind = type(value)
    items = value if kind is list or kind is tuple else value.values() if kind is dict else ()
    is_flat = len(items) <= _MAX_ITEMS and set(map(type, items)) == {Tensor} and len(set(map(id, items))) == len(items)
    return items if is_flat else ()


def walk(value: Any, visit: Callable[[Path, Any], Any], *, copies: bool = False) -> Any:
    """Pass everything that is no container through `visit`, and return `value` with the results in their places.

    `value` itself is never changed. With `copies`, every container of tensors is a new one. Without, only those are in
    which something was replaced. What is reached twice is visited once.
    """
    return _walk(value, (), visit, copies, {})


def _walk(node: Any, path: Path, visit: Callable[[Path, Any], Any], copies: bool, seen: dict[int, Any]) -> Any:
    if id(node) in seen:
        return seen[id(node)][1]
    items = None if isinstance(node, Tensor) or len(path) >= _MAX_DEPTH else children(node)
    if not items:
        result = visit(path, node.copy() if copies and type(node) in _MUTABLE else node)
        if type(node) not in SCALARS:
            seen[id(node)] = (node, result)
        return result
    twin = None
    if copies and type(node) not in (list, tuple, dict):
        if not isinstance(node, _MUTABLE) and not any(isinstance(leaf, Tensor | Opaque) for _, leaf in leaves(node)):
            return node
        items = children(twin := _copy(node))  # Its own `__copy__` may have tied new parts to the twin.
    seen[id(node)] = (node, node if twin is None else twin)
    results = [(key, _walk(item, (*path, key), visit, copies, seen)) for key, item in items]
    if copies or any(new is not old for (_, new), (_, old) in zip(results, items, strict=True)):
        seen[id(node)] = (node, fill(_copy(node) if twin is None else twin, results))
    return seen[id(node)][1]


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """Copy the containers of `value`, passing each tensor through `function`."""
    if items := _flat_tensors(value):
        results = map(function, items)
        return dict(zip(value, results, strict=True)) if type(value) is dict else type(value)(results)
    return walk(value, lambda path, leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, copies=True)


def leaves(value: Any) -> list[tuple[Path, Any]]:
    """All in `value` that is no container, or a list of nothing but numbers and strings."""
    if type(value) in SCALARS or isinstance(value, Tensor):
        return [((), value)]
    found: list[tuple[Path, Any]] = []

    def note(path: Path, leaf: Any) -> Any:
        found.append((path, leaf))
        return leaf

    walk(value, note)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return list(_flat_tensors(value)) or [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def named_tensors(value: Any, root: str = "batch") -> dict[str, Tensor]:
    return named_leaves(value, root, lambda leaf: isinstance(leaf, Tensor))


def named_leaves(value: Any, root: str, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The wanted leaves of `value`, by the expression that reaches each. No two share a name."""
    found: dict[str, Any] = {}
    for path, leaf in leaves(value):
        if is_wanted(leaf):
            name = _expression(root, _public_path(value, path))
            found[_expression(root, path) if name in found else name] = leaf
    return found


def _public_path(value: Any, path: Path) -> Path:
    if isinstance(value, Mapping) and len(path) > 1 and type(path[0]) is Attribute and type(path[1]) is str:
        return path[1:]  # The dict in which a mapping keeps its items.
    if hasattr(type(value), "__getitem__") and len(path) > 1 and type(path[-1]) is str:
        is_private = all(type(key) is Attribute and key.startswith("_") for key in path[:-1])
        return path[-1:] if is_private else path  # As with a graph of torch_geometric.
    return path


def _expression(root: str, path: Path) -> str:
    return root + "".join(f".{key}" if type(key) is Attribute else f"[{key!r}]" for key in path)
