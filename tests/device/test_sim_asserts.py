"""A device assert that the user's code trips is explained."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_nanguard import ActivationMonitor, NanGuardCallback
from tests.device import sim
from tests.helpers import History, Model, adam, assert_identical, decaying, fit, make_batches, ours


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
    (path,) = Path("run").glob("*.ckpt")
    assert "CUDA_LAUNCH_BLOCKING=1" in caplog.text
    assert f"snapshot from step 10 was saved from host memory to {path.resolve()}" in caplog.text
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
    """On a GPU it shows at some later call. Step 4 is followed by a snapshot, and step 6 is diagnosed."""

    def fail(trainer, *args):
        if trainer.fit_loop.total_batch_idx == step:
            sim.State.failure = "the user's"

    guard = NanGuardCallback(snapshot_every_n_steps=5, dirpath="run")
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
        fit(Fails(), make_batches(1), NanGuardCallback(max_snapshot_gb=0), after, **sim.options())
    assert seen == [raised.value]
    assert "assert failed on the device" in raised.value.__notes__[0]
    assert "no snapshot to save" in caplog.text
