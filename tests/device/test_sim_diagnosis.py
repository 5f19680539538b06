"""Kernels, host fields and optimizer state that only a device has."""

import math

import pytest
import torch
from torch import nn

from lightning_nanguard import replay
from tests.device import sim
from tests.helpers import BAD_ROW, Model, Sabotage, guarded, line_of, make_batches, reproduced


class Root(torch.autograd.Function):
    """Fills fresh tensors through their pointers, as Triton, flash-attn and Liger do."""

    @staticmethod
    def forward(context, x):
        out = torch.empty_like(x)  # first op
        with sim.pointers(x, out) as (source, target):
            torch.sqrt(source, out=target)
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context, gradient):
        out = torch.zeros_like(gradient)
        with sim.pointers(gradient, *context.saved_tensors, out) as (above, root, target):
            torch.div(above, 2 * root, out=target)
        return out


class RootInPlace(torch.autograd.Function):
    """Overwrites what it is given, or a contiguous copy of it, as Liger's rotary embedding and cross-entropy do."""

    @staticmethod
    def forward(context, x):
        flat = x.view(-1)  # first op
        with sim.pointers(flat) as (values,):
            values.sqrt_()
        context.save_for_backward(x)
        return x

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        with sim.pointers(gradient, *context.saved_tensors) as (above, root):
            above.div_(2 * root)
        return gradient


class Fused(nn.Module):
    def __init__(self, shift, kernel):
        super().__init__()
        self.shift, self.kernel = shift, kernel

    def forward(self, out, gate):
        return self.kernel.apply(gate[:, :1] * (out.square() + 1) + self.shift).view(-1, 1).mul(2)


@pytest.mark.parametrize(("shift", "phase"), [(-0.5, "forward"), (0.0, "backward")])
@pytest.mark.parametrize("kernel", [Root, RootInPlace])
def test_a_kernel_that_writes_past_the_dispatcher_is_blamed(shift, phase, kernel):
    model = Model()
    model.gate = Fused(shift, kernel)
    cause = guarded(model, make_batches(2, {1: "forward"}), **sim.options()).incidents[0].cause
    assert (cause.phase, cause.op, cause.module, cause.rows) == (phase, kernel.__name__, "gate", (BAD_ROW,))
    assert phase == "backward" or cause.line == line_of("first op", kernel)


@pytest.mark.parametrize("kernel", [Root, RootInPlace])
def test_one_that_only_passes_a_nan_on_is_not(kernel):
    model = Model()
    model.gate = Fused(0.0, kernel)
    assert guarded(model, make_batches(2, {1: "input"}), **sim.options()).incidents[0].cause.phase == "input"


@torch.library.custom_op("nanguard_tests::attention", mutates_args=())
def attention(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.clone(), x.new_full((32,), math.inf)


@torch.library.custom_op("nanguard_tests::attention_backward", mutates_args=())
def attention_backward(gradient: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
    return gradient * math.nan


attention.register_autograd(
    lambda context, gradient, unused: attention_backward(gradient, *context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def test_the_padding_of_attentions_log_sum_exp_is_no_origin():
    class Attends(Model):
        def loss(self, batch):
            return attention(self.net(batch[0]))[0].mean()

    cause = guarded(Attends(), make_batches(1), **sim.options()).incidents[0].cause
    assert (cause.phase, cause.op) == ("backward", "attention")
    assert "inf from" not in cause.evidence
    assert "-> NaN from" not in cause.evidence


class Packs(Model):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return [*(tensor.to(device) for tensor in batch), torch.arange(6)]

    def loss(self, batch):
        assert batch[3].is_cpu
        return super().loss(batch[:3])


@pytest.mark.parametrize("device", ["sim", "cpu"])
def test_replay_leaves_host_fields_on_the_host(device):
    (incident,) = reproduced(Packs(), make_batches(3, {1: "input"}), **sim.options())
    assert replay(incident.path, Packs().to(device)) == incident.cause


def test_a_step_from_the_cpu_is_replayed_on_the_device():
    (incident,) = reproduced(Model(), make_batches(3, {1: "backward"}))
    assert replay(incident.path, Model().to("sim")) == incident.cause


def test_a_rollback_restores_optimizer_state_in_place():
    class Paged(torch.optim.SGD):
        """bitsandbytes marks its paged state with an attribute, and refuses a tensor without it."""

        def step(self, closure=None):
            loss = super().step(closure)
            for weight in self.param_groups[0]["params"]:
                if "paged" not in self.state[weight]:
                    self.state[weight]["paged"] = torch.zeros(weight.shape)
                    self.state[weight]["paged"].is_paged = True
                assert self.state[weight]["paged"].is_paged
            return loss

    options = sim.options() | {"guard": {"snapshot_every_n_steps": 5}}
    assert guarded(Model(Paged), make_batches(22), Sabotage([17]), **options).stats.rollbacks == 1
