"""A post-norm transformer at 50 times the right learning rate settles for how common each character is."""

import torch

from benchmarks import kit


def build(fixed):
    net = kit.Transformer(depth=2, norm_first=False)
    model = kit.Model(net, kit.cross_entropy, torch.optim.AdamW, kit.cosine(400, 40), lr=6e-3 if fixed else 0.3)
    return kit.Run(model, kit.loader(*kit.text(), batch_size=8), {"max_steps": 400}, kit.text_loss)
