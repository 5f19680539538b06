"""Turns a batch into what `torch.load(weights_only=True)` accepts, and back.

An object is stored as the name of its class, its items and its attributes. It is rebuilt without its constructor.
"""

import enum
import weakref
from collections import UserDict, defaultdict, deque, namedtuple
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_nanguard.diagnosis.replay import classes
from lightning_nanguard.runtime import containers

_AS_THEY_ARE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_SPANS = {"range": range, "slice": slice}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_NO_PART_OF_A_BATCH = (nn.Module, Dataset, Iterator)
_MAX_DEPTH = 8
"""Of objects within objects."""


class Missing:
    """Stands for a value that could not be stored, such as a function or an open file."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(f"the step needs a {self._name} in its batch, which cannot be stored without pickle")

    __getattr__ = __getitem__ = __call__


def pack(value: Any, device_type: str = "cpu", keeps_text: bool = True) -> Any:
    """`device_type` is where the step ran. Raises `TypeError` if none of the value can be stored.

    Unless it `keeps_text`, every string and path is stored empty, but for the keys.
    """
    packed = _Packer(device_type, keeps_text).pack(value, 0)
    if isinstance(packed, dict) and packed["kind"] == "missing":
        raise TypeError(f"the batch is a {packed['name']}, which cannot be stored without pickle")
    return packed


def unpack(value: Any, device: torch.device) -> Any:
    """Rebuild a batch on `device`, but for the tensors that the step got on the host while it ran elsewhere."""
    return _Unpacker(device).unpack(value)


def _is_data(kind: type) -> bool:
    return classes.is_allowed(kind) and containers.can_be_blank(kind) and not issubclass(kind, _NO_PART_OF_A_BATCH)


class _Packer:
    def __init__(self, device_type: str, keeps_text: bool) -> None:
        self._device_type, self._keeps_text = device_type, keeps_text
        self._objects: dict[int, tuple[int, object]] = {}

    def pack(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value if self._keeps_text or kind not in (str, bytes) else kind()
        if isinstance(value, Tensor):
            return self._pack_tensor(value)
        if isinstance(value, np.ndarray | np.generic):
            data = self.pack(value.tolist(), depth)
            return {"kind": "array", "dtype": value.dtype.str, "shape": list(value.shape), "data": data}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = {key: self.pack(getattr(value, key), depth) for key in value._fields}
            return {"kind": "namedtuple", **classes.describe(kind), "data": fields}
        if kind in _COLLECTIONS.values() or isinstance(value, tuple):
            name = "tuple" if isinstance(value, tuple) else kind.__name__
            return {"kind": name, "data": [self.pack(item, depth) for item in value]}
        if kind in _SPANS.values():
            return {"kind": kind.__name__, "data": self.pack([value.start, value.stop, value.step], depth)}
        if kind is dict or (isinstance(value, Mapping) and not _is_data(kind)):
            return {"kind": "mapping", **classes.describe(dict), "data": self._pack_items(value, depth)}
        if kind is weakref.ref:
            return {"kind": "weakref", "data": self.pack(value(), depth)}
        if isinstance(value, enum.Enum):
            return {"kind": "enum", **classes.describe(kind), "data": pack(value.value)}
        if isinstance(value, PurePath):
            return {"kind": "path", **classes.describe(kind), "data": self.pack(str(value), depth)}
        if isinstance(value, type) and classes.is_allowed(value):
            return {"kind": "class", **classes.describe(value), "data": None}
        return self._pack_object(value, depth + 1)

    def _pack_tensor(self, tensor: Tensor) -> Any:
        # A copy, or the file would hold all of the dataset that the batch is a slice of.
        data = tensor.detach().to("cpu", copy=True)
        data = data if type(data) is Tensor else data.as_subclass(Tensor)  # A sparse tensor refuses that.
        stays = tensor.is_cpu and self._device_type != "cpu"
        if stays or tensor.requires_grad:
            return {"kind": "tensor", "on_host": stays, "requires_grad": tensor.requires_grad, "data": data}
        return data

    def _pack_items(self, mapping: Mapping[Any, Any], depth: int) -> list[list[Any]]:
        return [
            [key if type(key) is str else self.pack(key, depth), self.pack(item, depth)]
            for key, item in mapping.items()
        ]

    def _pack_object(self, value: Any, depth: int) -> Any:
        if id(value) in self._objects:
            return {"kind": "again", "data": self._objects[id(value)][0]}
        kind = type(value)
        if depth > _MAX_DEPTH or not _is_data(kind):
            return {"kind": "missing", "name": kind.__name__, "data": None}
        self._objects[id(value)] = (number := len(self._objects), value)
        packed: dict[str, Any] = {"kind": "object", **classes.describe(kind), "number": number}
        if isinstance(value, dict):
            packed["items"] = self._pack_items(value, depth)
        elif isinstance(value, list | deque):
            packed["elements"] = [self.pack(item, depth) for item in value]
        if isinstance(value, defaultdict):
            packed["factory"] = getattr(value.default_factory, "__name__", None)
        if getattr(value, "__dict__", None) is value:  # A dict whose keys are its attributes.
            return packed | {"data": None}
        return packed | {"data": {key: self.pack(item, depth) for key, item in containers.attributes(value).items()}}


class _Unpacker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._objects: dict[int, Any] = {}

    def unpack(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self._device)
        if not isinstance(value, dict):
            return value
        kind, data = value["kind"], value["data"]
        match kind:
            case "tensor":
                return data.to("cpu" if value["on_host"] else self._device).requires_grad_(value["requires_grad"])
            case "array":
                return np.array(self.unpack(data), dtype=value["dtype"]).reshape(value["shape"])[()]
            case "list" | "tuple" | "set" | "frozenset":
                return _COLLECTIONS[kind](map(self.unpack, data))
            case "range" | "slice":
                return _SPANS[kind](*self.unpack(data))
            case "weakref":
                return (lambda: None) if data is None else weakref.ref(self.unpack(data))
            case "again":
                return self._objects[data]
            case "missing":
                return Missing(value["name"])
        return self._unpack_instance(value, classes.find(value))

    def _unpack_instance(self, value: dict[str, Any], cls: Any) -> Any:
        """Where its class is not imported, a plain one takes its place."""
        data = value["data"]
        match value["kind"]:
            case "class":
                return cls or Missing(value["name"])
            case "enum":
                return cls(self.unpack(data)) if isinstance(cls, enum.EnumType) else self.unpack(data)
            case "path":
                return cls(data) if cls and issubclass(cls, PurePath) else data
            case "namedtuple":
                is_same = cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(data)
                return tuple.__new__(cls if is_same else namedtuple("Batch", data), map(self.unpack, data.values()))
            case "mapping":  # Version 1 stored every mapping so.
                items = {self.unpack(key): self.unpack(item) for key, item in data}
                if not cls or not issubclass(cls, dict | UserDict) or cls.__module__ == "collections":
                    return items
                return cls(**items) if hasattr(cls, "__dataclass_fields__") else cls(items)
            case "object" | "dataclass":
                return self._unpack_object(value, cls)
        raise ValueError(f"it holds a {value['kind']!r}")

    def _unpack_object(self, value: dict[str, Any], cls: Any) -> Any:
        plain = _Items if "items" in value else _Elements if "elements" in value else SimpleNamespace
        instance = self._objects[value.get("number", -1)] = containers.blank(cls or plain)
        if "elements" in value:
            (deque if isinstance(instance, deque) else list).extend(instance, map(self.unpack, value["elements"]))
        if isinstance(instance, defaultdict):
            instance.default_factory = _FACTORIES.get(value.get("factory", ""))
        if value["data"] is None:
            object.__setattr__(instance, "__dict__", instance)
        children = [(self.unpack(key), self.unpack(item)) for key, item in value.get("items", ())]
        children += [(containers.Attribute(key), self.unpack(item)) for key, item in (value["data"] or {}).items()]
        return containers.fill(instance, children)


class _Items(dict[Any, Any]):
    """A dict that can have attributes."""


class _Elements(list[Any]):
    """A list that can have attributes."""
