"""A small model whose data says where it goes wrong, and ways to train it and to compare the outcomes."""

import copy
import inspect
import math
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from lightning_nanguard.runtime import containers

ROOT = Path(__file__).parent.parent
BAD_ROW = 2
PRECISIONS = ["32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"]


def make_batches(count, faults=None, seed=0):
    """Batches of (x, y, gate). `faults` maps an index to "input", "forward" (log of 0) or "backward" (root of 0)."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for index in range(count):
        x, gate = torch.randn(6, 4, generator=generator), torch.ones(6, 2)
        y = x[:, :1] - 0.5 * x[:, 1:2]
        match (faults or {}).get(index):
            case "input":
                x[BAD_ROW, 1] = math.nan
            case "forward":
                gate[BAD_ROW, 0] = 0
            case "backward":
                gate[BAD_ROW, 1] = 0
        made.append((x, y, gate))
    return made


def without(made, indices):
    return [batch for index, batch in enumerate(made) if index not in indices]


def loader(made):
    return DataLoader(made, batch_size=None)


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, **{"lr": 0.02, "momentum": 0.9} | options)


def adam(parameters, **options):
    return torch.optim.AdamW(parameters, **{"lr": 0.01, "eps": 1e-3} | options)


def decaying(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)


class Gate(nn.Module):
    def forward(self, out, gate):
        shift = gate[:, :1].log()  # forward culprit
        root = (gate[:, 1:] * (out.square() + 1)).sqrt()  # backward culprit
        return out + shift + 0.1 * root


class Model(pl.LightningModule):
    def __init__(self, optimizer=sgd, scheduler=None, batch_norm=False, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))
        self.gate = Gate()

    def loss(self, batch):
        x, y, gate = batch
        return F.mse_loss(self.gate(self.net(x), gate), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.make_scheduler(optimizer), "interval": "step"}]


class Manual(Model):
    """Two optimizers, as in a GAN, which both step in every batch."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False
        self.critic = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        with self.toggled(first):
            first.zero_grad()
            self.manual_backward(self.loss(batch))
            first.step()
        second.zero_grad()
        self.manual_backward(F.mse_loss(self.critic(batch[0]), batch[1]))
        second.step()
        if self.make_scheduler is not None:
            self.lr_schedulers().step()

    def toggled(self, optimizer):
        return optimizer.toggle_model()

    def configure_optimizers(self):
        optimizers = [self.make_optimizer(part.parameters()) for part in (self.net, self.critic)]
        return optimizers, [self.make_scheduler(optimizers[0])] if self.make_scheduler else []


class Sabotage(pl.Callback):
    """Sets a weight at the end of some batches. 1e30 is finite, but breaks every forward pass from then on."""

    def __init__(self, at, value=math.nan):
        self.at, self.value = at, value

    def on_train_batch_end(self, trainer, pl_module, *args):
        if trainer.fit_loop.total_batch_idx in self.at:
            weight = pl_module.net[-1].weight
            getattr(weight, "_local_tensor", weight).data.fill_(self.value)


class History(pl.Callback):
    """The training state as each batch begins."""

    def __init__(self):
        self.states = []

    def on_train_batch_start(self, trainer, *args):
        self.states.append(training_state(trainer))


def amp(init_scale=256.0, **options):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=init_scale, **options))


def make_trainer(*callbacks, precision="32-true", namespace=pl, **options):
    if "plugins" not in options:
        on_cpu = options.get("accelerator", "cpu") == "cpu"
        options |= {"plugins": [amp()]} if precision == "16-mixed" and on_cpu else {"precision": precision}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    usual = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "logger": False, "num_sanity_val_steps": 0}
    if any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks):
        quiet["enable_checkpointing"] = True
    return namespace.Trainer(callbacks=list(callbacks), **quiet | usual | options)


def fit(model, made, *callbacks, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, loader(made), ckpt_path=ckpt_path)
    return trainer


def guarded(model, made, *callbacks, guard=None, **options):
    """Train with a guard built from the keywords in `guard`, and return it."""
    callback = NanGuardCallback(**guard or {})
    fit(model, made, *callbacks, callback, **options)
    return callback


def reproduced(model, made, guard=None, **options):
    """The incidents of a run that saves a reproduction in the first one's folder."""
    return guarded(model, made, guard={"save_reproductions": 1} | (guard or {}), **options).incidents


def training_state(trainer):
    return copy.deepcopy(
        {
            "model": dict(trainer.lightning_module.state_dict()),
            "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "schedulers": [(config.scheduler.last_epoch, config.frequency) for config in trainer.lr_scheduler_configs],
            "scaler": trainer.precision_plugin.state_dict(),
        }
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def is_finite(value):
    return all(tensor.isfinite().all() for tensor in containers.tensors_in(value))


def line_of(marker, source=Gate):
    """The number of the line in `source` that ends with the comment `marker`."""
    lines, first = inspect.getsourcelines(source)
    return first + next(index for index, line in enumerate(lines) if line.rstrip().endswith(f"# {marker}"))


def read_scalars(log_dir):
    """Every scalar in an event file, as {tag: {step: value}}."""
    events = EventAccumulator(str(log_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def ours(recorded):
    """The texts of the guard's warnings among those that pytest recorded."""
    return [str(warning.message) for warning in recorded if str(warning.message).startswith("NanGuard")]


def untouched(batch):
    return batch


def fit_as_is(model, made, *callbacks, **options):
    """As `fit`, but the loader does not rebuild the batches' containers."""
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, DataLoader(made, batch_size=None, collate_fn=untouched))
    return trainer


def halted(model, made, *callbacks, **options):
    with pytest.raises(TrainingHaltedError) as raised:
        guarded(model, made, *callbacks, **options)
    return raised.value


def at_batch(index, action, hook="on_train_batch_end"):
    """A callback that calls `action(trainer)` in one hook of one batch, counted over the whole run."""

    def call(trainer, *args):
        if trainer.fit_loop.total_batch_idx == index:
            action(trainer)

    return pl.callbacks.LambdaCallback(**{hook: call})


@torch.no_grad()
def held_out_loss(model):
    """The loss of a `Model` on clean batches that it has not seen, or Inf if that is not finite."""
    model = copy.deepcopy(model).float().eval()
    loss = sum(Model.loss(model, batch).item() for batch in make_batches(8, seed=99)) / 8
    return loss if math.isfinite(loss) else math.inf


def rolled_back(guard, until):
    """The batches up to `until` whose updates the guard's last rollback undid."""
    return range(int(re.search(r"to step (\d+)", one_line(guard.incidents[-1]))[1]), until + 1)


def one_line(report):
    return " ".join(str(report).split())
