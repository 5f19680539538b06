"""What the guard saves: the demo's model through four kinds of trouble, in fp32."""

import contextlib
import io
import math
import random
import statistics

import lightning.pytorch as pl
import torch

from benchmarks import common, peers
from lightning_nanguard import NanGuardCallback
from lightning_nanguard.demo.model import CharModel, held_out_loss, text_batches

STEPS = 1000
SEEDS = range(3)
TROUBLES = {
    "clean": lambda rng: ({}, []),
    "2% bad batches, scattered": lambda rng: ({}, rng.sample(range(STEPS), STEPS // 50)),
    "40 corrupt batches in a row": lambda rng: ({}, range(start := rng.randrange(300, 600), start + 40)),
    "one wrecking update": lambda rng: ({"lr_glitches": {rng.randrange(300, 600): 1e13}}, []),
    "one wrecking update that leaves the loss finite": lambda rng: (
        {"lr_glitches": {rng.randrange(300, 600): 1e4}},
        [],
    ),
    "learning rate 100 times too high": lambda rng: ({"lr": 0.4}, []),
    "learning rate 100,000 times too high": lambda rng: ({"lr": 400.0}, []),
}
METHODS = {
    "no guard": list,
    "plain skipping": lambda: [peers.IsfiniteLoop()],
    "`arc-training`": lambda: [peers.arc()],
    "guard": lambda: [NanGuardCallback()],
    "guard, tuned": lambda: [NanGuardCallback(rollback_on_spike=True, snapshot_every_n_steps=25)],
}


class Progress(pl.Callback):
    """Counts the updates that led to the present weights, whatever skips or rolls back. It knows a state by a bias."""

    def __init__(self):
        self.updates, self._known = 0, {}

    def _state(self, module):
        return module.head.bias.detach().cpu().numpy().tobytes() if module.head.bias.isfinite().all() else None

    def on_train_start(self, trainer, module):
        self._known = {self._state(module): 0, None: 0}

    def on_train_batch_end(self, trainer, module, *args):
        self.updates = self._known.setdefault(self._state(module), self.updates + 1)


def train(trouble, method, seed, device):
    options, bad = TROUBLES[trouble](random.Random(seed))
    torch.manual_seed(seed)
    model, batches = CharModel(STEPS, **options), list(text_batches(STEPS, seed))
    for index in bad:
        batches[index]["mask"][index % 8] = math.nan
    progress, halted = Progress(), False
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            common.make_trainer(device, *METHODS[method](), progress).fit(model, iter(batches))
    except RuntimeError:
        halted = True
    return held_out_loss(model.cpu()), STEPS - progress.updates, halted


def main():
    device = common.start(__doc__).device
    clean = statistics.mean(train("clean", "no guard", seed, device)[0] for seed in SEEDS)
    print(f"The clean run's held-out loss is {clean:.3f}. Cells: the mean held-out loss, and steps lost of {STEPS}.\n")

    def cell(trouble, method):
        losses, lost, halts = zip(*(train(trouble, method, seed, device) for seed in SEEDS), strict=True)
        loss = sum(losses) / len(losses)
        if not math.isfinite(loss):
            return f"NaN in {sum(not math.isfinite(each) for each in losses)} of {len(losses)}"
        excess = f"{loss:.3f} ({loss / clean - 1:+.1%})" if loss < 10 * clean else f"{loss:.2g}"
        return f"{excess}, {statistics.mean(lost):.0f} lost" + (f", {sum(halts)} halted" if any(halts) else "")

    troubles = list(TROUBLES)[1:]
    common.table(["trouble", *METHODS], ([name, *(cell(name, method) for method in METHODS)] for name in troubles))


if __name__ == "__main__":
    main()
