"""Whatever a batch is made of, a healthy run is untouched, and a bad row is skipped and named."""

import collections
import dataclasses
import enum
import threading
import types
import typing
import weakref

import numpy as np
import pydantic
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from lightning_nanguard import NanGuardCallback
from tests.helpers import BAD_ROW, Model, assert_identical, fit, fit_as_is, make_batches, ours, without


class Delegating:
    def __init__(self, **fields):
        self.fields = fields

    def __getattr__(self, name):
        if name not in self.fields:
            raise AttributeError(name)
        return self.fields[name]

    def to(self, *args, **kwargs):
        return self


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class AttributeDict(dict):
    """A missing attribute is a `KeyError`, as in many a one-line version of this."""

    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


class Lenient:
    """Any attribute that it lacks is `None`."""

    def __init__(self, **fields):
        vars(self).update(fields)

    def __getattr__(self, name):
        return None


class Slotted:
    __slots__ = ("__weakref__", "gate", "unset", "x", "y")

    def __init__(self, x, y, gate):
        self.x, self.y, self.gate = x, y, gate


class Cyclic(Slotted):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.parent, self.proxy = [self, {"root": self}], weakref.proxy(self)


class Uncopyable(Slotted):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.lock, self.stream = threading.Lock(), (line for line in "ab")

    def __reduce_ex__(self, protocol):
        raise TypeError("cannot be copied")


class RefusesCopies(Slotted):
    def __copy__(self):
        raise TypeError("cannot be copied")


class Closing(Slotted):
    """Holds a resource, which it frees when it goes."""

    def __del__(self):
        self.x = None


class Lazy(collections.abc.Mapping):
    def __init__(self, **fields):
        self.columns = list(fields.items())

    def __getitem__(self, key):
        return dict(self.columns)[key]

    def __iter__(self):
        return iter(dict(self.columns))

    def __len__(self):
        return len(self.columns)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor
    gate: torch.Tensor


class Named(typing.NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    gate: torch.Tensor


class Validated(pydantic.BaseModel, frozen=True, arbitrary_types_allowed=True):
    x: torch.Tensor
    y: torch.Tensor
    gate: torch.Tensor


class Split(enum.Enum):
    TRAIN = torch.ones(1)


def with_extras(**fields):
    ragged = [torch.ones(2, 1), torch.ones(1, 1)]
    return fields | {
        "names": np.array(["a", None] * 3, dtype=object),
        "mask": torch.eye(6).to_sparse(),
        "rows": torch.eye(6).to_sparse_csr(),
        "packed": pack_sequence(ragged),
        "jagged": torch.nested.nested_tensor(ragged, layout=torch.jagged),
        "quantized": torch.quantize_per_tensor(torch.ones(6), 0.1, 0, torch.qint8),
        "fp8": torch.ones(6).to(torch.float8_e4m3fn),
        "unsigned": torch.ones(6, dtype=torch.uint16),
        "empty": torch.ones(0, 3),
        "split": Split.TRAIN,
        "others": [{1, 2}, range(3), b"bytes", slice(2), torch.Size([6]), torch.float16, torch.ones(6).max(0)],
        (1, 2): None,
    }


UNPICKLABLE = ("Uncopyable", "proxy", "extras")
CONTAINERS = {
    **{kind.__name__: kind for kind in (Delegating, ReadOnly, AttributeDict, OwnDict, Lenient, Slotted, Cyclic)},
    **{kind.__name__: kind for kind in (Uncopyable, Lazy, Frozen, Named, Validated)},
    "namespace": types.SimpleNamespace,
    "UserDict": collections.UserDict,
    "ChainMap": lambda x, **rest: collections.ChainMap({"x": x}, rest),
    "defaultdict": lambda **fields: collections.defaultdict(list, fields),
    "proxy": lambda **fields: types.MappingProxyType(fields),
    "extras": with_extras,
}


class ByName(Model):
    def transfer_batch_to_device(self, batch, *args):
        return batch

    def loss(self, batch):
        read = batch.__getitem__ if isinstance(batch, collections.abc.Mapping) else lambda name: getattr(batch, name)
        return super().loss([read(name) for name in Named._fields])


def packed(made, container):
    return [container(x=x, y=y, gate=gate) for x, y, gate in made]


def skip_a_fault(model, made, bad, **keywords):
    guard = NanGuardCallback(**keywords)
    fit_as_is(model, made, guard)
    expected = fit(Model(), without(make_batches(len(made)), [bad])).lightning_module
    assert_identical(model.state_dict(), expected.state_dict())
    (incident,) = guard.incidents
    return incident.cause


# A batch that cannot be pickled cannot come from the process that fetches samples, so its rows stand in for them.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.unguarded] * (name in UNPICKLABLE)) for name in CONTAINERS]
)
def test_a_bad_row_is_skipped_and_named(name):
    made = packed(make_batches(4, {2: "forward"}), CONTAINERS[name])
    cause = skip_a_fault(ByName(), made, 2, save_reproductions=int(name != "extras"))  # A jagged tensor is not stored.
    assert (cause.phase, cause.op, cause.rows) == ("forward", "log", (BAD_ROW,)), str(cause)
    assert name == "extras" or "(confirmed:" in cause.evidence


@pytest.mark.unguarded
def test_a_batch_that_cannot_be_copied_costs_one_warning(recwarn):
    skip_a_fault(ByName(), packed(make_batches(4, {2: "forward"}), RefusesCopies), 2)
    assert ["keep a batch" in text for text in ours(recwarn) if "could not" in text] == [True]


def test_a_batch_that_frees_what_it_holds_is_never_copied():
    assert skip_a_fault(ByName(), packed(make_batches(4, {2: "forward"}), Closing), 2, save_reproductions=0).op == "log"


def test_a_step_that_pops_from_its_batch():
    class Popping(ByName):
        def loss(self, batch):
            return Model.loss(self, [batch.pop(name) for name in Named._fields])

    cause = skip_a_fault(Popping(), packed(make_batches(4, {2: "input"}), collections.UserDict), 2)
    assert (cause.phase, cause.rows) == ("input", (BAD_ROW,))


def test_a_batch_of_numpy_arrays():
    class Converting(Model):
        def loss(self, batch):
            return super().loss([torch.from_numpy(array) for array in batch])

    made = [[tensor.numpy() for tensor in batch] for batch in make_batches(4, {2: "forward"})]
    assert skip_a_fault(Converting(), made, 2).op == "log"


def test_a_batch_made_under_inference_mode():
    class Cloning(Model):
        def loss(self, batch):
            return super().loss([tensor.clone() for tensor in batch])

    with torch.inference_mode():
        made = make_batches(4, {2: "forward"})
    assert skip_a_fault(Cloning(), made, 2).op == "log"
