"""A linear decay was set up for fewer steps than the run has, so the rate goes below 0. The fix counts them right."""

import torch

from benchmarks import kit


def build(fixed):
    steps = 400 if fixed else 320
    model = kit.Model(kit.Transformer(), kit.cross_entropy, torch.optim.AdamW, lambda step: 1 - step / steps, lr=1e-2)
    trainer = {"max_steps": 400, "gradient_clip_val": 1.0}
    return kit.Run(model, kit.loader(*kit.text(), batch_size=16), trainer, kit.text_loss)
