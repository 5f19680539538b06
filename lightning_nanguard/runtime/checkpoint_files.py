"""Reads the tensors of a checkpoint without the code that wrote it."""

import math
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import files, wording
from lightning_nanguard.runtime import tensors

_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")
_NO_CHECKPOINT = re.compile(r"/incident-\d+-|/(rng_state\w*\.pth|(scheduler|scaler)\.pt|training_args\.bin)$")
"""The guard's reproductions, and the files of Hugging Face's Trainer that hold no weights."""
# Their scalars are best-so-far scores, which start at Inf, and logged values.
_BOOKKEEPING = ("callbacks", "loops", "lr_schedulers", "hyper_parameters", "datamodule_hyper_parameters")


class _Inert:
    """Stands in for any class or function that the file names, and only keeps what it is given."""

    contents: Any

    def __new__(cls, *args: Any) -> "_Inert":
        self = super().__new__(cls)
        self.contents = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.contents = state


def _stand_in(name: str) -> type:
    """The safe loader adds items only to plain dicts and lists, so their kin become those."""
    last = name.rpartition(".")[2].lower()
    plain = (
        OrderedDict if "dict" in last and "config" not in last else list if last.endswith(("list", "deque")) else None
    )
    return type("Inert", (_Inert,), {} if plain is None else {"__new__": lambda *args: plain()})


def find(path: str) -> list[str]:
    """The file itself, or the checkpoints in and below a folder."""
    if not (found := files.below(path)):
        return [path]
    if checkpoints := [file for file in found if file.endswith(_SUFFIXES) and not _NO_CHECKPOINT.search(file)]:
        return checkpoints
    raise ValueError(f"{path} holds no {', '.join(_SUFFIXES)} file. A sharded checkpoint has to be consolidated first.")


def whole_of(path: str) -> str:
    """The checkpoint that a file belongs to. One of Hugging Face's Trainer is a folder."""
    folder = os.path.dirname(path)
    return folder if files.exists(files.join(folder, "trainer_state.json")) else path


def load(path: str) -> Any:
    try:
        return _load(path)
    except FileNotFoundError:
        raise ValueError(f"{path} does not exist") from None
    except IsADirectoryError:
        raise ValueError(f"{path} is a folder. Load it yourself, as with `from_pretrained`, and pass no path") from None
    except ImportError as error:
        raise ValueError(f"{path} needs the package {error.name}") from None
    except Exception as error:
        detail = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise ValueError(
            f"{path} is cut short, was not written by `torch.save`, or cannot be read without running its code"
            f" ({detail or type(error).__name__})"
        ) from None


def _load(path: str) -> Any:
    with files.opened(path, "rb") as file:
        if path.endswith(".safetensors"):
            import safetensors.torch

            return safetensors.torch.load_file(path) if os.path.isfile(path) else safetensors.torch.load(file.read())
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_zip else []
        file.seek(0)
        maps = is_zip and os.path.isfile(path)  # Then it need not fit in memory.
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in foreign]):
            return torch.load(path if maps else file, map_location="cpu", weights_only=True, mmap=maps)


def _walk(value: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, float) and "param_groups" in path and math.isnan(value):
        yield path, torch.tensor(value)
    elif isinstance(value, dict | list | tuple | _Inert) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, _Inert):
            yield from _walk(value.contents, path, seen)
        else:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _walk(item, (*path, key), seen)


def check(path: str) -> tuple[int, list[str]]:
    """How many floating-point tensors a file holds, and a line about each that is not finite."""
    found = list(_walk(load(path), (), set()))
    named = {
        "/".join(map(str, keys)) or "the tensor": tensor
        for keys, tensor in found
        if tensors.is_float(tensor) and (tensor.dim() or not keys or keys[0] not in _BOOKKEEPING)
    }
    if not named:
        raise ValueError(f"{path} holds no floating-point tensors")
    return len(named), [f"{name}: {_describe(named[name])}" for name in tensors.find_nonfinite(named)]


def _describe(tensor: Tensor) -> str:
    numbers = tensors.values(tensor)
    tests = {"NaN": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    counts = {word: sum(int(test(chunk).sum()) for chunk in tensors.chunks(numbers)) for word, test in tests.items()}
    found = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    hint = " (a mask, perhaps)" if not counts["NaN"] and not counts["inf"] else ""
    return f"{found} among {wording.count(numbers.numel(), 'value')}{hint}"
