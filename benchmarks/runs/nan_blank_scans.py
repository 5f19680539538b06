"""0.5% of the scans are blank, and each is divided by its own spread. The fix drops them."""

import torch

from benchmarks import kit


def standardize(x):
    return (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)


def build(fixed):
    x, y = kit.digits()
    blank = kit.some(x, 0.005)
    x[blank] = 0
    if fixed:
        x, y = x[~blank], y[~blank]
    model = kit.Model(kit.mlp(64, 96, 96, 10), kit.cross_entropy, torch.optim.Adam, kit.cosine(600), lr=3e-3)
    data = kit.loader(standardize(x), y, batch_size=64)
    return kit.Run(model, data, {"max_steps": 600}, lambda model: kit.error_rate(lambda x: model(standardize(x))))
