"""A diagnosis never trips a device assert. `tests/device/test_sim_promises.py` runs the same tests on the stand-in."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from lightning_nanguard.diagnosis.replay.asserts import BadArgument
from lightning_nanguard.diagnosis.replay.mode import ReplayMode
from tests.helpers import Model, guarded, make_batches

pytestmark = pytest.mark.cuda

# Each gets a 3 x 4 tensor, and two indices of which the second varies.
INDEXING = {
    "index": lambda x, i: x[:, i],
    "index beside a mask": lambda x, i: x.expand(2, 3, 4)[torch.eye(2, 3, device=x.device).bool(), i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_put_": lambda x, i: x.clone().__setitem__((slice(None), i), 1.0),
    "index_select": lambda x, i: x.index_select(-1, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "scatter_add_": lambda x, i: x.clone().scatter_add_(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
    "take": lambda x, i: x.take(i * 3),
    "put": lambda x, i: x.put(i * 3, x[0, :2]),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None] * 3),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "embedding_bag's offsets": lambda x, i: F.embedding_bag(i.new_zeros(3), x, i),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i, ignore_index=-1),
    "nll_loss of an image": lambda x, i: F.nll_loss(x[None, :, None, :2], i[None, None]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[0, :2], i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :1, :2], i[None, None], 2),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "masked_scatter": lambda x, i: x.masked_scatter(torch.arange(4, device=x.device) < i[1], x[:2]),
    "repeat_interleave": lambda x, i: x[:2].repeat_interleave(i, 0, output_size=3),
}
ON_VALUES = {
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x, torch.ones_like(x)),
    "its target": lambda x: F.binary_cross_entropy(torch.ones_like(x), x),
    "multinomial": lambda x: x.multinomial(1, replacement=True),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(x),
    "_assert_async": lambda x: torch._assert_async(x.sum() > 0),  # noqa: SLF001
}


def refuses_as_the_cpu_does(device, function, *arguments):
    try:
        function(*arguments)
        on_cpu = False
    except (IndexError, RuntimeError):
        on_cpu = True
    for context in (nullcontext, torch.inference_mode):
        with context(), ReplayMode(), pytest.raises(BadArgument) if on_cpu else nullcontext():
            function(*(argument.to(device.name) for argument in arguments))
    return on_cpu


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_refused_before_the_kernel_runs(device, name):
    indices = [torch.tensor([0, index]) for index in (-5, -4, -1, 0, 2, 3, 4, 5)]
    assert {refuses_as_the_cpu_does(device, INDEXING[name], torch.rand(3, 4), each) for each in indices} == {
        False,
        True,
    }


@pytest.mark.parametrize("name", ON_VALUES)
def test_a_value_is_refused_before_the_kernel_runs(device, name):
    values = [torch.tensor([0, value]) for value in (-1.0, 0.0, 0.5, 1.0, 2.0, math.nan)]
    assert {refuses_as_the_cpu_does(device, ON_VALUES[name], each) for each in values} == {False, True}


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("as_lengths", [tuple, torch.tensor])
def test_lengths_that_make_ctc_labels_of_the_padding_are_refused(device, context, as_lengths):
    scores, labels = (
        torch.rand(5, 2, 4).log_softmax(2).to(device.name),
        torch.tensor([[1, 3], [2, -100]]).to(device.name),
    )
    with context(), ReplayMode():
        assert F.ctc_loss(scores, labels, as_lengths([5, 5]), as_lengths([2, 1]), reduction="sum").isfinite()
        with pytest.raises(BadArgument, match="target -100"):
            F.ctc_loss(scores, labels, as_lengths([5, 5]), as_lengths([1, 2]))


def test_an_experiment_that_would_index_out_of_range_is_inconclusive(device):
    class Ragged(Model):
        """Documents lie end to end, and one is empty."""

        def loss(self, batch):
            x, lengths, y = batch
            sums, ends = F.pad(self.net(x).cumsum(0), (0, 0, 1, 0)), lengths.cumsum(0)
            return F.mse_loss((sums[ends] - sums[ends - lengths]) / lengths[:, None], y)

    lengths = [3, 2, 4, 2], [3, 2, 0, 2], [3, 2, 4, 2]
    made = [(torch.randn(sum(each), 4), torch.tensor(each), torch.randn(4, 1)) for each in lengths]
    guard = guarded(Ragged(), made, **device.options())
    assert (guard.stats.steps, guard.incidents[0].cause.op) == (3, "div")
    assert guard.incidents[0].cause.rows in (None, (2,))
    assert "(confirmed" not in guard.incidents[0].cause.evidence


def test_a_batch_that_the_step_edited_is_not_replayed_but_the_next_is(device):
    class Shifts(Model):
        def loss(self, batch):
            x, labels = batch
            labels -= 1
            return F.cross_entropy(self.net(x).expand(-1, 3), labels)

    made = [(x, torch.arange(6) % 3 + 1) for x, *_ in make_batches(4, {0: "input", 2: "input"})]
    first, second = guarded(Shifts(), made, **device.options()).incidents
    assert "edited its batch" in first.cause.evidence
    assert second.cause.phase == "input"
