import re

import pytest
import torch

from lightning_nanguard import NanGuardCallback
from lightning_nanguard.cli import main
from lightning_nanguard.demo.model import CharModel, text_batches
from tests.helpers import make_trainer, ours, read_scalars


def test_the_demo_skips_rolls_back_and_learns(capsys, caplog):
    assert main(["demo", "--steps", "80"]) == 0
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"went from ([\d.]+) to ([\d.]+)\.", printed).groups())
    assert after < 0.7 * before
    assert "tensorboard --logdir nanguard_demo" in printed
    assert "per_document = (losses * mask).sum(1) / mask.sum(1)" in caplog.text
    empty = int(re.search(r"Staged: document (\d+)", printed)[1])
    assert f"Samples     dataset[{empty}] (file 'manual/{empty:05d}.txt')" in caplog.text
    assert "the run diverged" in caplog.text
    scalars = read_scalars("nanguard_demo/version_0")
    assert scalars["nanguard/overflows"][79] > 0
    assert (scalars["nanguard/faults"][79], scalars["nanguard/rollbacks"][79]) == (11, 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_demos_clean_run_gets_no_warning(seed, recwarn):
    torch.manual_seed(seed)
    guard = NanGuardCallback(rollback_on_spike=True)
    make_trainer(guard).fit(CharModel(600), text_batches(600, seed))
    assert not guard.incidents
    assert not ours(recwarn)
