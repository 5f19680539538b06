"""Scenarios for two ranks. `tests/adapters/lightning/ranks.py` runs them, in the group that its Trainers have made."""

import os
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_nanguard import TrainingHaltedError
from tests.adapters.plain.loops import Net, Run
from tests.helpers import BAD_ROW, assert_identical, is_finite, without


def _run(rank):
    def shard(net):
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(net.net[0], mesh=mesh)
        return fully_shard(net, mesh=mesh)

    return Run(max_norm=0.1, wrap=DistributedDataParallel if rank.strategy == "ddp" else shard)


def a_plain_loop_skips_rolls_back_and_halts(rank):
    faults = {3: "forward", 6: "backward"}
    made = rank.batches(9, faults)
    guard = (run := _run(rank)).guarded(made)
    assert_identical(run.state(), _run(rank).unguarded(without(made, faults)))
    assert [(each.cause.rank, each.cause.op) for each in guard.incidents] == [(1, "log"), (1, "sqrt")]
    assert guard.incidents[0].cause.rows == (BAD_ROW,)

    guard = (run := _run(rank)).guarded(rank.batches(40), ruin_at=36 if rank.rank else None)
    assert (guard.stats.rollbacks, is_finite(run.state())) == (1, True)

    with pytest.raises(TrainingHaltedError) as halt:
        _run(rank).guarded(made, action="halt", patience=1, dirpath="plain")
    Net().load_state_dict(torch.load(halt.value.checkpoint_path, weights_only=True)["model"])


def hugging_faces_trainer_skips_on_both_ranks(rank):
    from tests.adapters.test_transformers import new_trainer, rows, train  # It is slow to import.

    with mock.patch.dict(os.environ, RANK=str(rank.rank), LOCAL_WORLD_SIZE="2"):
        (plain := new_trainer(rows(), ddp_backend="gloo")).train()
        train(healthy := new_trainer(rows(), ddp_backend="gloo"))
        guard = train(trainer := new_trainer(rows(nan=[77]), ddp_backend="gloo"))
    assert_identical(healthy.model.state_dict(), plain.model.state_dict())
    assert (guard.stats.steps, guard.stats.skipped_steps, guard.incidents[0].samples) == (6, 1, (77,))
    assert is_finite(trainer.model.state_dict())
