"""A side loss is a mean over the 2% of rows that have its label: NaN in half of the batches, with finite gradients.

The reference divides by at least 1.
"""

import torch
import torch.nn.functional as F

from benchmarks import kit


def build(fixed):
    def loss(model, x, y, ink, known):
        output = model(x)
        errors = (output[known, 10] - ink[known]).square()
        side = errors.sum() / max(len(errors), 1) if fixed else errors.mean()
        return F.cross_entropy(output[:, :10], y) + side

    x, y = kit.digits()
    model = kit.Model(kit.mlp(64, 96, 96, 11), loss, torch.optim.Adam, kit.cosine(700), lr=3e-3)
    data = kit.loader(x, y, x.mean(1), kit.some(x, 0.02))
    return kit.Run(model, data, {"max_steps": 700}, lambda model: kit.error_rate(lambda x: model(x)[:, :10]))
