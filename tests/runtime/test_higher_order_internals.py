"""A replay's higher-order ops give the values and gradients of torch's, and a trace sees into them."""

from contextlib import ExitStack

import pytest
import torch
from torch._higher_order_ops import associative_scan, map, scan, while_loop
from torch._higher_order_ops.out_dtype import out_dtype
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lightning_nanguard.core.trouble import Position
from lightning_nanguard.runtime.runner import StepRunner
from lightning_nanguard.runtime.state import TrainingState
from tests.helpers import BAD_ROW, Model, guarded, line_of, make_batches

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="older versions differentiate few of these ops")


def attend(x, w):
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 3, 3, device="cpu")
    heads = x.repeat(1, 4)[None, None]
    return flex_attention(heads, heads, heads, lambda score, b, h, q, k: score + x[0][k], mask) * w.sum()


def repeat_twice(x, w):
    return while_loop(lambda i, v: i < 2, lambda i, v: (i + 1, (v @ w).sin()), (torch.tensor(0), x @ w))[1]


OPS = {
    "cond": lambda x, w: torch.cond(x.sum() > 0, lambda v: (v @ w).sin(), lambda v: v @ w, (x,)),
    "while_loop": repeat_twice,
    "map": lambda x, w: map(lambda row: (row @ w).sin(), x),
    "scan": lambda x, w: sum(scan(lambda held, row: ((held @ w + row).sin(), held * 2), x[0] @ w, x)),
    "flex_attention": attend,
}


@pytest.mark.parametrize("name", OPS)
def test_values_and_the_gradients_of_what_the_function_closes_over(name):
    def run():
        result = OPS[name](x, w)
        return result, torch.autograd.grad(result.square().sum(), w)

    x, w = torch.rand(3, 4), torch.rand(4, 4, requires_grad=True)
    with ExitStack() as stack:
        stack.enter_context(StepRunner(TrainingState(Model(), torch.device("cpu"))).detached(Position(0, 0, 0, 0)))
        with torch.compiler.set_stance("force_eager"):
            replayed = run()
    torch.testing.assert_close(replayed, run())


def test_an_associative_scan():
    x = torch.rand(5, 2)
    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        stack.enter_context(StepRunner(TrainingState(Model(), torch.device("cpu"))).detached(Position(0, 0, 0, 0)))
        (result,) = torch.ops.higher_order.associative_scan(lambda a, b: [a * b], [x], ())
    torch.testing.assert_close(result, associative_scan(torch.mul, x, 0, combine_mode="generic"))


class Branches(Model):
    def loss(self, batch):
        x, _, gate = batch

        def taken(gate):
            return (gate[:, 1:] * self.net[0](x).square()).sqrt()  # in the branch

        return torch.cond(gate.sum() > 0, taken, lambda gate: self.net[0](x), (gate,)).mean()


def test_a_trace_names_the_line_in_a_branch():
    cause = guarded(Branches(), make_batches(2, {1: "backward"})).incidents[0].cause
    assert (cause.phase, cause.op, cause.rows) == ("backward", "sqrt", (BAD_ROW,))
    assert cause.line == line_of("in the branch", Branches)


@pytest.mark.parametrize(
    "through",
    [
        lambda x: attend(x[:3], torch.ones(())),
        lambda x: out_dtype(torch.ops.aten.mm.default, torch.float32, x, x.T),
    ],
    ids=["flex_attention", "one without a plain version"],
)
def test_a_nan_is_followed_through(through):
    class Through(Model):
        def loss(self, batch):
            return self.net[0].weight.sum() * through(batch[0]).mean()

    assert guarded(Through(), make_batches(2, {1: "input"})).incidents[0].cause.phase == "input"
