"""Datasets with bad samples in known places, and a model that notes which samples it was given."""

import json
import math
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_nanguard import NanGuardCallback, is_replaying
from tests.helpers import Model, make_trainer


class Table(Dataset):
    """`faults` maps an index to "input", "forward" or "backward". With `alike`, all else is one sample."""

    def __init__(self, size=64, faults=None, alike=False):
        self.x = (
            torch.randn(1 if alike else size, 4, generator=torch.Generator().manual_seed(0)).expand(size, 4).clone()
        )
        self.y, self.gate = self.x[:, :1] - 0.5 * self.x[:, 1:2], torch.ones(size, 2)
        for index, kind in (faults or {}).items():
            field, column, value = {
                "input": (self.x, 1, math.nan),
                "forward": (self.gate, 0, 0),
                "backward": (self.gate, 1, 0),
            }[kind]
            field[index, column] = value

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {
            "x": self.x[index],
            "y": self.y[index],
            "gate": self.gate[index],
            "row_id": index,
            "path": f"{index}.npy",
        }


class Reader(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def loss(self, batch):
        return super().loss((batch["x"], batch["y"], batch["gate"]))

    def training_step(self, batch, batch_idx):
        if is_replaying():
            REPLAYS.append(batch_idx)
        self.seen.append(batch["row_id"].tolist())
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch)

    test_step = predict_step = validation_step


REPLAYS = []
"""It is no attribute of the model, since a replay puts those back."""


def shuffled(dataset, batch_size=8, **options):
    return DataLoader(dataset, batch_size, shuffle=True, generator=torch.Generator().manual_seed(1), **options)


def train(data, *callbacks, model=None, guard=None, ckpt_path=None, **options):
    """Fit with a guard built from the keywords in `guard`, and return it."""
    callback = NanGuardCallback(**{"dirpath": "out"} | (guard or {}))
    make_trainer(callback, *callbacks, **options).fit(model or Reader(), data, ckpt_path=ckpt_path)
    return callback


def named(guard):
    return sorted(index for incident in guard.incidents for index in incident.samples)


def listed():
    """The lines of `bad_samples.jsonl`."""
    path = Path("out/bad_samples.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def report(guard):
    """The first one, as a single line."""
    return " ".join(str(guard.incidents[0]).split())
