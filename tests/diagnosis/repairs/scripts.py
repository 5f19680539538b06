"""Small training scripts, written to a file so that they can be patched and trained again."""

import importlib.util
import subprocess
import textwrap
from contextlib import suppress
from pathlib import Path

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import make_trainer

BAD_BATCH, BAD_ROW = 4, 3
_TEMPLATE = """\
import math

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

{top}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 4, bias=False)
{members}

    def training_step(self, batch, batch_idx):
        x, y, label, mask = batch
{step}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr={lr})


def build():
    torch.manual_seed(0)
    x = torch.randn({steps} * 8, 6)
    y, label, mask = x[:, :4].sigmoid(), x[:, :4].argmax(1), torch.ones(len(x), 4, dtype=torch.bool)
    row, rows = {start} + {row}, slice({start}, {start} + 8)
    {spoil}
    return Model(), DataLoader(TensorDataset(x, y, label, mask), batch_size=8), {{"max_steps": {steps}}}
"""


def script(step, spoil="", members="", top="", lr=0.05, steps=6):
    """`spoil` edits the data at `row`, or at the `rows` of that batch. `members` is more of `__init__`, or methods."""
    step, members = (textwrap.indent(textwrap.dedent(each).strip("\n"), " " * 8) for each in (step, members))
    if members.lstrip().startswith("def "):
        members = textwrap.indent(textwrap.dedent(members), " " * 4)
    return _TEMPLATE.format(**locals() | {"top": textwrap.dedent(top), "start": BAD_BATCH * 8, "row": BAD_ROW})


def load(path):
    spec = importlib.util.spec_from_file_location("script", path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(Path(path).read_bytes(), spec.origin, "exec"), vars(module))
    return module


def write(text, name="train.py"):
    path = Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def train(module, *callbacks, guard=None, **options):
    """Return the guard and the trained model."""
    model, loader, arguments = module.build()
    callback = NanGuardCallback(**guard or {})
    with suppress(TrainingHaltedError):
        make_trainer(callback, *callbacks, max_epochs=-1, **arguments | options).fit(model, loader)
    return callback, model


def git_apply(incident, root="."):
    subprocess.run(["git", "apply", str(Path(incident.path, "fix.patch").resolve())], cwd=root, check=True)


def added(patch):
    return "\n".join(line[1:].strip() for line in patch.splitlines()[2:] if line.startswith("+"))
