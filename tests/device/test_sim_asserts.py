"""A diagnosis never trips a device assert, and one that the user's code trips is explained."""

import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_nanguard import ActivationMonitor, NanGuardCallback
from lightning_nanguard.diagnosis.replay.asserts import BadArgument
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode
from tests.device import sim
from tests.helpers import History, Model, adam, assert_identical, decaying, fit, guarded, make_batches, ours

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


def refuses_as_the_cpu_does(function, *arguments):
    try:
        function(*arguments)
        on_cpu = False
    except (IndexError, RuntimeError):
        on_cpu = True
    for context in (nullcontext, torch.inference_mode):
        with context(), ReplayMode(Deadline()), pytest.raises(BadArgument) if on_cpu else nullcontext():
            function(*(argument.to("sim") for argument in arguments))
    return on_cpu


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_refused_before_the_kernel_runs(name):
    indices = [torch.tensor([0, index]) for index in (-5, -4, -1, 0, 2, 3, 4, 5)]
    assert {refuses_as_the_cpu_does(INDEXING[name], torch.rand(3, 4), each) for each in indices} == {False, True}


@pytest.mark.parametrize("name", ON_VALUES)
def test_a_value_is_refused_before_the_kernel_runs(name):
    values = [torch.tensor([0, value]) for value in (-1.0, 0.0, 0.5, 1.0, 2.0, math.nan)]
    assert {refuses_as_the_cpu_does(ON_VALUES[name], each) for each in values} == {False, True}


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("as_lengths", [tuple, torch.tensor])
def test_lengths_that_make_ctc_labels_of_the_padding_are_refused(context, as_lengths):
    scores, labels = torch.rand(5, 2, 4).log_softmax(2).to("sim"), torch.tensor([[1, 3], [2, -100]]).to("sim")
    with context(), ReplayMode(Deadline()):
        assert F.ctc_loss(scores, labels, as_lengths([5, 5]), as_lengths([2, 1]), reduction="sum").isfinite()
        with pytest.raises(BadArgument, match="target -100"):
            F.ctc_loss(scores, labels, as_lengths([5, 5]), as_lengths([1, 2]))


def test_an_experiment_that_would_index_out_of_range_is_inconclusive():
    class Ragged(Model):
        """Documents lie end to end, and one is empty."""

        def loss(self, batch):
            x, lengths, y = batch
            sums, ends = F.pad(self.net(x).cumsum(0), (0, 0, 1, 0)), lengths.cumsum(0)
            return F.mse_loss((sums[ends] - sums[ends - lengths]) / lengths[:, None], y)

    lengths = [3, 2, 4, 2], [3, 2, 0, 2], [3, 2, 4, 2]
    made = [(torch.randn(sum(each), 4), torch.tensor(each), torch.randn(4, 1)) for each in lengths]
    guard = guarded(Ragged(), made, **sim.options())
    assert (guard.stats.steps, guard.incidents[0].cause.op) == (3, "div")
    assert guard.incidents[0].cause.rows in (None, (2,))
    assert "(confirmed" not in guard.incidents[0].cause.evidence


def test_a_batch_that_the_step_edited_is_not_replayed_but_the_next_is():
    class Shifts(Model):
        def loss(self, batch):
            x, labels = batch
            labels -= 1
            return F.cross_entropy(self.net(x).expand(-1, 3), labels)

    made = [(x, torch.arange(6) % 3 + 1) for x, *_ in make_batches(4, {0: "input", 2: "input"})]
    first, second = guarded(Shifts(), made, **sim.options()).incidents
    assert "edited its batch" in first.cause.evidence
    assert second.cause.phase == "input"


class Bernoulli(Model):
    def __init__(self, width=1):
        super().__init__(adam, decaying, batch_norm=True)
        self.save_hyperparameters()

    def loss(self, batch):
        return F.binary_cross_entropy(self.net(batch[0]).float().sigmoid(), (batch[1] > 0).float())


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_the_users_own_assert_is_explained_and_the_newest_snapshot_saved(precision, caplog, recwarn):
    history, guard = History(), NanGuardCallback(snapshot_every_n_steps=5, dirpath="run")
    others = ActivationMonitor(every_n_steps=1), ModelCheckpoint("run", save_on_exception=True)
    with pytest.raises(RuntimeError, match="device-side assert"):
        fit(
            Bernoulli(7),
            make_batches(15, {13: "input"}),
            guard,
            history,
            *others,
            **sim.options(precision, init_scale=4),
        )
    (path,) = Path("run").iterdir()
    assert "CUDA_LAUNCH_BLOCKING=1" in caplog.text
    assert f"snapshot from step 10 was saved from host memory to {Path('run', path.name)}" in caplog.text
    assert not ours(recwarn)

    sim.State.reset()
    saved, then = torch.load(path, weights_only=True), history.states[10]
    same = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
    same(saved["state_dict"], then["model"])
    same(saved["optimizer_states"][0]["state"], then["optimizers"][0]["state"])
    assert_identical(saved.get("MixedPrecision", {}), then["scaler"])
    assert Bernoulli.load_from_checkpoint(path).hparams.width == 7
    assert fit(Bernoulli(), make_batches(15), ckpt_path=path, max_epochs=2).global_step > 15


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"])
@pytest.mark.parametrize("step", [4, 6])
def test_an_assert_that_first_shows_in_the_guards_own_work(hook, step, caplog, recwarn):
    """On a GPU it shows at some later call. Step 4 ends with a snapshot, and step 6 is diagnosed."""

    def fail(trainer, *args):
        if trainer.fit_loop.total_batch_idx == step:
            sim.State.failure = "the user's"

    guard = NanGuardCallback(snapshot_every_n_steps=5)
    with pytest.raises(RuntimeError, match="the user's"):
        fit(
            Model(batch_norm=True),
            make_batches(9, {6: "forward"}),
            LambdaCallback(**{hook: fail}),
            guard,
            **sim.options(),
        )
    assert f"snapshot from step {0 if step == 4 else 5} was saved" in caplog.text
    assert not ours(recwarn)
    assert "Training goes on" not in caplog.text


def test_an_error_that_does_not_name_the_assert_stays_the_one_that_is_raised(caplog):
    class Fails(Model):
        def loss(self, batch):
            sim.State.failure = "earlier"
            raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")

        def cpu(self):
            """Lightning's teardown would raise here."""

    seen = []
    after = LambdaCallback(on_exception=lambda trainer, module, error: seen.append(error))
    with pytest.raises(RuntimeError, match="CUBLAS") as raised:
        fit(Fails(), make_batches(1), NanGuardCallback(action="halt"), after, **sim.options())
    assert seen == [raised.value]
    assert "assert failed on the device" in raised.value.__notes__[0]
    assert "no snapshot to save" in caplog.text
