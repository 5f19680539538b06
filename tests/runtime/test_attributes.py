"""What a skip and a rollback put back besides weights and buffers."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, Timer
from torch import nn

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
    Model,
    Sabotage,
    assert_identical,
    fit,
    guarded,
    held_out_loss,
    is_finite,
    make_batches,
    one_line,
    without,
)


class Carries(nn.Module):
    """Adds a running mean of its input, which it keeps in one of the ways that people do."""

    def __init__(self, how):
        super().__init__()
        self.how, self.mean, self.number = how, None if how == "assigned" else torch.zeros(()), 0.0
        self.pair, self.layers, self.seen = (torch.zeros(()),) * 2, {"first": [torch.zeros(())]}, []

    def forward(self, x):
        new = x.detach().mean() / 10
        match self.how:
            case "assigned":
                self.mean = mean = new if self.mean is None else self.mean / 2 + new
            case "in place":
                mean = self.mean.mul_(0.5).add_(new).clone()
            case "tuple":
                self.pair = (mean := self.pair[1] / 2 + new, self.pair[0])
            case "nested":
                self.layers["first"][0] = mean = self.layers["first"][0] / 2 + new
            case "float":
                self.number = mean = self.number / 2 + new.item()
            case "list":
                self.seen.append(new)
                mean = sum(self.seen) / len(self.seen)
            case "hasattr":
                self.late = mean = getattr(self, "late", 0) / 2 + new
        return x + mean


class ExtraState(nn.Module):
    """As an fp8 layer of Transformer Engine, it keeps its maxima in an object of its own."""

    def __init__(self):
        super().__init__()
        self.meta = type("Meta", (), {"amax": torch.ones(())})()

    def forward(self, x):
        self.meta.amax = torch.maximum(0.9 * self.meta.amax, x.detach().abs().max())
        return x / self.meta.amax

    def get_extra_state(self):
        return {"amax": self.meta.amax}

    def set_extra_state(self, state):
        self.meta.amax = state["amax"]


def carrying(how):
    model = Model()
    model.net.insert(0, ExtraState() if how == "extra state" else Carries(how))
    return model


WAYS = ["assigned", "in place", "tuple", "nested", "float", "list", "hasattr", "extra state"]


@pytest.mark.parametrize("how", WAYS)
def test_a_skip_puts_it_back(how):
    made, model, plain = make_batches(16, {0: "input", 13: "input"}), carrying(how), carrying(how)
    guard = guarded(model, made)
    fit(plain, without(made, [0, 13]))
    assert_identical(model.state_dict(), plain.state_dict())
    assert (guard.stats.faults, "left no trace" in one_line(guard.incidents[0])) == (2, True)


@pytest.mark.parametrize("how", ["assigned", "in place", "tuple", "nested", "hasattr", "extra state"])
def test_a_rollback_puts_it_back(how):
    made, model, plain = make_batches(12), carrying(how), carrying(how)
    guarded(model, made, Sabotage([7]), guard={"snapshot_every_n_steps": 5})
    fit(plain, without(made, range(5, 9)))
    assert_identical(model.state_dict(), plain.state_dict())


def test_a_counter_goes_on_and_a_caches_length_goes_back_with_the_cache():
    class Cached(nn.Module):
        length, table = 0, None

        def forward(self, x):
            if self.length < len(x):
                self.length, self.table = len(x), torch.zeros(len(x), 1)
            return x + self.table[: len(x)]

    class Counts(Model):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            return self.loss(batch)

    (model := Counts()).net.insert(0, Cached())
    assert guarded(model, make_batches(4, {0: "input"})).stats.faults == 1
    assert (model.calls, model.net[0].length) == (4, 6)


def test_a_rollback_resets_a_flag_that_the_step_set_and_not_one_that_a_hook_set():
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.initialised = nn.Parameter(torch.zeros(4)), False

        def forward(self, x):
            if not self.initialised:
                self.shift.data.copy_(-x.mean(0))
                self.initialised = True
                starts.append(x)
            return x + self.shift

    starts, model = [], Model()
    model.net.insert(0, ActNorm())
    model.is_late = False
    switch = LambdaCallback(on_train_epoch_end=lambda trainer, module: setattr(module, "is_late", True))
    guard = guarded(model, make_batches(4), Sabotage([5]), switch, guard={"diagnose": False}, max_epochs=2)
    assert (guard.stats.rollbacks, len(starts), model.is_late) == (1, 2, True)


def test_an_attribute_that_went_bad_in_an_applied_step_is_rolled_back():
    class Late(Model):
        def __init__(self):
            super().__init__()
            self.shift = torch.zeros(())

        def training_step(self, batch, batch_idx):
            loss = self.loss((batch[0] + self.shift, *batch[1:]))
            self.shift = self.shift + (math.nan if batch_idx == 8 else 0)
            return loss

    guard = guarded(model := Late(), make_batches(30))
    assert (guard.stats.rollbacks, model.shift.item()) == (1, 0)


class OwnAverage(pl.Callback):
    def on_train_start(self, trainer, module):
        self.average = {name: value.clone() for name, value in module.state_dict().items()}

    def on_train_batch_end(self, trainer, module, *args):
        for name, value in module.state_dict().items():
            self.average[name].lerp_(value, 0.1)

    def on_train_end(self, trainer, module):
        module.load_state_dict(self.average)


class StatefulAverage(OwnAverage):
    def state_dict(self):
        return self.average

    def load_state_dict(self, state):
        self.average = state


@pytest.mark.parametrize(("kind", "rollbacks"), [(StatefulAverage, 1), (OwnAverage, 2)])
def test_a_fit_ends_finite_under_an_average_of_ones_own(kind, rollbacks):
    fit(model := Model(), make_batches(60), guard := NanGuardCallback(), Sabotage([40]), kind())
    assert (is_finite(model.state_dict()), guard.stats.rollbacks) == (True, rollbacks)
    assert held_out_loss(model) < 0.2


def test_a_rollback_leaves_the_clock_alone():
    class Strict(Timer):
        def load_state_dict(self, state):
            pytest.fail("the time that has passed would count twice")

    assert guarded(Model(), make_batches(6), Sabotage([3]), Strict()).stats.rollbacks == 1


@pytest.mark.parametrize("broken_at", [17, 19])
def test_restored_weights_are_not_ranked_by_the_score_of_others(broken_at):
    class Logs(Model):
        def training_step(self, batch, batch_idx):
            self.log("train_loss", loss := self.loss(batch))
            return loss

    saver, made = ModelCheckpoint("saved", monitor="train_loss", every_n_train_steps=5), make_batches(1) * 20
    fit(Logs(lambda weights: torch.optim.SGD(weights, 0.05)), made, NanGuardCallback(), Sabotage([broken_at]), saver)
    assert torch.load(saver.best_model_path, weights_only=True)["global_step"] == 15


def test_an_attribute_that_no_step_was_seen_to_set_is_mended_from_the_snapshot():
    class Late(Carries):
        def forward(self, x):
            return super().forward(x) if model.global_step >= 5 else x

    (model := Model()).net.insert(0, Late("in place"))
    guard = guarded(model, make_batches(12, {7: "input"}))
    assert (guard.stats.faults, guard.stats.rollbacks, is_finite(model.net[0].mean)) == (1, 0, True)
