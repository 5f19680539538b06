"""Copies that are still under way, and a device that is nearly full."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanguard import NanGuardCallback, is_replaying
from lightning_nanguard.runtime import micro_batches
from tests.helpers import BAD_ROW, History, Model, Sabotage, adam, assert_identical, fit, guarded, make_batches

MB = 2**20


def keep_busy(*args):
    """Queues some milliseconds of work, so that the host runs ahead of the device."""
    for _ in range(3 * torch.cuda.is_available()):
        (square := torch.ones(4096, 4096, device="cuda")) @ square


def raise_out_of_memory(device):
    if device.type == "cpu":
        raise torch.OutOfMemoryError
    torch.empty(2**42, device=device)


class Ballasted(Model):
    def loss(self, batch):
        keep_busy()
        return super().loss(batch[:3])


def test_a_snapshot_is_whole_though_the_device_lags(any_device):
    def model():
        made = Model(adam)
        made.net[1] = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 8))
        return made

    history, guard = History(), NanGuardCallback(snapshot_every_n_steps=5, diagnose=False)
    busy = LambdaCallback(on_before_optimizer_step=keep_busy, on_train_batch_end=keep_busy)
    fit(model(), make_batches(14), busy, guard, Sabotage([11]), history, **any_device.options())
    assert_identical(history.states[13]["model"], history.states[10]["model"])
    assert_identical(*(history.states[step]["optimizers"][0]["state"] for step in (13, 10)))


@pytest.mark.parametrize("bad", [1, 14])
def test_a_micro_batch_that_waited_on_the_host_is_replayed(any_device, bad, monkeypatch):
    monkeypatch.setattr(micro_batches, "DEVICE_BYTES", 3 * MB)
    made = [(*batch, torch.zeros(6, MB // 24)) for batch in make_batches(32, {16 + bad: "backward"})]
    (incident,) = guarded(Ballasted(), made, accumulate_grad_batches=16, **any_device.options()).incidents
    assert (incident.total_batch_idx, incident.cause.op, incident.cause.rows) == (16 + bad, "sqrt", (BAD_ROW,))


@pytest.mark.unguarded
def test_a_replay_that_runs_out_of_memory_does_not_end_the_run(any_device):
    class Greedy(Model):
        def loss(self, batch):
            if is_replaying():
                raise_out_of_memory(self.device)
            return super().loss(batch)

    guard = guarded(Greedy(), make_batches(5, {2: "forward"}), **any_device.options())
    assert (guard.stats.steps, guard.stats.skipped_steps) == (5, 1)
    assert "ran out of memory" in guard.incidents[0].cause.evidence
