"""The rate jumps for three of 12,000 steps. The run learns until its end, so keeping the cut would slow it."""

import torch

from benchmarks import kit


def build(fixed):
    def schedule(step):
        return 1000 if not fixed and 1000 <= step < 1003 else 1

    model = kit.Model(kit.mlp(32, 96, 96, 32), kit.mse, torch.optim.SGD, schedule, lr=0.02, momentum=0.9)
    return kit.Run(model, kit.loader(*kit.halves()), {"max_steps": 12_000}, kit.rmse)
