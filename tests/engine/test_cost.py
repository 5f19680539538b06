"""The work in Python of a healthy step. It is counted, since a count does not depend on the machine."""

import cProfile
import pstats

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanguard import NanGuardCallback
from tests.helpers import fit

FIRST, STEPS = 33, 20  # No snapshot falls between them.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scaling = nn.Parameter(torch.ones(2)), {"default": 1.0}
        self.register_buffer("mean", torch.zeros(2))


class Stack(pl.LightningModule):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def training_step(self, batch, batch_idx):
        return torch.cat([block.weight for block in self.blocks]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def calls_in_a_step(depth, *callbacks):
    def switch(trainer, module, batch, batch_idx):
        (profiler.enable if FIRST <= batch_idx < FIRST + STEPS else profiler.disable)()

    profiler = cProfile.Profile()
    fit(Stack(depth), [torch.ones(2)] * (FIRST + STEPS + 1), LambdaCallback(on_train_batch_start=switch), *callbacks)
    return pstats.Stats(profiler).total_calls / STEPS


def test_it_does_not_grow_with_the_modules():
    few, many = (calls_in_a_step(depth, NanGuardCallback()) - calls_in_a_step(depth) for depth in (2, 202))
    assert many - few < 20  # One call for each module would make it 200.
