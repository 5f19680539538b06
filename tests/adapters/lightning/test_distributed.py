"""Two gloo ranks on loopback. Starting them takes seconds, so one pair runs all of a strategy's scenarios."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_nanguard import NanGuardCallback
from tests.adapters.lightning.ranks import SCENARIOS
from tests.helpers import ROOT, Model, Sabotage, assert_identical, is_finite, loader, make_batches, make_trainer

TIMEOUT = 200


@functools.cache
def verdicts(strategy):
    """What each rank wrote about each scenario, and all that they printed."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    environment |= {"MASTER_PORT": str(find_free_network_port()), "PYTHONWARNINGS": "ignore"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        options = {"cwd": folder, "stdout": output, "stderr": output}
        command = [sys.executable, "-m", "tests.adapters.lightning.ranks", strategy]
        ranks = [subprocess.Popen(command, env=environment | {"LOCAL_RANK": str(n)}, **options) for n in range(2)]
        try:
            for rank in ranks:
                rank.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            output.write("timed out")
        finally:
            for rank in ranks:
                rank.kill()
        output.seek(0)
        return {path.name: path.read_text() for path in Path(folder).glob("*.[01]")}, output.read()[-5000:]


@pytest.mark.parametrize(
    ("strategy", "scenario"),
    [
        pytest.param(strategy, scenario.__name__, marks=pytest.mark.xdist_group(strategy))
        for strategy, scenarios in SCENARIOS.items()
        for scenario in scenarios
    ],
)
def test_two_ranks(strategy, scenario):
    if strategy == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    written, output = verdicts(strategy)
    found = [written.get(f"{scenario}.{rank}", output) for rank in range(2)]
    assert found == ["passed"] * 2, "\n".join(found)


class PerRank(Model):
    def train_dataloader(self):
        return loader(make_batches(8, {2: "backward"} if self.global_rank else None, seed=self.global_rank))

    def on_train_end(self):
        guard = self.trainer.callbacks[0]
        causes = [(each.cause.rank, each.cause.op, bool(each.cause.patch)) for each in guard.incidents]
        torch.save([self.state_dict(), guard.stats.rollbacks, causes], f"rank{self.global_rank}.pt")


def test_ddp_spawn():
    model, guard = PerRank(), NanGuardCallback()
    make_trainer(guard, Sabotage([4]), strategy="ddp_spawn", devices=2, use_distributed_sampler=False).fit(model)
    for rank in range(2):
        weights, rollbacks, causes = torch.load(f"rank{rank}.pt", weights_only=True)
        assert_identical(weights, model.state_dict())
        assert (rollbacks, causes) == (1, [(1, "sqrt", True), (0, "SGD", False)])
    assert is_finite(model.state_dict())
    assert (guard.stats.rollbacks, [each.cause.op for each in guard.incidents]) == (1, ["sqrt", "SGD"])
