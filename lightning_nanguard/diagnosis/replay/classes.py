"""Finds the class of a stored object among those that are already imported. It imports nothing."""

import sys
import types
from argparse import Namespace
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

_CONTAINERS = (Counter, OrderedDict, UserDict, UserList, defaultdict, deque, dict, list, tuple)
_NAMESPACES = (Namespace, types.SimpleNamespace)
_PATHS = (PosixPath, PurePosixPath, PureWindowsPath, WindowsPath)


def is_allowed(kind: type) -> bool:
    """A file may not bring up what acts when it is dropped, or the standard library's processes, files and such."""
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names - {"abc", "types"}
    return kind in (*_CONTAINERS, *_NAMESPACES, *_PATHS) or not (is_standard or hasattr(kind, "__del__"))


def describe(kind: type) -> dict[str, Any]:
    """A class that a factory makes may not exist yet where it is needed, so its bases are named too."""
    name = {"module": kind.__module__, "name": kind.__qualname__}
    if _by_name(kind.__module__, kind.__qualname__) is kind:
        return name
    return name | {"bases": [describe(base) for base in kind.__bases__ if base is not object]}


def find(description: dict[str, Any]) -> type | None:
    module, name = description["module"], description["name"]
    found = _by_name(module, name)
    if found is None and "bases" in description:
        bases = [base for base in map(find, description["bases"]) if base is not None]
        siblings: list[type] = type.__subclasses__(bases[0] if bases else object)[::-1]
        found = next((kind for kind in siblings if (kind.__module__, kind.__qualname__) == (module, name)), None)
        if found is None and bases:
            found = _derive(module, name, tuple(bases))
    return found if found is not None and is_allowed(found) else None


def _by_name(module: str, name: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _derive(module: str, name: str, bases: tuple[type, ...]) -> type:
    """A class that adds nothing to its bases, as torch_geometric makes for a batch."""
    metaclasses = dict.fromkeys(map(type, bases))
    leaves = tuple(one for one in metaclasses if not any(one in other.__mro__[1:] for other in metaclasses))
    metaclass = leaves[0] if len(leaves) == 1 else type("Metaclass", leaves, {})
    derived: type = metaclass(name.rpartition(".")[2], bases, {"__module__": module, "__qualname__": name})
    return derived
