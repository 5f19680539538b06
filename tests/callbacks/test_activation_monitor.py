import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanguard import ActivationMonitor, NanGuardCallback
from tests.helpers import Model, fit, make_batches, ours, sgd


class Constant(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self):
        return {"out": self.values.half(), "mask": torch.full((2,), -math.inf)}


class Showing(Model):
    def __init__(self, *values):
        super().__init__(lambda weights: sgd(weights, lr=0))
        self.shown = Constant(*values)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.shown()["out"][:2].float() * 1e-6).sum()


def row(monitor, name):
    return next(line.split()[1:] for line in monitor.table().splitlines() if line.startswith(f"{name} "))


def test_the_table_gives_magnitude_fractions_and_headroom():
    monitor = ActivationMonitor()
    assert monitor.table() == "No layer values have been sampled yet."
    fit(Showing(-2047.0, 1e-6, 0.0, 1e6), make_batches(1), monitor)
    assert row(monitor, "shown") == ["fp16", "2,047", "25%", "25%", "32x", "1.01e-06", "0%", "50%", "6.46e+10x"]
    assert [line.split()[0] for line in str(monitor).splitlines()[2:]] == [
        *["net", "net.0", "net.1", "net.2", "net.3", "net.4", "gate", "shown"]
    ]


def test_hooks_are_attached_only_for_a_sample():
    def count_hooks(trainer, module, *args):
        hooked.append(sum(len(part._forward_hooks) for part in module.modules()) > 0)

    hooked, monitor, model = [], ActivationMonitor(every_n_steps=2), Model()
    fit(model, make_batches(10), monitor, LambdaCallback(on_before_backward=count_hooks), accumulate_grad_batches=2)
    assert hooked == [True, False, False, False] * 2 + [True, False]
    assert monitor.table().startswith("Layer values at step 4")


@pytest.mark.parametrize(("value", "warnings"), [(16000.0, 0), (16400.0, 1)])
def test_it_warns_once_within_four_times_of_the_limit(value, warnings, recwarn):
    fit(Showing(value, 1.0), make_batches(4), ActivationMonitor(every_n_steps=1))
    assert ["`shown` (16,400) is within 4x" in text for text in ours(recwarn)] == [True] * warnings


def test_a_replay_does_not_enter_the_sample():
    def table(diagnose):
        monitor = ActivationMonitor()
        fit(
            Model(),
            make_batches(1, {0: "backward"}),
            NanGuardCallback(diagnose=diagnose),
            monitor,
            precision="bf16-mixed",
        )
        return monitor.table()

    assert table(True) == table(False)


def test_after_a_halt_the_hooks_are_gone_and_the_sample_is_there():
    model, monitor = Model(), ActivationMonitor()
    with pytest.raises(RuntimeError, match="Training halted"):
        fit(model, make_batches(1, {0: "forward"}), NanGuardCallback(action="halt", patience=1), monitor)
    assert not any(part._forward_hooks for part in model.modules())
    assert row(monitor, "gate")[2] == "16.7%"


@pytest.mark.parametrize("value", [0, 1.5, True])
def test_a_bad_interval_is_refused(value):
    with pytest.raises(ValueError, match="`every_n_steps`"):
        ActivationMonitor(every_n_steps=value)
