"""`nanguard check`."""

import argparse
import enum
import math
import os
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import AttributeDict
from safetensors.torch import save_file

from lightning_nanguard import NanGuardCallback, cli
from tests.helpers import Model, adam, fit, make_batches


class Colour(enum.Enum):
    RED = 1


class Writes:
    """Unpickling it would make a file."""

    def __reduce__(self):
        return open, ("ran", "w")


def check(path, capsys):
    status = cli.main(["check", str(path)])
    captured = capsys.readouterr()
    return status, (captured.out + captured.err).splitlines()


def test_a_trainers_checkpoint(capsys):
    stop = EarlyStopping("never logged", strict=False)  # Its best score, like the saver's, is still Inf.
    trainer = fit(model := Model(adam), make_batches(3), NanGuardCallback(), ModelCheckpoint(), stop)
    trainer.save_checkpoint("good.ckpt")
    model.net[4].weight.data[0, :3] = torch.tensor([math.nan, math.nan, math.inf])
    trainer.optimizers[0].state[model.net[0].bias]["exp_avg"].fill_(-math.inf)
    trainer.save_checkpoint("bad.ckpt")
    assert check("good.ckpt", capsys) == (0, ["good.ckpt: All finite: 16 tensors."])
    assert check("bad.ckpt", capsys) == (
        1,
        [
            "bad.ckpt: Not finite: 2 of 16 tensors.",
            "  state_dict/net.4.weight: 2 NaN, 1 inf among 8 values",
            "  optimizer_states/0/state/1/exp_avg: 8 -inf among 8 values (a mask, perhaps)",
        ],
    )


def test_a_folder_with_safetensors_and_a_damaged_file_has_a_newest_finite_checkpoint(capsys):
    Path("run[1]/deeper").mkdir(parents=True)
    torch.save({"w": torch.ones(2)}, "run[1]/z.ckpt")
    save_file({"w": torch.ones(2)}, "run[1]/deeper/model.safetensors")
    save_file({"w": torch.full((2,), math.nan)}, "run[1]/a.safetensors")
    Path("run[1]/cut.pt").write_bytes(b"PK")
    for age, name in enumerate(["z.ckpt", "deeper/model.safetensors", "a.safetensors", "cut.pt"]):
        os.utime(f"run[1]/{name}", (age, age))
    status, lines = check("run[1]", capsys)
    assert status == 1
    assert "The newest finite checkpoint is run[1]/deeper/model.safetensors" in lines
    assert "  w: 2 NaN among 2 values" in lines
    assert cli.main(["check", "run[1]/z.ckpt", "run[1]/deeper"]) == 0


def test_classes_in_the_file_are_neither_needed_nor_run(capsys):
    others = [argparse.Namespace(a=1), Path("x"), Colour.RED, np.float32(1), np.ones(2), deque([1]), Writes(), adam]
    model = Model()
    model.net[0].bias.data[0] = math.nan
    torch.save({"hyper_parameters": AttributeDict(others=others), "model": model.net}, "whole.pt")
    status, lines = check("whole.pt", capsys)
    assert (status, len(lines)) == (1, 2)
    assert lines[1].endswith("bias: 1 NaN among 8 values")
    assert not Path("ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bare_state_dict_of_any_size_and_dtype(zipped, capsys):
    if not zipped and torch.__version__ >= "2.16":
        pytest.skip("torch no longer loads that format safely")
    weights = dict.fromkeys(map(str, range(10_001)), torch.zeros(1)) | {"n": torch.ones(1, dtype=torch.int8)}
    weights["evil\x1b[2J"] = torch.tensor([math.nan]).bfloat16()
    torch.save(weights, "weights.pt", _use_new_zipfile_serialization=zipped)
    assert check("weights.pt", capsys)[1][1] == "  evil\\x1b[2J: 1 NaN among 1 value"


@pytest.mark.parametrize(
    ("name", "why"),
    [("absent", "does not exist"), (".", "holds no .ckpt"), ("cut", "cut short"), ("text", "cut short")],
)
def test_what_is_no_checkpoint(name, why, capsys):
    torch.save(torch.ones(1000), "whole")
    Path("cut").write_bytes(Path("whole").read_bytes()[:2000])
    Path("text").write_text("weights")
    status, (line,) = check(name, capsys)
    assert status == 2
    assert why in line
