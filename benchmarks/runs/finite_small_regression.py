"""Targets are small, like daily returns, so the loss is about 1e-3. A triangular rate peaks too high and kills the
net. The fix peaks lower.
"""

import torch

from benchmarks import kit


def build(fixed):
    x, y = kit.halves()
    peak = 3e-3 if fixed else 0.1

    def schedule(step):
        return 1 + (peak / 1e-3 - 1) * max(0, 1 - abs(step - 500) / 200)

    model = kit.Model(kit.mlp(32, 96, 96, 32), kit.mse, torch.optim.Adam, schedule, lr=1e-3)
    return kit.Run(model, kit.loader(x, y * 0.05), {"max_steps": 900}, lambda m: kit.rmse(lambda x: m(x) / 0.05))
