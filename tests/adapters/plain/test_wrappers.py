"""`NanGuard` on what Fabric and Accelerate have wrapped, against their own loops."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch.utils.data import DataLoader

from lightning_nanguard import NanGuard, explain, scan
from tests.adapters.plain.loops import Net
from tests.adapters.plain.test_guard import table
from tests.helpers import adam, assert_identical, decaying, is_finite, make_batches, one_line


def under_fabric(net, data, half):
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if half == "fp16" else None
    plugin = MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cpu", scaler)
    fabric = Fabric(accelerator="cpu", plugins=plugin)
    model, optimizer = fabric.setup(net, adam(net.parameters()))
    return model, optimizer, decaying(optimizer), fabric.setup_dataloaders(data), fabric.backward


def under_accelerate(net, data, half):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    if half == "fp16":  # It has no fp16 on a CPU, but steps any scaler that it has.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256)
    optimizer = adam(net.parameters())
    return *accelerator.prepare(net, optimizer, decaying(optimizer), data), accelerator.backward


def mse(model):
    return lambda x, y, gate: (model(x, gate) - y).square().mean()


@pytest.mark.parametrize("half", ["bf16", "fp16"])
@pytest.mark.parametrize("prepare", [under_fabric, under_accelerate])
def test_a_bad_sample_is_named_and_all_else_is_as_without_the_guard(prepare, half):
    data = table({5: "forward"})
    model, optimizer, scheduler, loader, backward = prepare(plain := Net(), DataLoader(data, 6), half)
    for index, batch in enumerate(loader):
        if index != 5:
            backward(mse(model)(*batch))
            optimizer.step(), scheduler.step(), optimizer.zero_grad()

    model, optimizer, scheduler, loader, backward = prepare(net := Net(), DataLoader(data, 6), half)
    with NanGuard(model, optimizer, scheduler=scheduler) as guard:
        for batch in guard.follow(loader):
            backward(guard.loss(mse(model), *batch))
            guard.step()
        assert_identical(net.state_dict(), plain.state_dict())
        net.net[0].weight.data.fill_(torch.nan)
    fault, rollback = guard.incidents
    assert (fault.samples, fault.cause.module, rollback.action) == ((32,), "gate", "rollback")
    assert "In fp32 the step fails too" in one_line(fault)
    assert is_finite(net.state_dict())
    (found,) = scan(model, loader, loss_fn=lambda batch: mse(model)(*batch))
    assert found.samples == (32,)


def test_an_overflow_within_fabrics_own_autocast_is_put_down_to_the_precision():
    (net := Net()).net[0].weight.data.mul_(1e3)
    model, (x, y, gate) = under_fabric(net, DataLoader([0]), "fp16")[0], make_batches(1)[0]
    cause = explain(mse(model), model, 1e3 * x, y, gate)
    assert "the precision is to blame" in one_line(cause)
    assert cause.fp32_modules
    assert "torch.autocast(" in cause.advice
    assert not any(word in str(cause) for word in ("KeepInFloat32", "precision=", "callbacks"))


def test_accelerates_accumulation():
    accelerate, states = pytest.importorskip("accelerate"), []
    for is_guarded in (False, True):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer = accelerator.prepare(net := Net(), adam(net.parameters()))
        with NanGuard(model, optimizer) as guard:
            for batch in make_batches(12):
                with accelerator.accumulate(model):
                    accelerator.backward(guard.loss(mse(model), *batch) if is_guarded else mse(model)(*batch))
                    guard.step() if is_guarded else (optimizer.step(), optimizer.zero_grad())
        states.append(net.state_dict())
    assert_identical(*states)
    assert guard.stats.steps == 4
