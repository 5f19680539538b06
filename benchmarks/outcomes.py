"""How much of a run's value each method keeps, on whole runs that go wrong in everyday ways.

A run is a file `runs/<kind>_<name>.py` whose `build(fixed)` gives a `kit.Run`. `fixed=True` is the reference: the run
as its owner would have mended it. Unguarded, a `nan` run ends in NaN, a `finite` one ends finite and ruined, and a
`fine` one ends well however it looks on the way. The `long` ones test the lifting of a cut learning rate.

The score is (untrained - final) / (untrained - reference) in the held-out loss, clipped to [0, 1], as the median over
the seeds. NaN or an exception scores 0, and a halt scores the weights that it left.
"""

import contextlib
import io
import math
import runpy
import statistics
from collections import defaultdict
from pathlib import Path

import lightning.pytorch as pl
import torch

from benchmarks import common, peers
from lightning_nanguard import NanGuardCallback, TrainingHaltedError

RUNS = Path(__file__).parent / "runs"
KINDS = ("nan", "finite", "fine", "long")
METHODS = {
    "plain": list,
    "skip": lambda: [peers.IsfiniteLoop()],
    "arc": lambda: [peers.arc()],
    "guard": lambda: [NanGuardCallback()],
    "spikes": lambda: [NanGuardCallback(rollback_on_spike=True)],
    "never-lifted": lambda: [NanGuardCallback(rollback_reset_steps=10**9)],
}


def held_out(run):
    if not all(weight.isfinite().all() for weight in run.module.parameters()):
        return math.nan
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        loss = float(run.held_out(run.module.eval()))
    run.module.train()
    return loss


def train(path, seed, callbacks, fixed=False, **options):
    """The held-out loss before and after."""
    build = runpy.run_path(str(path))["build"]
    pl.seed_everything(seed, verbose=False)
    run = build(fixed)
    untrained = held_out(run)
    trainer = common.make_trainer("cpu", *callbacks, **{"max_epochs": -1} | run.trainer | options)
    try:
        with contextlib.suppress(TrainingHaltedError), contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(run.module, run.loader)
    except Exception:
        return untrained, math.nan
    return untrained, held_out(run)


def score(reference, final):
    untrained, best = reference
    kept = (untrained - final) / (untrained - best)
    return 0.0 if math.isnan(kept) else min(max(kept, 0.0), 1.0)


def main():
    args = common.start(
        __doc__,
        only={"default": "", "help": "only the runs whose name holds this"},
        methods={"nargs": "+", "choices": list(METHODS), "default": ["plain", "skip", "arc", "guard", "spikes"]},
        seeds={"type": int, "default": 3},
    )
    paths = [path for kind in KINDS for path in sorted(RUNS.glob(f"{kind}_*.py")) if args.only in path.stem]
    by_kind = defaultdict(list)

    def rows():
        for path in paths:
            references = dict(enumerate(train(path, seed, [], fixed=True) for seed in range(args.seeds)))
            scores = [
                statistics.median(
                    score(each, train(path, seed, METHODS[name]())[1]) for seed, each in references.items()
                )
                for name in args.methods
            ]
            by_kind[path.stem.partition("_")[0]].append(scores)
            yield [path.stem, *(f"{each:.2f}" for each in scores)]
        for kind, scores in by_kind.items():
            yield [f"**mean of {kind}**", *(f"{statistics.mean(each):.2f}" for each in zip(*scores, strict=True))]

    common.table(["run", *args.methods], rows())


if __name__ == "__main__":
    main()
