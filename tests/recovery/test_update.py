"""Optimizers that move the weights between the calls of their closure, and the learning rate cut."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, LambdaCallback, LearningRateMonitor
from torch.optim import SGD

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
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

RATE = 0.02


class Sam(SGD):
    def __init__(self, parameters):
        super().__init__(parameters, RATE, momentum=0.9)
        self.is_nudged = False

    def step(self, closure):
        self.is_nudged = False
        loss, weights = closure(), [weight.data for weight in self.param_groups[0]["params"]]
        nudges = [0.05 * weight.grad.sign() for weight in self.param_groups[0]["params"]]
        torch._foreach_add_(weights, nudges)
        self.is_nudged = True
        closure()
        torch._foreach_sub_(weights, nudges)
        super().step()
        return loss


class FailsWhenNudged(Model):
    def __init__(self, bad):
        super().__init__(Sam)
        self.bad = bad

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (math.nan if batch_idx == self.bad and self.trainer.optimizers[0].is_nudged else 1)


def test_a_fault_in_the_second_call_of_the_closure_takes_back_the_first_move():
    made = make_batches(5)
    actual = training_state(fit(FailsWhenNudged(2), made, NanGuardCallback()))
    assert_identical(actual, training_state(fit(Model(Sam), without(made, [2]))))


def test_in_the_very_first_step_that_move_stays_and_the_report_says_so():
    (incident,) = guarded(FailsWhenNudged(0), make_batches(2)).incidents
    assert "had already done to the weights stays" in one_line(incident)


class Spy(SGD):
    """Notes the rate at which each update is made."""

    def __init__(self, parameters, rate=RATE):
        super().__init__(parameters, rate)
        self.rates = []

    def step(self, closure=None):
        loss = super().step(closure)
        self.rates.append(float(self.param_groups[0]["lr"]))
        return loss


def fit_with_a_cut(model, *callbacks, **options):
    """The second of two rollbacks halves the rate, from batch 7 on."""
    return fit(
        model, make_batches(12), NanGuardCallback(rollback_lr_factor=0.5), Sabotage([2, 5]), *callbacks, **options
    ).optimizers[0]


def set_rate(trainer, *args):
    trainer.optimizers[0].param_groups[0]["lr"] = RATE


class Raw(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class SetsItsRate(Model):
    def training_step(self, batch, batch_idx):
        set_rate(self.trainer)
        return self.loss(batch)


class WarmsUp(Model):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        set_rate(self.trainer)


@pytest.mark.parametrize("kind", [Raw, SetsItsRate, WarmsUp])
def test_the_cut_reaches_the_update_however_the_module_steps(kind):
    optimizer = fit_with_a_cut(kind(Spy))
    assert (optimizer.rates[-1], optimizer.param_groups[0]["lr"]) == (RATE / 2, RATE)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_after_backward", "on_before_optimizer_step"])
def test_the_cut_reaches_a_rate_that_a_hook_sets(hook):
    optimizer = fit_with_a_cut(Model(Spy), LambdaCallback(**{hook: set_rate}))
    assert (optimizer.rates[-1], optimizer.param_groups[0]["lr"]) == (RATE / 2, RATE)


def test_a_group_that_is_unfrozen_under_a_cut_is_cut_once():
    class Unfreezes(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    model, used = Model(lambda weights: Spy([each for each in weights if each.requires_grad])), []
    look = LambdaCallback(
        on_after_backward=lambda trainer, _: used.append(trainer.optimizers[0].param_groups[-1]["lr"])
    )
    fit_with_a_cut(model, Unfreezes(), look, max_epochs=2)
    assert used[12] == pytest.approx(RATE / 10 / 2)


def test_the_first_step_of_a_resumed_run_logs_the_cut_rate():
    fit_with_a_cut(Model(Spy), at_batch(11, lambda trainer: trainer.save_checkpoint("saved.ckpt")))
    monitor, options = LearningRateMonitor("step"), {"logger": True, "log_every_n_steps": 1, "max_epochs": 2}
    fit(Model(Spy), make_batches(12), monitor, NanGuardCallback(), ckpt_path="saved.ckpt", **options)
    assert set(monitor.lrs["lr-Spy"]) == {RATE / 2}


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_step_that_decays_its_own_rate_does_not_compound_the_cut(rate):
    def decay(trainer, *args):
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    optimizer = fit_with_a_cut(Model(lambda weights: Spy(weights, rate(RATE))), LambdaCallback(on_after_backward=decay))
    assert optimizer.rates[-1] == pytest.approx(RATE * 0.9**12 / 2)


@pytest.mark.parametrize("hook", ["on_before_backward", "on_before_optimizer_step", "on_train_batch_end"])
def test_the_cut_stays_out_of_a_checkpoint(hook):
    optimizer = fit_with_a_cut(Model(Spy), at_batch(11, lambda trainer: trainer.save_checkpoint("saved.ckpt"), hook))
    assert torch.load("saved.ckpt", weights_only=True)["optimizer_states"][0]["param_groups"][0]["lr"] == RATE
    assert optimizer.rates[-1] == RATE / 2
