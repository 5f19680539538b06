"""Routine overflows against gradients that are NaN at any scale, with a real scaler."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanguard import NanGuardCallback, is_replaying
from tests.helpers import Manual, Model, amp, assert_identical, fit, make_batches, training_state, without


class Counting(Model):
    """`gains` multiplies the loss of some batches."""

    def __init__(self, gains=None, **options):
        super().__init__(**options)
        self.gains, replayed = gains or {}, []
        self.note, self.replayed = replayed.append, lambda: replayed

    def training_step(self, batch, batch_idx):
        if is_replaying():
            self.note(batch_idx)
        return self.loss(batch) * self.gains.get(batch_idx, 1)


def scales_of(model, made, *callbacks, init_scale, **options):
    scales, plugin = [], amp(init_scale, **options)
    look = LambdaCallback(on_train_batch_end=lambda *args: scales.append(plugin.scaler.get_scale()))
    fit(model, made, *callbacks, look, plugins=[plugin])
    return scales


@pytest.mark.parametrize(("kind", "accumulate"), [(Model, 1), (Model, 2), (Manual, 1)])
def test_a_nan_gradient_is_a_fault_at_its_first_step_and_keeps_the_scale(kind, accumulate):
    def run(made, *callbacks):
        return training_state(fit(kind(), made, *callbacks, precision="16-mixed", accumulate_grad_batches=accumulate))

    made, guard = make_batches(20, {6: "backward", 14: "backward"}), NanGuardCallback()
    assert_identical(run(made, guard), run(without(made, [6, 14] if accumulate == 1 else [6, 7, 14, 15])))
    (incident,) = guard.incidents
    assert (incident.total_batch_idx, incident.count, incident.cause.op, guard.stats.overflows) == (6, 2, "sqrt", 0)
    assert "Kept the loss scale, since a replay" in str(incident)


def test_the_first_descent_and_the_first_overflow_after_growth_are_not_replayed():
    model, guard = Counting(), NanGuardCallback()
    scales = scales_of(model, make_batches(40), guard, init_scale=2.0**22, growth_interval=1000)
    assert scales == scales_of(Counting(), make_batches(40), init_scale=2.0**22, growth_interval=1000)
    assert guard.stats.overflows > 3
    assert min(model.replayed(), default=40) > 3

    model, guard = Counting({5: 1e4}), NanGuardCallback()
    assert scales_of(model, make_batches(7), guard, init_scale=64.0, growth_interval=3)[1:6] == [64, 128, 128, 128, 64]
    assert (model.replayed(), guard.stats.overflows, guard.stats.faults) == ([], 1, 0)


@pytest.mark.parametrize("gains", [{5: 1e4}, dict.fromkeys(range(40), 1e6)], ids=["one batch", "a scale below 1"])
def test_an_overflow_that_a_smaller_scale_cures_is_left_to_the_scaler(gains):
    def run(*callbacks):
        model = Counting(gains, batch_norm=True)
        model.make_optimizer = lambda weights, make=model.make_optimizer: make(weights, lr=1e-8)
        return training_state(fit(model, make_batches(40), *callbacks, precision="16-mixed")), model.replayed()

    guard = NanGuardCallback()
    state, replayed = run(guard)
    assert_identical(state, run()[0])
    assert replayed
    assert guard.stats.overflows > guard.stats.faults == 0


def test_a_descent_that_ends_in_a_fault_is_taken_back():
    made = make_batches(12, dict.fromkeys(range(8), "backward"))
    assert scales_of(Model(), made, NanGuardCallback(), init_scale=16.0) == [8, 4, 2, 1] + [16] * 8


def test_under_warn_it_is_reported_and_the_scaler_does_as_it_likes():
    made, guard = make_batches(6, {3: "backward"}), NanGuardCallback(action="warn")
    assert scales_of(Model(), made, guard, init_scale=16.0) == scales_of(Model(), made, init_scale=16.0)
    assert guard.incidents[0].cause.op == "sqrt"


def test_without_a_replay_it_counts_as_an_overflow():
    guard = NanGuardCallback(diagnose=False)
    assert scales_of(Model(), make_batches(6, {3: "backward"}), guard, init_scale=16.0)[-1] == 8
    assert (guard.stats.overflows, guard.stats.faults) == (1, 0)


def test_a_replay_leaves_the_scaler_of_a_step_that_unscales_alone():
    class Unscaling(Counting):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer, scaler = self.optimizers(use_pl_optimizer=False), self.trainer.precision_plugin.scaler
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

    def run(made, *callbacks):
        return training_state(fit(Unscaling(), made, *callbacks, precision="16-mixed"))["model"]

    made, guard = make_batches(6, {3: "forward"}), NanGuardCallback()
    assert_identical(run(made, guard), run(without(made, [3])))
    assert guard.incidents[0].cause.op == "log"


class Momentum(Counting):
    """It assigns to `.data`, and draws from generators of its own."""

    def __init__(self):
        super().__init__({5: 1e4})
        self.teacher = torch.nn.Parameter(torch.ones(()), requires_grad=False)
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def training_step(self, batch, batch_idx):
        self.teacher.data = 0.9 * self.teacher.data + 0.1 * sum(each.random() for each in self.generators)
        return super().training_step(batch, batch_idx) * self.teacher


class Drawing(Counting):
    def __init__(self):
        super().__init__({5: 1e4})
        self.more = iter(make_batches(20, seed=1))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.loss(next(self.more))


@pytest.mark.parametrize("kind", [Momentum, Drawing])
def test_testing_an_overflow_leaves_a_step_with_state_of_its_own_untouched(kind):
    def run(*callbacks):
        return training_state(fit(kind(), make_batches(9), *callbacks, precision="16-mixed"))

    assert_identical(run(guard := NanGuardCallback()), run())
    assert (guard.stats.overflows, guard.stats.faults) == (1, 0)
