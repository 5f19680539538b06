"""Momentum is ramped to 0.995, so a language model's loss creeps up for hundreds of steps. The fix caps it at 0.9."""

import torch

from benchmarks import kit


def build(fixed):
    class Ramped(kit.Model):
        def on_train_batch_start(self, *args):
            momentum = 1 - 0.2 * 0.992**self.global_step
            self.trainer.optimizers[0].param_groups[0]["momentum"] = min(momentum, 0.9 if fixed else 0.995)

    model = Ramped(kit.Transformer(), kit.cross_entropy, torch.optim.SGD, lr=0.15, momentum=0.8)
    return kit.Run(model, kit.loader(*kit.text(), batch_size=8), {"max_steps": 600}, kit.text_loss)
