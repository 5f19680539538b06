"""After 300 steps as an autoencoder, a label loss comes in with a weight of 100. There is nothing to fix."""

import torch
import torch.nn.functional as F

from benchmarks import kit


def loss(model, x, y):
    output = model(x)
    weight = 100 if model.global_step >= 300 else 0
    return 20 * F.mse_loss(output[:, 10:], x) + weight * F.cross_entropy(output[:, :10], y)


def build(fixed):
    model = kit.Model(kit.mlp(64, 96, 96, 74), loss, torch.optim.Adam, kit.cosine(800), lr=5e-3)
    data = kit.loader(*kit.digits())
    return kit.Run(model, data, {"max_steps": 800}, lambda model: kit.error_rate(lambda x: model(x)[:, :10]))
