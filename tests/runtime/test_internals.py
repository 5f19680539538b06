"""Pins each private name of torch and torchmetrics, so that an upgrade that breaks one points straight at it."""

import inspect
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torchmetrics
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from torchmetrics import SumMetric

from lightning_nanguard.runtime import internals
from tests.helpers import Model, adam, read_scalars, sgd


def test_modules_and_metrics():
    norm, metric = nn.InstanceNorm1d(2, track_running_stats=True), SumMetric()
    assert internals.is_normalization(norm)
    assert internals.is_a(norm, "_NormBase")
    assert internals.buffer_table(norm)["running_mean"] is norm.running_mean
    assert internals.parameter_table(layer := nn.Linear(1, 1))["bias"] is layer.bias
    assert "sum_value" in internals.metric_fields(metric)
    assert set(internals.metric_fields(metric)) <= set(vars(metric))
    wrapper = torch.compile(norm, backend="eager")
    assert [internals.is_compiled(module) for module in (norm, wrapper, torch.compile(Model()))] == [False, True, True]
    assert [internals.uncompiled_name(name) for name, _ in nn.Sequential(wrapper).named_modules()] == ["", "0", "0"]


def test_tensors():
    tensor = torch.tensor([3.0, 4.0])
    internals.copy_all([tensor[:1]], [torch.tensor([-3.0])])
    assert (internals.version(tensor), internals.norms([tensor.half()], torch.float32)[0]) == (1, 5)
    assert internals.storage_id(tensor[1:]) == internals.storage_id(tensor) != internals.storage_id(tensor + 1)
    assert (
        internals.tensor_id(tensor) == internals.tensor_id(internals.local(tensor)) != internals.tensor_id(tensor[1:])
    )


def test_the_scaler():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=8.0), nn.Parameter(torch.ones(1))
    optimizer = sgd([weight])
    assert internals.scale_tensor(scaler) is None
    scaler.scale(weight.sum()).backward()
    assert (internals.scale_tensor(scaler), internals.is_unscaled(scaler, optimizer)) == (8, False)
    scaler.unscale_(optimizer)
    assert internals.is_unscaled(scaler, optimizer)
    assert internals.awaits_update(scaler)
    scaler.update()
    assert not internals.awaits_update(scaler)
    assert [internals.unscales_itself(make([weight])) for make in (adam, partial(adam, fused=True))] == [False, True]


def test_a_node_is_numbered_before_its_op_is_dispatched_and_is_known_in_backward():
    class Spy(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = internals.running_node()
            seen.append(internals.newest_node_number() if node is None else internals.node_number(node))
            return op(*args, **kwargs or {})

    seen, leaf, one = [], torch.ones((), requires_grad=True), torch.ones(())
    with Spy():
        torch.autograd.grad(result := leaf.neg(), leaf, one)
        with internals.unseen_by_modes():
            one + 1
    assert seen == [internals.node_number(result.grad_fn)] * 2
    assert internals.custom_function_name(result.grad_fn) is None
    assert internals.argument_schema(torch.ops.aten.add_.Tensor)[:2] == [("self", True), ("other", False)]
    assert {"log1p", "_softmax", "add_"} <= internals.aten_op_names()


def test_a_custom_function_is_known_by_its_node():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return value.clone()

    assert internals.custom_function_name(Same.apply(torch.ones((), requires_grad=True)).grad_fn) == "Same"


def test_a_modules_links():
    assert set(internals.LINKS_TO_OTHERS) <= set(vars(Model()))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_a_scripted_modules_buffers():
    scripted = torch.jit.script(nn.BatchNorm1d(2))
    table = internals.buffer_table(scripted)
    table["running_mean"] = torch.full((2,), 3.0)
    assert (len(table), next(iter(table)), scripted.running_mean.tolist()) == (3, "running_mean", [3, 3])


def test_a_module_compiled_in_place():
    layer = nn.Linear(2, 2)
    layer.compile(backend="eager")
    assert internals.is_compiled(layer)


def test_tensor_subclasses():
    class Marked(torch.Tensor):
        pass

    values = torch.ones(2)
    assert internals.wrapped_tensors(values.as_subclass(Marked)) is None
    assert type(internals.without_subclass(values.as_subclass(Marked))) is torch.Tensor
    nested = torch.nested.nested_tensor([values, values[:1]], layout=torch.jagged)
    assert internals.wrapped_tensors(nested)[0].tolist() == [1, 1, 1]


def test_where_a_module_keeps_what_is_registered():
    assert internals.is_registered("norm._buffers['running_mean']")
    assert {"_buffers", "_parameters"} <= set(vars(Model()))


def test_communication_hooks():
    assert "self._comm_hooks.append((hook, state))" in inspect.getsource(nn.parallel.DistributedDataParallel)
    assert internals.communication_states(Model()) == []


def test_every_name_is_pinned_here():
    source = Path(__file__).read_text()
    defined = re.findall(r"^(?:def )?([a-zA-Z]\w+)(?:\(| = )", inspect.getsource(internals), re.MULTILINE)
    assert [name for name in defined if f"internals.{name}" not in source] == []


def test_lists_gathered_by_item():
    retrieval = torchmetrics.retrieval.RetrievalMAP()
    assert set(internals.lists_gathered_by_item(retrieval)) == {"indexes", "preds", "target"}
    assert internals.lists_gathered_by_item(torchmetrics.CatMetric()) == []


def test_distributions_unchecked(checked_distributions):
    with internals.distributions_unchecked():
        assert torch.distributions.Normal(0.0, 0.0).scale == 0
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, 0.0)


def test_states_that_start_infinite():
    assert internals.states_that_start_infinite(torchmetrics.MaxMetric()) == {"max_value"}
    assert not internals.states_that_start_infinite(torchmetrics.MeanSquaredError())


def test_a_collective_is_waited_for_before_its_result_is_read():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    (values,) = internals.wrapped_tensors(pending := AsyncCollectiveTensor(torch.ones(2)))
    assert (pending.completed, values.tolist()) == (True, [1, 1])


def test_summed():
    """Partial sums are in the scenarios for two ranks."""
    assert internals.summed(plain := torch.ones(2)) is plain


def test_what_the_scaler_found():
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
    scaler.scale(weight.sum() / 0).backward()
    scaler.unscale_(optimizer)
    assert internals.found_infs(scaler, optimizer) == [1]


def test_a_summary_is_written_whole():
    with SummaryWriter("logs") as writer:
        internals.add_summary(writer, Summary(value=[{"tag": "a", "simple_value": 2}]), 5)
    assert read_scalars("logs") == {"a": {5: 2}}
