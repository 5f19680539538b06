"""Waits, kernel launches and peak memory of a step on the tests' stand-in for a GPU. They are counts, not times."""

import gc
import itertools

import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks import common
from lightning_nanguard import NanGuardCallback
from tests.device import sim

WARM_UP, STEPS = 5, 100
"""The counted steps hold a young run's three snapshots. Later on, 100 steps hold one."""


class TwoOptimizers(common.TinyMlp):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters()) for part in (self.net[:2], self.net[2:])]


def two_optimizers():
    _, batches = common.tiny_mlp()
    return TwoOptimizers(), batches


WORKLOADS = {
    "tiny MLP": (common.tiny_mlp, "32-true", 1),
    "tiny MLP, 16-mixed": (common.tiny_mlp, "16-mixed", 1),
    "tiny MLP, 4 micro-batches": (common.tiny_mlp, "32-true", 4),
    "tiny MLP, 2 manual optimizers": (two_optimizers, "32-true", 1),
    "3M transformer": (common.transformer, "32-true", 1),
}


def measure(workload, precision, accumulate, *callbacks):
    """The mean waits and launches of a step, and the peak in bytes."""
    gc.collect()
    model, batches = workload()
    marks, before = [], sim.State.live
    sim.State.reset()
    counter = LambdaCallback(
        on_train_batch_start=lambda *_: marks.append((sim.State.waits.total(), sim.State.launches))
    )
    options = sim.options(precision, init_scale=256) | {"accumulate_grad_batches": accumulate}
    trainer = common.make_trainer(options.pop("accelerator"), counter, *callbacks, **options)
    trainer.fit(model, itertools.islice(itertools.cycle(batches), (WARM_UP + STEPS + 1) * accumulate))
    first, last = marks[WARM_UP * accumulate], marks[(WARM_UP + STEPS) * accumulate]
    return (last[0] - first[0]) / STEPS, (last[1] - first[1]) / STEPS, sim.State.peak - before


def row(name):
    plain, guarded = measure(*WORKLOADS[name]), measure(*WORKLOADS[name], NanGuardCallback())
    waits, launches, peaks = zip(plain, guarded, strict=True)
    return [
        name,
        f"{waits[0]:.2f}, {waits[1] - waits[0]:+.2f}",
        f"{launches[0]:,.0f}, {launches[1] - launches[0]:+.1f}",
        f"{peaks[0] / 1e3:,.0f} kB, {(peaks[1] - peaks[0]) / 1e3:+,.1f} kB",
    ]


def main():
    common.start(__doc__)
    print("On the stand-in. Each cell gives the unguarded step, and what the guard adds.\n")
    common.table(["workload", "waits", "launches", "peak device memory"], map(row, WORKLOADS))


if __name__ == "__main__":
    main()
