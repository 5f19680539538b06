from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from lightning_nanguard.runtime import containers


@dataclass(frozen=True, slots=True)
class Slotted:
    x: object


class ReadOnly(dict):
    def __init__(self, x):
        super().__init__(x=x)

    def __setitem__(self, key, value):
        raise TypeError("read only")


class KeysAsAttributes(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Plain:
    def __init__(self, x):
        self.x, self.itself = x, self


class Shadowed:
    """torch_geometric's storages keep a value under the name of a property."""

    def __init__(self, x):
        vars(self)["x"] = x

    @property
    def x(self):
        return vars(self)["x"]


HOLDERS = {
    "[0]": [lambda x: [x], lambda x: (x,), lambda x: deque([x])],
    "['x']": [
        *(lambda x, kind=kind: kind({"x": x}) for kind in (dict, OrderedDict, UserDict, MappingProxyType)),
        lambda x: defaultdict(list, x=x),
        ReadOnly,
        KeysAsAttributes,
    ],
    ".x": [namedtuple("Named", "x"), lambda x: SimpleNamespace(x=x), Slotted, Plain, Shadowed],
}
every_holder = pytest.mark.parametrize(("path", "hold"), [(path, hold) for path in HOLDERS for hold in HOLDERS[path]])


@every_holder
def test_mapping_makes_a_copy_of_the_same_class(path, hold):
    original = hold(one := torch.ones(()))
    doubled = containers.map_tensors(original, lambda tensor: tensor * 2)
    assert type(doubled) is type(original)
    assert containers.named_tensors(doubled) == {f"batch{path}": 2}
    assert containers.tensors_in(original)[0] is one


def test_what_is_reached_twice_stays_one_thing():
    tensor = torch.ones(())
    first, second = containers.map_tensors([Plain(tensor), tensor], torch.clone)
    assert first.x is second is not tensor
    assert first.itself is first
    assert len(set(containers.map_tensors([tensor, tensor], torch.clone))) == 1


def test_modules_datasets_and_iterators_are_not_looked_into():
    held = [torch.nn.Linear(1, 1), torch.utils.data.TensorDataset(torch.ones(1)), iter([torch.ones(1)])]
    assert containers.tensors_in(held) == []
    assert containers.map_tensors(held, torch.clone) == held


def test_walking_without_a_change_returns_the_value_itself():
    value = {"a": [torch.ones(1)]}
    assert containers.walk(value, lambda path, leaf: leaf) is value


class Graph:
    """A batch of torch_geometric keeps each field's offsets under the field's own name."""

    def __init__(self, x):
        self._fields, self._offsets = {"x": x}, {"x": torch.tensor([0, 1])}

    def __getitem__(self, name):
        return self._fields[name]


def test_a_tensor_does_not_hide_another_of_the_same_key():
    named = containers.named_tensors(graph := Graph(torch.ones(1)))
    assert list(named) == ["batch['x']", "batch._offsets['x']"]
    assert named["batch['x']"] is graph["x"]
