"""Turns a batch into what `torch.load(weights_only=True)` accepts, and back."""

import dataclasses
import sys
from collections import UserDict, namedtuple
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard.runtime import containers


def pack(value: Any) -> Any:
    """Raises `TypeError` for what only pickle could store."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        # A copy, or the file would hold all of the dataset that the batch is a slice of.
        return value.detach().to("cpu", copy=True).as_subclass(Tensor)
    if isinstance(value, np.ndarray | np.generic):
        return {"kind": "array", "dtype": value.dtype.str, "shape": list(value.shape), "data": pack(value.tolist())}
    name = {"module": kind.__module__, "name": kind.__qualname__}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"kind": "namedtuple", **name, "data": {key: pack(getattr(value, key)) for key in value._fields}}
    if isinstance(value, list | tuple):
        return {"kind": "list" if isinstance(value, list) else "tuple", "data": list(map(pack, value))}
    if isinstance(value, Mapping):
        return {"kind": "mapping", **name, "data": [[pack(key), pack(item)] for key, item in value.items()]}
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        fields = containers.attributes(value)
        return {"kind": "dataclass", **name, "data": {key: pack(item) for key, item in fields.items()}}
    raise TypeError(f"the batch holds a {kind.__name__}, which cannot be stored without pickle")


def unpack(value: Any, device: torch.device) -> Any:
    """Rebuild a batch. A class is used only if it is already imported and is of the kind that was stored."""
    if isinstance(value, Tensor):
        return value.to(device)
    if not isinstance(value, dict):
        return value
    kind, data = value["kind"], value["data"]
    if kind == "array":
        return np.array(unpack(data, device), dtype=value["dtype"]).reshape(value["shape"])[()]
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(unpack(item, device) for item in data)
    cls = _imported_class(value["module"], value["name"])
    if kind == "mapping":
        items = {unpack(key, device): unpack(item, device) for key, item in data}
        if not issubclass(cls, dict | UserDict) or cls.__module__ == "collections":
            return items
        return cls(**items) if dataclasses.is_dataclass(cls) else cls(items)
    fields = {key: unpack(item, device) for key, item in data.items()}
    if kind == "namedtuple":
        is_same = issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(fields)
        return tuple.__new__(cls if is_same else namedtuple("Batch", fields), fields.values())
    if not dataclasses.is_dataclass(cls):
        return SimpleNamespace(**fields)
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in fields:
            object.__setattr__(instance, field.name, fields[field.name])
    return instance


def _imported_class(module: str, name: str) -> type:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object
