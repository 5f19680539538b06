"""A rollback happens only where it helps, and goes back to where the run was well."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.optim.lr_scheduler import LambdaLR

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
    History,
    Manual,
    Model,
    Sabotage,
    adam,
    assert_identical,
    at_batch,
    fit,
    guarded,
    halted,
    held_out_loss,
    loader,
    make_batches,
    one_line,
    ours,
    sgd,
    training_state,
    without,
)

QUICK = {"patience": 3, "snapshot_every_n_steps": 5}


@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize("streak", [range(2, 17), range(24, 39), range(36, 40)], ids=["early", "late", "at the end"])
def test_a_streak_of_bad_data_costs_no_progress(fault, streak):
    made, model, plain = make_batches(40, dict.fromkeys(streak, fault)), Model(), Model()
    guard = guarded(model, made, ModelCheckpoint(every_n_train_steps=7))
    fit(plain, without(made, streak))
    assert_identical(model.state_dict(), plain.state_dict())
    assert guard.stats.rollbacks == 0


def test_bad_data_without_end_halts_with_the_present_weights():
    made, model, plain = make_batches(50, dict.fromkeys(range(30, 50), "forward")), Model(), Model()
    error = halted(model, made, guard=QUICK | {"fault_window": 20})
    fit(plain, made[:30])
    assert_identical(torch.load(error.checkpoint_path, weights_only=True)["state_dict"], plain.state_dict())


def test_a_harder_task_followed_by_bad_data_is_no_reason_to_go_back():
    made = make_batches(90, dict.fromkeys(range(80, 86), "forward"))
    made[40:] = [(x, 3 * y, gate) for x, y, gate in made[40:]]
    assert guarded(Model(adam), made, guard=QUICK).stats.rollbacks == 0


class Validating(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def val_dataloader(self):
        return loader(make_batches(1))


@pytest.mark.parametrize("kind", [Model, Validating])
@pytest.mark.parametrize("steps_left", [0, 1, 6])
def test_a_fit_that_ends_just_after_a_wrecking_update(kind, steps_left):
    model, saver = kind(), ModelCheckpoint()
    guarded(model, make_batches(31 + steps_left), Sabotage([30], 1e30), saver, guard={"snapshot_every_n_steps": 5})
    assert held_out_loss(model) < 0.2
    assert_identical(torch.load(saver.best_model_path, weights_only=True)["state_dict"], model.state_dict())


class Hyperbolic(Model):
    def loss(self, batch):
        return (self.net(batch[0]) - batch[1]).cosh().mean() * batch[2].mean()


@pytest.mark.parametrize("cause", ["learning rate", "gradient"])
def test_an_update_that_is_seen_to_be_huge_costs_only_itself(cause):
    def glitch(optimizer):
        return LambdaLR(optimizer, lambda step: 1e9 if (step, cause) == (70, "learning rate") else 1)

    made, history = make_batches(85), History()
    made[70][2].mul_(1e9 if cause == "gradient" else 1)
    guard = guarded(Hyperbolic(scheduler=glitch, batch_norm=True), made, history)
    assert "Rolled back 1 update to step 70" in one_line(guard.incidents[0])
    assert_identical(history.states[81]["model"], history.states[70]["model"])
    assert_identical(history.states[81]["optimizers"][0]["state"], history.states[70]["optimizers"][0]["state"])


def test_the_snapshot_ahead_of_a_huge_update_outlives_the_spike_that_follows(recwarn):
    class Quartic(Model):
        def loss(self, batch):
            return (self.net[-1](self.net[0](batch[0])) - batch[1]).square().mean()

    made = make_batches(110)
    made[70][1].mul_(1e3)
    guard = guarded(Quartic(), made)
    assert "climbed by orders of magnitude" in ours(recwarn)[0]
    assert "to step 70," in one_line(guard.incidents[-1])


def test_a_rate_that_jumps_in_a_later_optimizer_of_the_step():
    def glitch(trainer):
        trainer.optimizers[1].param_groups[0]["lr"] = 1e30

    mend = at_batch(60, lambda trainer: trainer.optimizers[1].param_groups[0].update(lr=0.02))
    guard = guarded(Manual(), make_batches(75), at_batch(59, glitch), mend)
    assert "to step 60," in one_line(guard.incidents[-1])


def test_huge_updates_that_do_no_harm_leave_the_run_as_it_is():
    def restarts(optimizer):
        return LambdaLR(optimizer, lambda step: 0.9 ** (step % 45))

    made, options = make_batches(140), {"scheduler": restarts, "batch_norm": True, "dropout": 0.1}
    actual = training_state(fit(Model(**options), made, NanGuardCallback()))
    assert_identical(actual, training_state(fit(Model(**options), made)))


def test_a_spike_that_outlasts_a_rollback():
    made = [(x, y * (1e4 if 60 <= index < 68 else 1), gate) for index, (x, y, gate) in enumerate(make_batches(110))]
    guarded(model := Model(), made, guard={"rollback_on_spike": True, "snapshot_every_n_steps": 20})
    assert held_out_loss(model) < 0.2


class InHalf(Model):
    def loss(self, batch):
        return (self.net(batch[0]) - batch[1]).half().square().float().mean()


@pytest.mark.parametrize(("growth", "snapshots"), [(1.03, 3), (1.1, 2), (1.1, 1)])
def test_a_slow_drift_goes_back_to_where_the_run_was_well(growth, snapshots):
    losses = []

    def drift(trainer, module, *args):
        module.net[-1].weight.data *= growth if trainer.global_step > 30 else 1

    class Stopping(NanGuardCallback):
        def on_incident(self, trainer, incident):
            if incident.action == "rollback":
                losses.append(held_out_loss(model))
                trainer.should_stop = True

    model = InHalf(partial(sgd, lr=1e-12, momentum=0))
    start, guard = held_out_loss(model), Stopping(**QUICK, max_snapshot_gb=(snapshots + 0.5) * 49 * 4 / 1e9)
    fit(model, make_batches(50), LambdaCallback(on_train_batch_end=drift), guard, max_epochs=10)
    assert losses[0] < 5 * start


def test_a_rollback_after_a_resume_goes_no_further_back_than_the_checkpoint():
    fit(first := Model(), make_batches(20), NanGuardCallback()).save_checkpoint("saved.ckpt")
    model = Model()
    guard = guarded(model, make_batches(20), Sabotage([39]), ckpt_path="saved.ckpt", max_epochs=2)
    assert_identical(model.state_dict(), first.state_dict())
    assert "Rolled back 20 updates to step 20" in one_line(guard.incidents[0])
