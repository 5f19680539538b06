"""What replacing bad samples costs: the demo's model on documents of which 2% are empty."""

import random
import statistics
import time

import lightning.pytorch as pl
import torch

from benchmarks import common
from lightning_nanguard import NanGuardCallback
from lightning_nanguard.demo.model import CharModel, Documents

EPOCHS, BATCHES, BATCH_SIZE = 2, 100, 128


class Cost(pl.Callback):
    """The time of each epoch, and how often the model was called in it, replays included."""

    def __init__(self):
        self.seconds, self.calls = [], []

    def on_train_start(self, trainer, module):
        module.register_forward_pre_hook(self._count)

    def _count(self, *args):
        self.calls[-1] += 1

    def on_train_epoch_start(self, trainer, module):
        self._began = time.perf_counter()
        self.calls.append(0)

    def on_train_epoch_end(self, trainer, module):
        self.seconds.append(time.perf_counter() - self._began)


def train(share, device, *callbacks):
    """The empty documents are finite, so only a replay can show that they fail."""
    documents, cost = Documents(BATCHES * BATCH_SIZE, 0), Cost()
    documents.empty.update(random.Random(0).sample(range(len(documents)), round(share * len(documents))))
    torch.manual_seed(0)
    trainer = common.make_trainer(device, *callbacks, cost, max_epochs=EPOCHS)
    trainer.fit(CharModel(EPOCHS * BATCHES), documents.shuffled(BATCH_SIZE, 0))
    return cost


def main():
    device = common.start(__doc__).device
    clean, dirty = train(0, device), train(0.02, device, guard := NanGuardCallback())
    usual = statistics.mean(clean.seconds)
    rows = [
        [f"{epoch + 1}", f"{dirty.calls[epoch] / BATCHES:.1f}", f"{dirty.seconds[epoch] / usual:.2f}"]
        for epoch in range(EPOCHS)
    ]
    common.table(["epoch", "calls of the model per step", "time over a clean unguarded epoch's"], rows)
    print(guard.stats)


if __name__ == "__main__":
    main()
