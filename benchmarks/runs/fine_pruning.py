"""A dense net is pruned to 10% of its weights at step 400 and retrained, zeroing after each step. Held out is the
pruned net. Nothing to fix.
"""

import torch

from benchmarks import kit


def prune(net):
    for layer in net[::2]:
        weight = layer.weight.data
        weight[weight.abs() < weight.abs().quantile(0.9)] = 0


class Pruned(kit.Model):
    def on_train_batch_end(self, *args):
        if self.global_step >= 400:
            prune(self.net)


def held_out(model):
    import copy

    prune(net := copy.deepcopy(model.net))
    return kit.error_rate(net)


def build(fixed):
    model = Pruned(kit.mlp(64, 96, 64, 10), kit.cross_entropy, torch.optim.Adam, lr=4e-3)
    return kit.Run(model, kit.loader(*kit.digits()), {"max_steps": 1000}, held_out)
