"""What the guard and its peers add to a training step.

The runs take turns of a few steps each, so that all of them meet the same noise.
"""

import io
import itertools
import statistics
import threading
import time
from contextlib import ExitStack, redirect_stdout
from functools import partial

import lightning.pytorch as pl
import torch
from torch.utils.data import BatchSampler, DataLoader

from benchmarks import common, peers
from lightning_nanguard import ActivationMonitor, NanGuardCallback
from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.adapters.lightning.loop import loop_of
from lightning_nanguard.measure.state_check import StateCheck
from lightning_nanguard.runtime.patching import Patch

HOOKS = ["on_train_batch_start", "on_before_backward", "on_after_backward", "on_train_batch_end"]


class Clock:
    """Adds up the time spent in some methods, less that in others which they call."""

    def __init__(self):
        self.total, self._running, self._since = 0.0, False, 0.0
        self.wrappers = ExitStack()

    def _switch(self, running):
        was, moment = self._running, time.perf_counter()
        self.total += was * (moment - self._since)
        self._running, self._since = running, moment
        return was

    def wrap(self, owner, names, running):
        def timed(original, *args, **kwargs):
            was = self._switch(running)
            try:
                return original(*args, **kwargs)
            finally:
                self._switch(was)

        for name in names:
            self.wrappers.enter_context(Patch(owner, name, timed))


def clocked(kind):
    class Clocked(kind):
        def on_train_start(self, trainer, module):
            self.clock = clock = Clock()
            stands_around = [
                (trainer.strategy, ["training_step", "backward"]),
                (trainer.precision_plugin, ["optimizer_step", internals.CLIP_GRADIENTS]),
            ]
            for owner, names in stands_around:
                clock.wrap(owner, names, running=False)
            super().on_train_start(trainer, module)
            for owner, names in (*stands_around, (self, HOOKS)):
                clock.wrap(owner, names, running=True)

        def on_train_end(self, trainer, module):
            """Time a snapshot as a long run takes them: a check of the state, then a copy into reused storage."""
            loop = loop_of(trainer)
            check, take = StateCheck(loop.state, loop.ranks, loop.console), common.snapshot_taker(loop)
            self.snapshot_time = common.fastest(lambda: (check.find(), take()), 2)

    return Clocked()


class BareRead(pl.Callback):
    """The least that any check of every gradient can cost."""

    def __init__(self):
        self.clock = Clock()
        self.clock.wrap(self, ["on_before_optimizer_step"], running=True)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad.sum()


CLOCKED = {"clocked": "time inside the guard", "bare read": "time of a bare `sum()` of each gradient"}
VARIANTS = {
    "no guard": list,
    "no guard again (control)": list,
    "an empty callback": lambda: [pl.Callback()],
    "guard": lambda: [NanGuardCallback()],
    "clocked": lambda: [clocked(NanGuardCallback)],
    "bare read": lambda: [BareRead()],
    "`ActivationMonitor(every_n_steps=1)`": lambda: [ActivationMonitor(every_n_steps=1)],
    "hand-written `isfinite().all()` loop": lambda: [peers.IsfiniteLoop()],
    "`arc-training`": lambda: [peers.arc()],
    "`DebugUnderflowOverflow`": lambda: [peers.HuggingFaceDebug()],
    "`detect_anomaly=True`": list,
}


class Run(threading.Thread):
    """A fit that waits for its turn before every `turn` batches. Only one runs at a time."""

    def __init__(self, name, workload, turn, turns, args, options):
        super().__init__(name=name, daemon=True)
        self.model, batches = workload()
        self.dataset, self.batch_size = common.as_dataset(batches)
        self.callbacks = VARIANTS[name]()
        self.trainer = common.make_trainer(args.device, *self.callbacks, **options)
        self.turn, self.turns, self.threads = turn, turns, args.threads
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.times, self.in_hooks = [], []

    def data(self):
        """The loader's batch sampler."""
        batches = itertools.cycle(list(BatchSampler(range(len(self.dataset)), self.batch_size, drop_last=True)))
        for _ in range(self.turns + 1):
            self.done.release()
            self.go.acquire()
            torch.set_anomaly_enabled("detect_anomaly" in self.name)  # All that the Trainer's flag does. It is global.
            clock = self.callbacks[0].clock if self.name in CLOCKED and self.times else Clock()
            began, hooks_began = common.now(), clock.total
            yield from itertools.islice(batches, self.turn)
            self.times.append(common.now() - began)
            self.in_hooks.append(clock.total - hooks_began)
        self.done.release()
        self.go.acquire()

    def run(self):
        torch.set_num_threads(self.threads)
        try:
            sampler = Sized(self.data(), self.turn * (self.turns + 1) + 1)
            self.trainer.fit(self.model, DataLoader(self.dataset, batch_sampler=sampler))
        finally:
            self.done.release()

    def take_turn(self):
        self.go.release()
        self.done.acquire()


class Sized:
    """With a length, Lightning fetches no batch ahead of its step."""

    def __init__(self, batches, length):
        self.batches, self.length = batches, length

    def __iter__(self):
        return self.batches

    def __len__(self):
        return self.length


def ratio(times, baseline, turn):
    """A long turn holds its share of snapshots and logging, so the median can shed the noisy ones."""
    if turn >= 100:
        return statistics.median(mine / theirs for mine, theirs in zip(times, baseline, strict=True))
    return sum(times) / sum(baseline)


def measure(workload, names, turn, turns, args, options=None):
    runs = {name: Run(name, workload, turn, turns, args, options or {}) for name in names}
    order = list(runs.values())
    for run in order:
        run.start()
        run.done.acquire()
    for round_ in range(turns + 2):  # The first warms up, and the last lets each fit end.
        for run in order[round_ % len(order) :] + order[: round_ % len(order)]:
            run.take_turn()
    torch.set_anomaly_enabled(False)

    plain, timed = runs["no guard"], runs.get("clocked")
    step = sum(plain.times[1:]) / (turn * turns)
    inside = {name: statistics.mean(runs[name].in_hooks[1:]) / turn for name in CLOCKED if name in runs}
    if turn * turns < 100:  # Too short to meet a snapshot.
        inside["clocked"] += timed.callbacks[0].snapshot_time / 100
    column = {"unguarded step": f"{step * 1e3:,.2f} ms"}
    column |= {CLOCKED[name]: f"{seconds * 1e3:.3f} ms, {seconds / step:.2%}" for name, seconds in inside.items()}
    runs.setdefault("guard", timed)
    ratios = {name: f"{ratio(run.times[1:], plain.times[1:], turn):.3f}" for name, run in runs.items()}
    return column | {name: ratio for name, ratio in ratios.items() if name not in ("no guard", *CLOCKED)}


def plans_for(args):
    """On a GPU the time inside the guard is mostly a wait for the step's own kernels, so only whole steps are timed."""
    few = ["no guard", "no guard again (control)"]
    if args.device == "cpu":
        return {
            "tiny MLP": ("mlp", common.tiny_mlp, VARIANTS, 200, 20, args),
            "3M transformer": ("transformer", common.transformer, VARIANTS, 2, 50, args),
            "GPT-2": ("gpt2", common.gpt2, [*few, "clocked"], 1, 4, args),
        }
    whole, gpt2 = [name for name in VARIANTS if name not in CLOCKED], partial(common.gpt2, tokens=1024)
    few, bf16 = [*few, "guard"], {"precision": "bf16-mixed"}
    return {
        "tiny MLP": ("mlp", common.tiny_mlp, whole, 100, 10, args),
        "3M transformer": ("transformer", common.transformer, whole, 100, 5, args),
        "GPT-2, 16-mixed": ("gpt2", gpt2, few, 100, 3, args, {"precision": "16-mixed"}),
        "GPT-2, bf16-mixed": ("gpt2", gpt2, few, 100, 3, args, bf16),
        "fused AdamW": ("gpt2", partial(gpt2, fused=True), few, 100, 3, args, bf16),
        "fused, compiled": ("gpt2", partial(gpt2, fused=True, compiled=True), few, 100, 3, args, bf16),
        "fused, 4 micro-batches": (
            "gpt2",
            partial(gpt2, fused=True),
            few,
            400,
            2,
            args,
            bf16 | {"accumulate_grad_batches": 4},
        ),
    }


def main():
    args = common.start(__doc__, only={"choices": ["mlp", "transformer", "gpt2"]})
    plans = plans_for(args)
    with redirect_stdout(io.StringIO()):  # One of the peers prints a summary.
        columns = {title: measure(*plan) for title, (key, *plan) in plans.items() if args.only in (None, key)}
    names = dict.fromkeys(name for column in columns.values() for name in column)
    common.table(["", *columns], [[name, *(column.get(name, "") for column in columns.values())] for name in names])


if __name__ == "__main__":
    main()
