"""Losses that rise as a run goes well. They make its first snapshots look best, and that must not cost its progress."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import Manual, Model, Sabotage, adam, assert_identical, fit, guarded, halted, make_batches, one_line

OFTEN = {"snapshot_every_n_steps": 10}


def restored_step(guard):
    return int(re.search(r"to step (\d+)", one_line(guard.incidents[-1]))[1])


class Bootstraps(Model):
    """As in Q-learning, its targets come from a copy of itself, and spread out as their values grow."""

    def __init__(self, target_is):
        super().__init__(partial(adam, lr=0.05))
        self.target = copy.deepcopy(self.net).requires_grad_(target_is != "frozen")
        self.target_is = target_is

    def loss(self, batch):
        x, _, gate = batch
        future = self.target(x).detach() * (torch.arange(6) % 3 > 0)[:, None]
        return F.mse_loss(self.gate(self.net(x), gate), 1 + 1.6 * future)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 10 == 0:
            self.target.load_state_dict(self.net.state_dict())

    def configure_optimizers(self):
        return self.make_optimizer((self.net if self.target_is == "left out" else self).parameters())


@pytest.mark.parametrize("target_is", ["frozen", "left out", "without gradients"])
def test_snapshots_are_tried_against_the_present_target_network(target_is):
    guard = guarded(Bootstraps(target_is), make_batches(130), Sabotage([125]), guard=OFTEN)
    assert restored_step(guard) >= 100


class Drifts(Model):
    """Its loss rises from step 30 to 90. It overflows on batches whose gate is 2, once it has risen."""

    def __init__(self, growth):
        super().__init__(partial(torch.optim.SGD, lr=1e-9))
        self.growth = growth

    def loss(self, batch):
        exponent = 20 * (batch[2].max() - 1) * self.net[-1].weight.norm()
        return super().loss(batch) + 0 * exponent.exp()

    def on_train_batch_end(self, *args):
        self.net[-1].weight.data *= self.growth if 30 < self.global_step <= 90 else 1


def test_a_frozen_layer_that_has_drifted_is_no_target_network():
    model = Drifts(1.05)
    model.net[-1].requires_grad_(False)
    assert restored_step(guarded(model, make_batches(100), Sabotage([95]), guard=OFTEN)) <= 60


@pytest.mark.parametrize(("growth", "faults", "rollbacks"), [(1.05, 15, 0), (1.05, 25, 1), (1.1, 15, 1)])
def test_a_burst_of_faults_is_waited_out_unless_the_loss_is_far_up(growth, faults, rollbacks):
    made = make_batches(130)
    for *_, gate in made[100 : 100 + faults]:
        gate[0, 1] = 2
    assert guarded(Drifts(growth), made, guard=OFTEN | {"fault_window": 40}).stats.rollbacks == rollbacks


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_bad_data_that_the_best_snapshot_fails_on_too_causes_no_rollback(fault):
    made, model, plain = make_batches(120, dict.fromkeys(range(100, 120), fault)), Drifts(1.05), Drifts(1.05)
    error = halted(model, made, guard=OFTEN | {"fault_window": 30})
    fit(plain, made[:100])
    assert_identical(model.state_dict(), plain.state_dict())
    assert "the best snapshot fails on that step too" in one_line(error)


class Outplayed(Manual):
    """At step `since` its first loss rises: fourfold through a rival's weights, or sixfold through its own."""

    def __init__(self, since, culprit):
        super().__init__(optimizer=partial(torch.optim.SGD, lr=1e-3))
        self.since, self.culprit = since, culprit

    def loss(self, batch):
        x, y, gate = batch
        return super().loss((x, y - self.critic.bias if self.culprit == "rival" else y, gate))

    def on_train_batch_end(self, *args):
        layer, shift = (self.critic, 2) if self.culprit == "rival" else (self.net[-1], 2.5)
        layer.bias.data += shift * (self.global_step == 2 * self.since)


@pytest.mark.parametrize(
    ("options", "step"), [({}, 80), ({"diagnose": False}, 80), ({"max_snapshot_gb": 3e-7}, 90)], ids=str
)
@pytest.mark.parametrize("since", [1, 30])
def test_a_loss_with_a_rival_may_rise_further(since, options, step):
    guard = guarded(Outplayed(since, "rival"), make_batches(100), Sabotage([95]), guard=OFTEN | options)
    assert restored_step(guard) == step


@pytest.mark.parametrize("since", [1, 30])
def test_the_loss_of_an_unrelated_network_is_no_rival(since):
    guard = guarded(Outplayed(since, "itself"), make_batches(100), Sabotage([95]), guard=OFTEN)
    assert restored_step(guard) < since
