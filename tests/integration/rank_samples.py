"""Scenarios for two ranks, whose bad samples fall to either."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import adam, assert_identical, make_trainer
from tests.samples import Reader, Table, named


class Sharded(Reader):
    def configure_model(self):
        if self.device_mesh is not None and not hasattr(self.net, "reshard"):
            torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_epoch=True, sync_dist=True, batch_size=len(batch["x"]))
        return loss


def train(rank, table, guard, validation=None, **options):
    states = []
    keep = LambdaCallback(on_train_end=lambda trainer, module: states.append(rank.state(trainer)))
    trainer = make_trainer(guard, keep, strategy=rank.new_strategy(), devices=2, **{"max_epochs": 2} | options)
    trainer.fit(Sharded(optimizer=adam), DataLoader(table, 8, shuffle=True), validation)
    rank.assert_all_agree((guard.stats, list(map(str, guard.incidents))))
    return states[0]


def samples_are_named_and_replaced(rank):
    """With sharded weights no rank can replay alone, so only samples that are not finite are found."""
    faults = {3: "input", 10: "forward", 21: "input", 40: "backward", 57: "input"}
    faults = faults if rank.strategy == "ddp" else dict.fromkeys(faults, "input")
    train(rank, Table(64, faults), guard := NanGuardCallback(), max_epochs=4)
    assert named(guard) == list(faults)

    guard = NanGuardCallback(on_bad_samples="replace")
    replaced = train(rank, Table(64, faults, alike=True), guard, accumulate_grad_batches=2)
    assert_identical(replaced, train(rank, Table(64, alike=True), NanGuardCallback(), accumulate_grad_batches=2))
    assert (named(guard), guard.stats.replaced_samples, guard.stats.skipped_steps) == (list(faults), 10, 0)


def too_many_replaced_samples_halt_every_rank(rank):
    guard = NanGuardCallback(on_bad_samples="replace", max_fault_rate=0.1, fault_window=5)
    with pytest.raises(TrainingHaltedError, match="replaced"):
        train(rank, Table(64, dict.fromkeys(range(0, 64, 5), "input")), guard)


def an_outlier_on_one_rank(rank):
    table, guard = Table(320), NanGuardCallback(rollback_on_spike=True)
    table.y[77] = 1e6
    train(rank, table, guard)
    assert (guard.incidents[0].cause.phase, guard.stats.skipped_steps, guard.stats.rollbacks) == ("outlier", 2, 0)
    assert named(guard) == ([77] if rank.strategy == "ddp" else [])


def samples_of_validation(rank):
    train(rank, Table(16), guard := NanGuardCallback(), DataLoader(Table(32, {4: "input", 19: "input"}), 8))
    assert named(guard) == [4, 19]


EVERYWHERE = [samples_are_named_and_replaced, an_outlier_on_one_rank]
UNDER_DDP = [too_many_replaced_samples_halt_every_rank, samples_of_validation]
