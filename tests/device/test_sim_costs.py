"""The bounds on device memory and waits that `docs/setups.md` states."""

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanguard import ActivationMonitor, NanGuardCallback
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.calls import BadInput, Call
from lightning_nanguard.diagnosis.trace.origins import Origin, Taint
from lightning_nanguard.runtime import micro_batches, tensors
from tests.device import sim
from tests.device.sim import State
from tests.helpers import BAD_ROW, Manual, Model, fit, guarded, make_batches, ours

MB = 2**20


def peak_of(function, *args, **kwargs):
    gc.collect()
    State.peak = before = State.live
    function(*args, **kwargs)
    return State.peak - before


class Ballasted(Model):
    def loss(self, batch):
        return super().loss(batch[:3])


@pytest.mark.parametrize("bad", [1, 9])
def test_accumulated_batches_wait_on_the_host_and_can_still_be_replayed(bad, monkeypatch):
    monkeypatch.setattr(micro_batches, "DEVICE_BYTES", 3 * MB)
    ballast, guard = torch.zeros(6, MB // 24), NanGuardCallback()
    made = [(*batch, ballast) for batch in make_batches(32, {16 + bad: "backward"})]
    healthy = peak_of(fit, Ballasted(), made[:16], NanGuardCallback(), accumulate_grad_batches=16, **sim.options())
    assert healthy - peak_of(fit, Ballasted(), made[:16], accumulate_grad_batches=16, **sim.options()) < 3.1 * MB
    assert peak_of(fit, Ballasted(), made, guard, accumulate_grad_batches=16, **sim.options()) < 10 * MB
    (incident,) = guard.incidents
    assert (incident.total_batch_idx, incident.cause.op, incident.cause.rows) == (16 + bad, "sqrt", (BAD_ROW,))


def test_past_the_limit_on_the_host_a_fault_is_still_skipped(monkeypatch):
    monkeypatch.setattr(micro_batches, "DEVICE_BYTES", 0)
    monkeypatch.setattr(micro_batches, "HOST_BYTES", 500)
    guard = guarded(Model(), make_batches(8, {0: "forward"}), accumulate_grad_batches=8, **sim.options())
    assert (guard.stats.skipped_steps, guard.incidents[0].cause.phase) == (1, "unknown")


class Wide(Model):
    """One output takes 24 MB."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Upsample(scale_factor=MB // 4)

    def loss(self, batch):
        return super().loss(batch) + 0 * self.wide(batch[0][None]).amax()


def test_the_activation_monitor_takes_a_chunk_at_a_time():
    monitor, made = ActivationMonitor(), make_batches(1)
    assert peak_of(fit, Wide(), made, monitor, **sim.options()) - peak_of(fit, Wide(), made, **sim.options()) < 6 * MB
    on_cpu = ActivationMonitor()
    fit(Wide(), made, on_cpu)
    assert "wide" in monitor.table()
    assert monitor.table() == on_cpu.table()


@pytest.mark.unguarded
def test_the_activation_monitor_leaves_out_a_layer_that_there_is_no_memory_for(recwarn):
    State.capacity = State.live + 25 * MB
    assert fit(Wide(), make_batches(1), monitor := ActivationMonitor(), **sim.options()).global_step == 1
    assert ("wide" in monitor.table(), "net.0" in monitor.table()) == (False, True)
    assert len(ours(recwarn)) == 1


def match_with_inputs(tensor):
    found = values.contents(tensor)
    bad = BadInput(tensor, found, Taint(Origin("input", 0, "NaN"), nan=True))
    assert len(Call(torch.ops.aten.add.Tensor, {}, False, [bad, bad], None).suspects(tensor, found, nan=True)) == 2


@pytest.mark.parametrize(
    ("look", "bytes_each"),
    [
        (values.contents, 0),
        (values.peak, 0),
        (lambda tensor: values.describe_inputs("mm", {"self": tensor}, None, False), 0),
        (lambda tensor: tensors.find_nonfinite({"": tensor}), 0),
        (lambda tensor: tensors.checksums([tensor]), 0),
        (lambda tensor: values.first_bad(tensor, nan=True), 1),
        (lambda tensor: values.row_guesses(tensor, 8, None), 2),
        (match_with_inputs, 5),
    ],
)
def test_describing_a_tensor(look, bytes_each, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK", 2**15)
    tensor = torch.ones(64, 2**14, device="sim").T
    tensor[5, 3] = math.nan
    State.has_float64 = False
    assert peak_of(look, tensor) <= bytes_each * tensor.numel() + 16 * tensors.CHUNK


def test_a_device_without_float64():
    class Classifies(Model):
        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0]).expand(-1, 3), batch[1])

    State.has_float64 = False
    made = [(torch.randn(8, 4), torch.full((8,), label)) for label in (1, -100, 1)]
    cause = guarded(Classifies(), made, ActivationMonitor(), **sim.options()).incidents[0].cause
    assert cause.phase == "forward"
    assert "target [8] all -100" in cause.evidence


def waits_by_batch(model, count, *callbacks, **options):
    totals = []
    counter = LambdaCallback(on_train_batch_start=lambda *args: totals.append(State.waits.total()))
    fit(model, make_batches(count + 1), counter, *callbacks, **options)
    return torch.tensor(totals).diff()


@pytest.mark.parametrize(
    ("model", "accumulate", "expected"), [(Manual, 1, [2] * 12), (Model, 3, [0, 0, 1] * 4)], ids=["two", "accumulated"]
)
def test_one_wait_per_optimizer_step(model, accumulate, expected):
    plain, with_guard = (
        waits_by_batch(model(batch_norm=True), 18, *callbacks, accumulate_grad_batches=accumulate, **sim.options())
        for callbacks in ([], [NanGuardCallback()])
    )
    assert (with_guard - plain)[6:].tolist() == expected


@pytest.mark.parametrize("scale", [1.0, 2.0**40], ids=["a snapshot", "an overflow"])
def test_no_step_waits_once_per_parameter(scale):
    def waits(layers):
        model, guard = Model(), NanGuardCallback(diagnose=False, snapshot_every_n_steps=1)
        model.net = nn.Sequential(*[nn.Linear(4, 4).requires_grad_(n % 2 == 0) for n in range(layers)], nn.Linear(4, 1))
        found = waits_by_batch(model, 3, guard, **sim.options("16-mixed", init_scale=scale))
        assert guard.stats.overflows == (0 if scale == 1 else 4)
        return found[-1].item()

    assert waits(20) == waits(2) < 20
