"""What changes a process for good: a failed assert, and an NCCL process group. Each runs this file as a script."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

from lightning_nanguard import NanGuardCallback
from lightning_nanguard.adapters.lightning import loop
from lightning_nanguard.adapters.lightning.loop import LightningState
from lightning_nanguard.core.console import UnguardedWarning
from lightning_nanguard.runtime.ranks import Ranks
from tests.adapters.lightning.rank_setup import Syncing
from tests.helpers import (
    ROOT,
    Model,
    Sabotage,
    adam,
    assert_identical,
    fit,
    is_finite,
    line_of,
    make_batches,
    without,
)

STRATEGIES = {
    "ddp": DDPStrategy,
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={torch.nn.Linear}),
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1),
}


class Bernoulli(Model):
    def loss(self, batch):
        return F.binary_cross_entropy(self.net(batch[0]).sigmoid(), (batch[1] > 0).float())


def trip_an_assert(batches="15"):
    guard = NanGuardCallback(snapshot_every_n_steps=5, dirpath="run")
    model = Bernoulli(adam, batch_norm=True)
    fit(model, make_batches(int(batches), {13: "input"}), guard, accelerator="cuda")
    return model


class AsIfSeveral(int):
    """A world size of 1 with which the guard makes its collectives all the same."""

    def __eq__(self, other):
        return False

    def __gt__(self, other):
        return True

    __hash__ = int.__hash__


def train_on_one_rank(strategy, accelerator="cuda"):
    def ranks(model, device, rank, size, nodes):
        return Ranks(model, device, rank, AsIfSeveral(size), nodes)

    def run(made, *callbacks):
        def keep(trainer, module):
            weights.extend(each.detach().clone() for each in LightningState(trainer).weights().values())

        weights = []
        options = {"accelerator": accelerator, "strategy": STRATEGIES[strategy](), "use_distributed_sampler": False}
        fit(Syncing(adam, batch_norm=True), made, *callbacks, LambdaCallback(on_train_end=keep), **options)
        return [getattr(each, "_local_tensor", each) for each in weights]

    loop.Ranks = ranks
    made, guard = make_batches(9, {3: "backward"}), NanGuardCallback()
    with mock.patch.object(Ranks, "sum_", autospec=True, side_effect=Ranks.sum_) as sums:
        assert_identical(run(made, guard), run(without(made, [3])))
    assert sums.call_count >= len(made)
    assert (guard.incidents[0].cause.op, guard.incidents[0].cause.line) == ("sqrt", line_of("backward culprit"))

    made, guard = make_batches(9), NanGuardCallback(snapshot_every_n_steps=2)
    assert_identical(run(made, guard, Sabotage([4])), run(made[:2] + made[6:]))
    assert guard.stats.rollbacks == 1


def in_a_process(function, *arguments):
    command = [sys.executable, __file__, function.__name__, *arguments]
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    more = {"PYTHONPATH": paths, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    return subprocess.run(command, env=os.environ | more, capture_output=True, text=True)


@pytest.mark.cuda
def test_the_users_own_assert_is_explained_and_the_newest_snapshot_saved():
    result = in_a_process(trip_an_assert)
    assert result.returncode != 0
    assert "snapshot from step 10 was saved from host memory" in result.stderr, result.stderr
    assert "Training goes on" not in result.stderr
    (path,) = Path("run").iterdir()
    saved = torch.load(path, weights_only=True)
    assert_identical(saved["state_dict"], trip_an_assert("10").state_dict())
    resumed = fit(Bernoulli(adam, batch_norm=True), make_batches(15), ckpt_path=path, max_epochs=2, accelerator="cuda")
    assert is_finite(resumed.lightning_module.state_dict())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_one_rank_of_gloo(strategy):
    result = in_a_process(train_on_one_rank, strategy, "cpu")
    assert result.returncode == 0, result.stderr


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank_of_nccl(strategy):
    result = in_a_process(train_on_one_rank, strategy)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    warnings.simplefilter("error", UnguardedWarning)
    globals()[sys.argv[1]](*sys.argv[2:])
