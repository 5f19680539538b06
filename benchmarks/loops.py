"""What the guard adds to a step in each kind of loop. The model is tiny, so nearly all of that is work in Python."""

import io
import statistics
import tempfile
from contextlib import ExitStack, redirect_stdout

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from benchmarks import common
from lightning_nanguard import NanGuard, NanGuardCallback, guard_trainer

STEPS, ROUNDS = 1000, 9


def workload(device):
    model, batches = common.tiny_mlp()
    dataset, size = common.as_dataset(batches * (STEPS // len(batches)))
    return model.to(device), DataLoader(dataset, size)


def lightning(device, guarded):
    common.make_trainer(device, *[NanGuardCallback()] * guarded).fit(*workload(device))


def plain(device, guarded, step_alone=False):
    model, loader = workload(device)
    optimizer = model.configure_optimizers()

    def loss(x, y):
        return F.cross_entropy(model.net(x.to(device)), y.to(device))

    with ExitStack() as stack:
        folder = tempfile.mkdtemp(dir=common.SCRATCH.name)
        guard = guarded and stack.enter_context(NanGuard(model.net, optimizer, log_dir=folder))
        for batch in guard.follow(loader) if guard and not step_alone else loader:
            (guard.loss(loss, *batch) if guard and not step_alone else loss(*batch)).backward()
            guard.step() if guard else (optimizer.step(), optimizer.zero_grad())


class WithLoss(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}


def hugging_face(device, guarded):
    import transformers as hf

    model, loader = workload(device)
    settings = {"per_device_train_batch_size": loader.batch_size, "num_train_epochs": 1, "logging_steps": 50}
    settings |= {"use_cpu": device == "cpu", "disable_tqdm": True, "report_to": ["tensorboard"], "save_strategy": "no"}
    arguments = hf.TrainingArguments(tempfile.mkdtemp(dir=common.SCRATCH.name), **settings)

    def collate(rows):
        return dict(zip(("x", "labels"), torch.utils.data.default_collate(rows), strict=True))

    trainer = hf.Trainer(WithLoss(model.net), arguments, collate, loader.dataset)
    if guarded:
        guard_trainer(trainer)
    with redirect_stdout(io.StringIO()):
        trainer.train()


LOOPS = {
    "Lightning's Trainer": lightning,
    "a plain loop": plain,
    "a plain loop with `guard.step()` alone": lambda device, guarded: plain(device, guarded, step_alone=True),
    "Hugging Face's Trainer": hugging_face,
}


def row(name, device):
    def per_step(guarded):
        began = common.now()
        LOOPS[name](device, guarded)
        return (common.now() - began) / STEPS * 1e3

    pairs = [(per_step(False), per_step(True)) for _ in range(ROUNDS + 1)][1:]
    added = statistics.median(guarded - unguarded for unguarded, guarded in pairs)
    return [name, f"{statistics.median(unguarded for unguarded, _ in pairs):.2f} ms", f"{added:+.2f} ms"]


if __name__ == "__main__":
    where = common.start(__doc__).device
    common.table(["loop", "unguarded step", "the guard adds"], (row(name, where) for name in LOOPS))
