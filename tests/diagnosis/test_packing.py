"""A batch of any class goes through `torch.load(weights_only=True)`."""

import abc
import enum
import gc
import io
import subprocess
import tempfile
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import pytest
import torch

from lightning_nanguard.diagnosis.replay.packing import pack, unpack
from lightning_nanguard.runtime import containers
from tests.runtime.test_containers import every_holder

CPU = torch.device("cpu")


def stored(value):
    file = io.BytesIO()
    torch.save(pack(value), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_holder
def test_a_holder_of_any_class(path, hold):
    original = hold(torch.ones(()))
    back = unpack(stored(original), CPU)
    assert containers.named_tensors(back) == {f"batch{path}": 1}
    assert type(back).__name__ == type(original).__name__.replace("mappingproxy", "dict")


class Split(enum.IntEnum):
    TRAIN = 1


@pytest.mark.parametrize(
    "value",
    [
        Split.TRAIN,
        Split,
        Path("a/b"),
        {1, 2},
        range(3),
        slice(1, None),
        1j,
        torch.half,
        torch.Size([2]),
        Counter("aab"),
    ],
    ids=repr,
)
def test_the_values_that_come_with_a_batch(value):
    (back,) = unpack(stored([value]), CPU)
    assert (back, type(back)) == (value, type(value))


def test_order_default_values_and_requires_grad():
    ordered, lists, leaf = unpack(
        stored([OrderedDict(b=1, a=2), defaultdict(list), torch.ones(1).requires_grad_()]), CPU
    )
    assert (list(ordered), lists["new"], leaf.requires_grad) == (["b", "a"], [], True)


class Store:
    pass


class Graph(abc.ABC):  # noqa: B024
    """Built like torch_geometric's `Data`."""

    def __init__(self, x):
        self.store = Store()
        self.store.x, self.store.parent = x, weakref.ref(self)

    def __getattr__(self, name):
        return getattr(vars(self)["store"], name)


class Batched(metaclass=type("Meta", (type,), {})):
    def size(self):
        return len(self.x)


@pytest.mark.parametrize("still_exists", [True, False])
def test_a_class_that_a_factory_made(still_exists):
    made = type("Both", (type(Batched), abc.ABCMeta), {})("GraphBatch", (Batched, Graph), {})
    packed, known = stored(made(torch.ones(3))), weakref.ref(made)
    if not still_exists:
        del made
        gc.collect()
    back = unpack(packed, CPU)
    assert (type(back) is known(), type(back).__bases__, back.size()) == (still_exists, (Batched, Graph), 3)
    assert back.store.parent() is back


def test_what_cannot_be_stored_says_so_when_it_is_used():
    batch = Store()
    batch.x, batch.transform, batch.lock, batch.model = torch.ones(1), lambda x: x, threading.Lock(), torch.nn.ReLU()
    back = unpack(stored(batch), CPU)
    assert back.x == 1
    for use, name in [(back.transform, "function"), (lambda: back.lock.acquire, "lock"), (back.model, "ReLU")]:
        with pytest.raises(AttributeError, match=f"needs a {name} in its batch"):
            use()
    with pytest.raises(TypeError, match="the batch is a lock"):
        pack(batch.lock)


class Cleans:
    def __del__(self):
        Path("sprung").touch()


@pytest.mark.parametrize("kind", ["object", "class"])
@pytest.mark.parametrize(
    ("module", "name"),
    [(subprocess.__name__, "Popen"), (tempfile.__name__, "TemporaryDirectory"), (__name__, "Cleans"), ("this", "s")],
)
def test_a_file_cannot_import_anything_or_bring_up_a_class_that_acts(kind, module, name, capsys):
    back = unpack({"kind": kind, "module": module, "name": name, "data": {}}, CPU)
    assert type(back).__name__ in ("SimpleNamespace", "Missing")
    del back
    assert (Path("sprung").exists(), capsys.readouterr().out) == (False, "")
