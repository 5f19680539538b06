"""An op that fails in backward is called what torch calls it."""

import re

import pytest
import torch

from lightning_nanguard.diagnosis.trace.nodes import op_of_node
from tests.helpers import Model, guarded, make_batches


def test_torchs_nodes_lead_to_its_ops():
    nodes = [name for name in dir(torch._C._functions) if re.search(r"Backward\d+$", name)]  # noqa: SLF001
    ops = {name: op_of_node(name) for name in nodes}
    assert len(ops) > 500
    assert list(ops.values()).count(None) < len(ops) / 100  # These go by the forward op that was recorded.
    assert [ops[f"{name}Backward0"] for name in ("Log1P", "MaxPool2DWithIndices", "SpecialI0E", "LogSoftmax")] == [
        "log1p",
        "max_pool2d_with_indices",
        "special_i0e",
        "log_softmax",
    ]


@torch.library.custom_op("nanguard_tests::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    return x.sqrt()


root.register_autograd(
    lambda context, gradient: gradient / (2 * context.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


@pytest.mark.parametrize(
    ("name", "function"), [("log1p", lambda x: torch.where(x > 0, (x - 1).log1p(), 0)), ("root", root)]
)
def test_in_a_report(name, function):
    class Fails(Model):
        def loss(self, batch):
            return function(batch[2] * self.net(batch[0]).exp()).mean()

    cause = guarded(Fails(), make_batches(2, {1: "backward"})).incidents[0].cause
    assert (cause.phase, cause.op) == ("backward", name)
    assert f"{name}(" in cause.evidence or name == "root"
