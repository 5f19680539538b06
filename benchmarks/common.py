"""The workloads, and what the benchmarks share."""

import argparse
import itertools
import logging
import platform
import tempfile
import time
import warnings
from functools import partial

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import TensorDataset

from lightning_nanguard.demo.model import CharModel, text_batches
from lightning_nanguard.recovery.copies import FrozenWeights
from lightning_nanguard.recovery.snapshot import Snapshot
from lightning_nanguard.runtime.attributes import Attributes

SCRATCH = tempfile.TemporaryDirectory()


def start(description, **more):
    """Parse the command line, silence everything but the tables, and say what they are measured on."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1)
    for name, options in more.items():
        parser.add_argument(f"--{name}", **options)
    args = parser.parse_args()
    quiet()
    torch.set_num_threads(args.threads)
    where = torch.cuda.get_device_name() if args.device == "cuda" else f"{platform.machine()} CPU"
    print(f"\n{where}, {args.threads} thread(s), torch {torch.__version__}, Lightning {pl.__version__}\n", flush=True)
    return args


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


def table(headings, rows):
    for cells in itertools.chain([headings, ["---"] * len(headings)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
    print(flush=True)


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def fastest(function, repeats):
    """The shortest of some calls, in seconds, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = now()
        function()
        times.append(now() - began)
    return min(times[1:])


def make_trainer(device, *callbacks, **options):
    """A Trainer that logs to TensorBoard, with no progress bar or checkpoints to dilute the comparison."""
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    return pl.Trainer(
        accelerator=device,
        devices=1,
        callbacks=list(callbacks),
        logger=TensorBoardLogger(folder),
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1} | options,
    )


def as_dataset(batches):
    """The batches' samples, and how many make a batch."""
    if isinstance(first := batches[0], dict):
        rows = range(len(next(iter(first.values()))))
        return [{key: field[row] for key, field in batch.items()} for batch in batches for row in rows], len(rows)
    if isinstance(first, torch.Tensor):
        return torch.cat(batches), len(batches[0])
    return TensorDataset(*map(torch.cat, zip(*batches, strict=True))), len(batches[0][0])


def snapshot_taker(loop):
    """A function that takes a snapshot into the same storage each time."""
    return partial(Snapshot(loop, Attributes(loop.state)).take, FrozenWeights())


class TinyMlp(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Gpt2(pl.LightningModule):
    def __init__(self, fused=False, compiled=False):
        import transformers

        super().__init__()
        self.gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
        self.fused = fused
        if compiled:
            self.gpt.compile()

    def training_step(self, tokens, batch_idx):
        loss = self.gpt(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=self.fused)


def tiny_mlp():
    torch.manual_seed(0)
    return TinyMlp(), [(torch.randn(32, 32), torch.randint(10, (32,))) for _ in range(100)]


def transformer(**options):
    """3.2M parameters, on 8 x 64 tokens."""
    torch.manual_seed(0)
    model = CharModel(1000, width=256, layers=4, context=64, lr=3e-4)
    return model, list(text_batches(100, seed=0, context=64, **options))


def gpt2(rows=8, tokens=128, **options):
    torch.manual_seed(0)
    return Gpt2(**options), [torch.randint(50257, (rows, tokens)) for _ in range(10)]
