"""What a rollback does to other callbacks, and what its advice says under each scheduler."""

import math

import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import EarlyStopping
from torch.optim import lr_scheduler

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
    History,
    Model,
    Sabotage,
    assert_identical,
    at_batch,
    fit,
    guarded,
    make_batches,
    one_line,
    training_state,
    without,
)


class Counts(pl.Callback):
    count = 0

    def on_train_batch_end(self, *args):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class HoldsWeights(Counts):
    def state_dict(self):
        return super().state_dict() | {"average": Model().net[0].weight.detach() if self.count > 35 else None}


def test_only_a_callback_that_holds_weights_goes_back_and_early_stopping_gets_its_patience():
    def wait(trainer):
        stopper.wait_count, stopper.best_score = 2, stopper.best_score.new_tensor(0.5)

    stopper, callbacks = EarlyStopping("loss", strict=False), (Counts(), HoldsWeights())
    guarded(Model(), make_batches(40), *callbacks, stopper, at_batch(35, wait), Sabotage([39]))
    assert [each.count for each in callbacks] == [40, 32]
    assert (stopper.wait_count, stopper.best_score) == (0, 0.5)


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="this Lightning has no EMA callback")
def test_a_rollback_to_before_an_average_began_does_not_end_with_untrained_weights():
    model, history = Model(batch_norm=True), History()
    guarded(
        model, make_batches(40), pl.callbacks.EMAWeightAveraging(update_starting_at_step=35), Sabotage([39]), history
    )
    assert_identical(dict(model.state_dict()), history.states[32]["model"])


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-4, 0.02),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=99),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
    ],
)
def test_the_advice_names_the_rate_that_the_user_set(scheduler):
    class Scheduled(Model):
        def training_step(self, batch, batch_idx):
            self.log("score", math.pi)
            return self.loss(batch)

        def configure_optimizers(self):
            (optimizer,), (config,) = super().configure_optimizers()
            return [optimizer], [config | {"monitor": "score"}]

    guard = guarded(Scheduled(scheduler=scheduler), make_batches(12), Sabotage([4, 8]))
    assert "set 0.002 in place of 0.02" in one_line(guard.incidents[1])


def test_an_optimizer_step_that_takes_the_raw_optimizer_is_guarded():
    class Raw(Model):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.optimizer.step(closure=optimizer_closure)

    made = make_batches(8, {3: "input"})
    assert_identical(
        training_state(fit(Raw(), made, NanGuardCallback())), training_state(fit(Raw(), without(made, [3])))
    )
