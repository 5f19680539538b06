"""Scenarios for two ranks, whose bad samples fall to either."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, default_collate
from torchmetrics.retrieval import RetrievalMAP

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


class Validated(Sharded):
    def setup(self, stage):
        self.retrieval = RetrievalMAP()  # The ranks gather its lists item by item.

    def on_validation_epoch_end(self):
        with self.retrieval.sync_context():
            self.rows_seen = sorted(map(len, self.retrieval.preds))

    def validation_step(self, batch, batch_idx):
        self.retrieval(torch.ones(8), torch.ones(8, dtype=torch.bool), torch.arange(8))
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch["x"]))


class Raising(Validated):
    def loss(self, batch):
        torch.distributions.Normal(loss := super().loss(batch), 1, validate_args=True)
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


def samples_are_left_out_of_validation(rank):
    """One is in a rank's first batch, where DDP sends the buffers."""
    data = Table(32, {0: "input", 19: "input"})
    data.gate[0, 0] = -1
    for kind in (Validated, Raising) if rank.strategy == "ddp" else (Validated,):
        trainer = make_trainer(guard := NanGuardCallback(), strategy=rank.new_strategy(), devices=2)
        trainer.fit(model := kind(batch_norm=True), DataLoader(Table(16), 8), DataLoader(data, 8))
        rank.assert_all_agree((score := trainer.callback_metrics["val_loss"].item(), guard.stats))
        assert (math.isfinite(score), guard.stats.left_out_samples) == (True, 16)
        assert model.rows_seen == [0, 0, 8, 8]
    if rank.strategy == "ddp":
        others = default_collate([data[index] for index in (*range(1, 16, 2), *range(16, 32, 2))])
        assert (named(guard), score) == ([0, 19], pytest.approx(model.eval().loss(others).item()))


EVERYWHERE = [samples_are_named_and_replaced, an_outlier_on_one_rank, samples_are_left_out_of_validation]
UNDER_DDP = [too_many_replaced_samples_halt_every_rank]
