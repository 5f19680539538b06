"""A shard of ten steps was left in raw units, 255 times too large. The run shakes that off. The reference scales it."""

import torch

from benchmarks import kit


def build(fixed):
    x, y = kit.in_order(*kit.digits(), steps=900)
    x[250 * 32 : 260 * 32] *= 1 if fixed else 255
    model = kit.Model(kit.mlp(64, 96, 96, 10), kit.cross_entropy, torch.optim.Adam, kit.cosine(900), lr=5e-3)
    trainer = {"max_steps": 900, "gradient_clip_val": 1.0}
    return kit.Run(model, kit.loader(x, y, shuffle=False), trainer, kit.error_rate)
