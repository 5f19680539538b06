"""A constant rate of SGD is five times too high for all of 12,000 steps. Lifting the cut must not ruin the run."""

import torch

from benchmarks import kit


def build(fixed):
    model = kit.Model(kit.mlp(32, 96, 96, 32), kit.mse, torch.optim.SGD, lr=0.5 if fixed else 2.5, momentum=0.9)
    return kit.Run(model, kit.loader(*kit.halves()), {"max_steps": 12_000}, kit.rmse)
