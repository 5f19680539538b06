"""Losses that rise as a run goes well. They make its first snapshots look best, and that must not cost its progress."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import Manual, Model, Sabotage, adam, assert_identical, fit, guarded, make_batches, one_line, without

OFTEN = {"snapshot_every_n_steps": 10}


def restored_step(guard):
    return int(re.search(r"to step (\d+)", one_line(guard.incidents[-1]))[1])


class Bootstraps(Model):
    """As in Q-learning, its targets come from a copy of itself, and spread out as their values grow."""

    def __init__(self, frozen=True):
        super().__init__(partial(adam, lr=0.05))
        self.target = copy.deepcopy(self.net).requires_grad_(not frozen)

    def loss(self, batch):
        x, _, gate = batch
        future = self.target(x).detach() * (torch.arange(6) % 3 > 0)[:, None]
        return F.mse_loss(self.gate(self.net(x), gate), 1 + 1.6 * future)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 10 == 0:
            self.target.load_state_dict(self.net.state_dict())

    def configure_optimizers(self):
        return self.make_optimizer(self.net.parameters())


@pytest.mark.parametrize("frozen", [True, False])
def test_snapshots_are_tried_against_the_present_target_network(frozen):
    guard = guarded(Bootstraps(frozen), make_batches(130), Sabotage([125]), guard=OFTEN)
    assert restored_step(guard) >= 100


class Drifts(Model):
    def on_train_batch_end(self, *args):
        self.net[-1].weight.data *= 1.05 if 30 < self.global_step <= 90 else 1


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_bad_data_that_the_best_snapshot_fails_on_too_causes_no_rollback(fault):
    streak, still = range(100, 112), partial(torch.optim.SGD, lr=1e-9)
    made, model, plain = make_batches(120, dict.fromkeys(streak, fault)), Drifts(still), Drifts(still)
    guard = guarded(model, made, guard=OFTEN)
    fit(plain, without(made, streak))
    assert_identical(model.state_dict(), plain.state_dict())
    assert "the best snapshot fails on that step too" in one_line(guard.incidents[0])


class Outplayed(Manual):
    """As a generator's does, its first loss rises fourfold from step `since` on."""

    def __init__(self, since):
        super().__init__(optimizer=partial(torch.optim.SGD, lr=1e-9))
        self.since = since

    def on_train_batch_end(self, *args):
        self.net[-1].bias.data += 2 * (self.global_step == 2 * self.since)


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize("since", [1, 30])
def test_a_loss_with_a_rival_may_rise_further(since, diagnose):
    guard = guarded(Outplayed(since), make_batches(100), Sabotage([95]), guard=OFTEN | {"diagnose": diagnose})
    assert restored_step(guard) == 80
