"""Tensor subclasses, rare dtypes and masks among the weights and buffers."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_nanguard import NanGuardCallback
from lightning_nanguard.runtime import tensors
from tests.helpers import Model, Sabotage, adam, assert_identical, fit, make_batches, rolled_back, without


class Tagged(torch.Tensor):
    """A subclass that spreads to every result, as MONAI's and torchvision's do."""


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def causal_mask():
    return torch.full((4, 4), -math.inf).triu(1)


EXTRAS = {
    "mask": causal_mask,
    "subclass": lambda: torch.ones(3).as_subclass(Tagged),
    "fp8": lambda: torch.ones(3).to(torch.float8_e4m3fn),
    "fp8 mask": lambda: causal_mask().to(torch.float8_e5m2),
    "fp64": lambda: torch.full((3,), 1e300, dtype=torch.float64),
    "complex": lambda: torch.ones(3, dtype=torch.complex128).conj(),
    "integers": lambda: torch.ones(3, dtype=torch.uint16),
    "booleans": lambda: torch.ones(3, dtype=torch.bool),
    "scalar": lambda: torch.tensor(math.inf),
    "empty": lambda: torch.ones(0, 3),
    "expanded": lambda: torch.ones(1).expand(5, 3),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "compressed": lambda: torch.eye(3).to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
}


def skip_and_roll_back(make_model, convert=lambda tensor: tensor):
    """A guarded run with a fault and a rollback ends as a plain run on the batches whose updates were kept."""
    made = [[convert(tensor) for tensor in batch] for batch in make_batches(8, {1: "forward"})]
    model, plain, guard = make_model(), make_model(), NanGuardCallback(snapshot_every_n_steps=2)
    fit(model, made, guard, Sabotage([5]))
    fit(plain, without(made, [1, *rolled_back(guard, 6)]))
    assert [(each.action, each.cause.op) for each in guard.incidents] == [("skip", "log"), ("rollback", "AdamW")]
    assert_identical(*([tensors.parts(weight) for weight in each.net.parameters()] for each in (model, plain)))


@pytest.mark.parametrize("name", EXTRAS)
def test_a_frozen_parameter_and_a_buffer_of_any_kind(name):
    def make_model():
        model = Model(adam)
        model.extra = frozen(EXTRAS[name]())
        model.register_buffer("constant", EXTRAS[name]())
        return model

    skip_and_roll_back(make_model)


def test_batches_of_a_subclass_that_spreads():
    skip_and_roll_back(lambda: Model(adam), lambda tensor: tensor.as_subclass(Tagged))


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.detach().as_subclass(Tagged))),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.detach().t().contiguous().t())),
    ],
    ids=["weight norm", "spectral norm", "pruned", "subclass", "transposed"],
)
def test_a_layer_whose_weight_is_not_a_plain_parameter(change):
    def make_model():
        change((model := Model(adam)).net[0])
        return model

    skip_and_roll_back(make_model)


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8", "int8 weights"])
def test_torchao(kind, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    optim, quantization = pytest.importorskip("torchao.optim"), pytest.importorskip("torchao.quantization")

    def run(made, *callbacks):
        model = Model(adam if kind == "int8 weights" else getattr(optim, kind))
        model.net = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 1))
        if kind == "int8 weights":
            quantization.quantize_(model.net[1], quantization.Int8WeightOnlyConfig())
            model.net[0].requires_grad_(False)
        fit(model, made, *callbacks)
        return [tensors.parts(weight) for weight in model.parameters()]

    made, guard = make_batches(9, {1: "input"}), NanGuardCallback(snapshot_every_n_steps=2)
    assert_identical(run(made, guard, Sabotage([5])), run(without(made, [1, *rolled_back(guard, 6)])))
    assert (guard.stats.skipped_steps, guard.stats.rollbacks) == (2, 1)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32], ids=str)
def test_packed_codes_that_look_like_nan_are_no_fault(storage):
    def quantized():
        model = Model(adam)
        model.codes = frozen(torch.arange(255, 127, -1, dtype=torch.uint8).repeat_interleave(4).view(storage))
        return model

    assert quantized().codes.isnan().any()
    skip_and_roll_back(quantized)
