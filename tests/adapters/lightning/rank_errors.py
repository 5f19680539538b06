"""Scenarios for two ranks, of which one raises, overflows or has a fault in validation."""

import pytest
from lightning.pytorch.strategies import DDPStrategy

from lightning_nanguard import NanGuardCallback
from tests.adapters.lightning.rank_setup import Syncing
from tests.adapters.lightning.test_errors import Raising, constant_instead
from tests.helpers import (
    BAD_ROW,
    Manual,
    Model,
    Sabotage,
    adam,
    amp,
    assert_identical,
    fit,
    loader,
    training_state,
    without,
)


class Logging(Raising):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss


def a_nan_that_raises_on_one_rank(rank):
    for options, dropped in (
        ({}, [0, 4]),
        ({"static_graph": True}, [0, 4]),
        ({"accumulate_grad_batches": 2}, [0, 1, 4, 5]),
    ):
        made, guard = rank.batches(8, {0: "input", 4: "input"}), NanGuardCallback()
        expected = rank.train(Logging(optimizer=adam, batch_norm=True), without(made, dropped), **options)
        assert_identical(rank.train(Logging(optimizer=adam, batch_norm=True), made, guard, **options), expected)
        (incident,) = guard.incidents
        assert (incident.count, incident.cause.rank, incident.cause.rows) == (2, 1, (BAD_ROW,))


def a_manual_step_that_raises_on_one_rank(rank):
    class RaisingManual(Raising, Manual):
        pass

    def run(made, *callbacks):
        options = {"strategy": DDPStrategy(find_unused_parameters=True), "devices": 2, "use_distributed_sampler": False}
        return training_state(fit(RaisingManual(), made, *callbacks, **options))

    made = rank.batches(6, {2: "input"})
    assert_identical(run(made, NanGuardCallback()), run(without(made, [2])))


def weights_that_raise_on_every_rank(rank):
    rank.train(Logging(), rank.batches(8), guard := NanGuardCallback(), Sabotage([3]))
    assert guard.stats.rollbacks == 1


def an_error_that_the_ranks_cannot_skip_carries_the_report(rank):
    with pytest.raises(RuntimeError, match="does not require grad") as raised:
        rank.train(Raising(constant_instead), rank.batches(4, {2: "input"}, on=rank.rank), NanGuardCallback())
    assert f"Rank {rank.rank}" in " ".join(raised.value.__notes__[0].split())


def a_nan_gradient_on_one_rank_is_no_overflow(rank):
    made, guard = rank.batches(8, {4: "backward"}), NanGuardCallback()
    expected = rank.train(Model(), without(made, [4]), plugins=[amp(1.0)])
    assert_identical(rank.train(Model(), made, guard, plugins=[amp(1.0)]), expected)
    assert (guard.incidents[0].cause.rank, guard.incidents[0].cause.op, guard.stats.overflows) == (1, "sqrt", 0)


def a_fault_in_validation_on_one_rank(rank):
    class Validating(Syncing):
        def val_dataloader(self):
            return loader(rank.batches(3 + (rank.rank and rank.strategy == "ddp"), {2: "forward"}))

        def validation_step(self, batch, batch_idx):
            self.log("score", self.loss(batch), batch_size=6, sync_dist=True)

    rank.train(Validating(), rank.batches(2), guard := NanGuardCallback())
    (incident,) = guard.incidents
    assert (incident.stage, incident.batch_idx, incident.cause.rank) == ("validate", 2, 1)
    assert incident.cause.op == ("log" if rank.strategy == "ddp" else None)
    rank.assert_all_agree((guard.stats, str(incident)))


EVERYWHERE = [a_fault_in_validation_on_one_rank]
UNDER_DDP = [
    a_nan_that_raises_on_one_rank,
    a_manual_step_that_raises_on_one_rank,
    weights_that_raise_on_every_rank,
    an_error_that_the_ranks_cannot_skip_carries_the_report,
    a_nan_gradient_on_one_rank_is_no_overflow,
]
