"""A Gaussian likelihood crosses zero, and its gradients grow as the variance shrinks. There is nothing to fix."""

import torch
import torch.nn.functional as F

from benchmarks import kit


def loss(model, x, y):
    mean, raw = model(x).chunk(2, 1)
    return F.gaussian_nll_loss(mean, y, F.softplus(raw) + 1e-4, reduction="sum") / len(x)


def build(fixed):
    model = kit.Model(kit.mlp(32, 96, 96, 64), loss, torch.optim.Adam, kit.cosine(800), lr=3e-3)
    data = kit.loader(*kit.halves())
    return kit.Run(model, data, {"max_steps": 800}, lambda model: kit.rmse(lambda x: model(x)[:, :32]))
