"""A warm restart goes back to a rate that the model, now sure of itself, cannot bear. The fix restarts lower."""

import torch

from benchmarks import kit


def loss(model, x, y):
    mean, log_variance = model(x).chunk(2, 1)
    return ((mean - y).square() / log_variance.exp() + log_variance).mean()


def build(fixed):
    def schedule(step):
        return kit.cosine(400, 50)(step) if step < 400 else kit.cosine(400)(step - 400) / (10 if fixed else 1)

    model = kit.Model(kit.mlp(32, 96, 96, 64), loss, torch.optim.SGD, schedule, lr=0.08, momentum=0.9)
    data = kit.loader(*kit.halves())
    return kit.Run(model, data, {"max_steps": 800}, lambda model: kit.rmse(lambda x: model(x)[:, :32]))
