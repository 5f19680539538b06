"""What the guard saves: the demo's model through several kinds of trouble, in fp32."""

import contextlib
import io
import math
import random
import statistics
import time

import lightning.pytorch as pl
import torch

from benchmarks import common, peers
from lightning_nanguard import NanGuardCallback
from lightning_nanguard.demo.model import CharModel, Documents, held_out_loss, text_batches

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
SAMPLE_EPOCHS, SAMPLE_BATCHES, SAMPLE_BATCH_SIZE = 4, 100, 128
SAMPLE_METHODS = {
    "no guard": list,
    "plain skipping": lambda: [peers.IsfiniteLoop()],
    "guard": lambda: [NanGuardCallback()],
    'guard, `"replace"`': lambda: [NanGuardCallback(on_bad_samples="replace")],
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


class Cost(pl.Callback):
    """The CPU time of each epoch, and how often the step was called in it, replays included."""

    def __init__(self):
        self.seconds, self.calls = [], []

    def on_train_start(self, trainer, module):
        module.register_forward_pre_hook(self._count)

    def _count(self, *args):
        self.calls[-1] += 1

    def on_train_epoch_start(self, trainer, module):
        self._began = time.process_time()
        self.calls.append(0)

    def on_train_epoch_end(self, trainer, module):
        self.seconds.append(time.process_time() - self._began)


def fit(model, data, callbacks, device, **options):
    """Return the held-out loss, the steps lost, and whether the run halted."""
    progress, halted = Progress(), False
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            common.make_trainer(device, *callbacks, progress, **options).fit(model, data)
    except RuntimeError:
        halted = True
    return held_out_loss(model.cpu()), model.steps - progress.updates, halted


def train(trouble, method, seed, device):
    options, bad = TROUBLES[trouble](random.Random(seed))
    torch.manual_seed(seed)
    model, batches = CharModel(STEPS, **options), list(text_batches(STEPS, seed))
    for index in bad:
        batches[index]["mask"][index % 8] = math.nan
    return fit(model, iter(batches), METHODS[method](), device)


def train_on_samples(share, callbacks, seed, device):
    """`share` of the documents are empty. They are finite, so only a replay can show their guilt."""
    documents = Documents(SAMPLE_BATCHES * SAMPLE_BATCH_SIZE, seed)
    documents.empty.update(random.Random(seed).sample(range(len(documents)), round(share * len(documents))))
    torch.manual_seed(seed)
    model, data = CharModel(SAMPLE_EPOCHS * SAMPLE_BATCHES), documents.shuffled(SAMPLE_BATCH_SIZE, seed)
    return fit(model, data, callbacks, device, max_epochs=SAMPLE_EPOCHS)


def cell(runs, clean):
    losses, lost, halts = zip(*runs, strict=True)
    loss = sum(losses) / len(losses)
    if not math.isfinite(loss):
        return f"NaN in {sum(not math.isfinite(each) for each in losses)} of {len(losses)}"
    excess = f"{loss:.3f} ({loss / clean - 1:+.1%})" if loss < 10 * clean else f"{loss:.2g}"
    return f"{excess}, {statistics.mean(lost):.0f} lost" + (f", {sum(halts)} halted" if any(halts) else "")


def bad_steps(device):
    clean = statistics.mean(train("clean", "no guard", seed, device)[0] for seed in SEEDS)
    print(f"The clean run's held-out loss is {clean:.3f}. Cells: the mean held-out loss, and steps lost of {STEPS}.\n")

    def row(trouble):
        return [trouble, *(cell([train(trouble, name, seed, device) for seed in SEEDS], clean) for name in METHODS)]

    common.table(["trouble", *METHODS], map(row, list(TROUBLES)[1:]))


def bad_samples(device):
    usual = Cost()
    clean = statistics.mean(train_on_samples(0, [usual], seed, device)[0] for seed in SEEDS)
    print(f"In {SAMPLE_EPOCHS} shuffled epochs of {SAMPLE_BATCHES} steps, the clean run reaches {clean:.3f}.\n")
    cells = []
    for method in SAMPLE_METHODS.values():
        cost, callbacks = Cost(), [method() for _ in SEEDS]
        cells.append(cell([train_on_samples(0.02, [*callbacks[seed], cost], seed, device) for seed in SEEDS], clean))
    common.table(["trouble", *SAMPLE_METHODS], [[f"2% bad samples in batches of {SAMPLE_BATCH_SIZE}", *cells]])

    retried = sum(guard.stats.faults for (guard,) in callbacks)  # Of the last method.
    step, epochs = statistics.mean(usual.seconds) / SAMPLE_BATCHES, range(len(cost.seconds))
    first, later = cost.seconds[::SAMPLE_EPOCHS], [cost.seconds[at] for at in epochs if at % SAMPLE_EPOCHS]
    calls, steps = sum(cost.calls) - sum(usual.calls), sum(first) / step - len(first) * SAMPLE_BATCHES
    print(
        f"Each of the {retried} steps that were taken again cost {calls / retried:.1f} more calls of the model, and the"
        f" CPU time of {steps / retried:.1f} more steps. A later epoch takes"
        f" {statistics.mean(later) / statistics.mean(usual.seconds):.2f} times as long as a clean one."
    )


def main():
    tables = {"steps": bad_steps, "samples": bad_samples}
    args = common.start(__doc__, only={"choices": list(tables)})
    for name in [args.only] if args.only else tables:
        tables[name](args.device)


if __name__ == "__main__":
    main()
