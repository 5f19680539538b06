"""Data, models and held-out losses that the runs share.

Raw losses would flatter a ruined run: a language model that has only learnt how common each letter is has made most of
the way from its untrained loss. So each held-out loss here is bounded, at about what a model that ignores its input
gets.
"""

import functools
import itertools
import math
import re
import sysconfig
from collections import namedtuple
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

Run = namedtuple("Run", "module loader trainer held_out")
CONTEXT = 24


class Model(pl.LightningModule):
    """`loss(model, *batch)` gives the loss, and `schedule(step)` the factor on the learning rate."""

    def __init__(self, net, loss, optimizer, schedule=None, **settings):
        super().__init__()
        self.net, self.loss, self.optimizer, self.schedule, self.settings = net, loss, optimizer, schedule, settings

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), **self.settings)
        if self.schedule is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def cosine(steps, warmup=0):
    def factor(step):
        if step < warmup:
            return (step + 1) / warmup
        return 0.5 + 0.5 * math.cos(math.pi * (step - warmup) / (steps - warmup))

    return factor


def mlp(*sizes, activation=nn.ReLU):
    layers = [layer for a, b in itertools.pairwise(sizes) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def loader(*tensors, batch_size=32, shuffle=True):
    return DataLoader(TensorDataset(*tensors), batch_size, shuffle, drop_last=True)


def in_order(x, y, steps):
    """A stream for this many batches of 32, shuffled once, as when shards are written."""
    order = torch.cat([torch.randperm(len(x)) for _ in range(steps * 32 // len(x) + 1)])
    return x[order], y[order]


def some(data, share):
    """A mask over the samples that picks this share of them."""
    return torch.randperm(len(data)) < round(share * len(data))


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def split(make):
    """Turns a maker of (training, held-out) tensors into `data(held_out=False)`, which hands out copies."""
    make = functools.cache(make)
    return lambda held_out=False: [tensor.clone() for tensor in make()[held_out]]


@split
def digits():
    """8x8 scans in [0, 1] and their digits, each scan in nine positions: 12,573 to train on and 3,600 held out."""
    x, y = load_digits(return_X_y=True)
    x, y = F.pad(torch.tensor(x).float().view(-1, 8, 8) / 16, (1, 1, 1, 1)), torch.tensor(y)
    x = torch.stack([x[:, i : i + 8, j : j + 8].flatten(1) for i in range(3) for j in range(3)], 1)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [(x[part].flatten(0, 1), y[part].repeat_interleave(9)) for part in (order[400:], order[:400])]


def error_rate(model):
    x, y = digits(held_out=True)
    return (model(x).argmax(1) != y).float().mean().clamp(max=0.9)


@split
def halves():
    """Regression: the odd rows of a scan from its even rows."""
    parts = [digits(held_out)[0].view(-1, 8, 8) * 3 - 1 for held_out in (False, True)]
    return [(x[:, ::2].flatten(1), x[:, 1::2].flatten(1)) for x in parts]


def rmse(model):
    """Root mean squared error, over that of predicting the mean."""
    x, y = halves(held_out=True)
    return (F.mse_loss(model(x), y) / y.var(0).mean()).sqrt().clamp(max=1)


@split
def text():
    """Pieces of the standard library's source, and the same pieces one character on."""
    folder = Path(sysconfig.get_path("stdlib"))
    source = "".join((folder / f"{name}.py").read_text("utf-8") for name in ("argparse", "difflib", "inspect"))
    codes = torch.tensor(list(re.sub(r"\s+", " ", source).encode("ascii", "ignore"))) - 32
    pieces = codes.unfold(0, CONTEXT + 1, CONTEXT)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    return [(part[:, :-1], part[:, 1:]) for part in (pieces[500:], pieces[:500])]


def text_loss(model):
    """Cross-entropy, at most that of guessing by how common each character is."""
    x, y = text(held_out=True)
    return cross_entropy(model, x, y).clamp(max=torch.special.entr(y.flatten().bincount() / y.numel()).sum())


class Transformer(nn.Module):
    def __init__(self, width=32, depth=1, norm_first=True):
        super().__init__()
        self.embed, self.position = nn.Embedding(96, width), nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True, norm_first=norm_first)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 96))
        self.register_buffer("mask", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1))

    def forward(self, x):
        x = self.embed(x) + self.position
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(x)
