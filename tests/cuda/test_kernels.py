"""cuDNN, fused attention, Triton, generated kernels and CUDA graphs. A CPU runs its own kernels in their place."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
    BAD_ROW,
    History,
    Model,
    Sabotage,
    adam,
    assert_identical,
    fit,
    guarded,
    line_of,
    make_batches,
    training_state,
    without,
)


class Attention(nn.Module):
    """Over five positions, so that the kernels pad their log-sum-exp."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.spread = backend, nn.Linear(8, 3 * 5 * 64)

    def forward(self, x):
        query, key, value = self.spread(x).view(-1, 3, 1, 5, 64).unbind(1)
        with sdpa_kernel(self.backend if x.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True).mean((1, 2))[:, :8]


class Recurrent(nn.Module):
    def __init__(self, kind, dropout=0.0):
        super().__init__()
        self.rnn = kind(2, 8, num_layers=2, batch_first=True, dropout=dropout)

    def forward(self, x):
        return self.rnn(x.view(-1, 4, 2))[0][:, -1]


def convolution():
    return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Flatten())


def holding(layer, **options):
    model = Model(adam, **options)
    model.net[1] = layer()
    return model


def compiled(mode):
    torch.compiler.reset()
    model = Model(adam, batch_norm=True)
    options = {"mode": mode} if torch.cuda.is_available() else {"backend": "aot_eager"}
    model.net.compile(**options)
    model.gate.compile(**options)
    return model


def capturable(parameters):
    device = (weights := list(parameters))[0].device
    return adam(weights, capturable=device.type == "cuda", lr=torch.tensor(0.01, device=device))


MODELS = {
    "flash attention": lambda: holding(partial(Attention, SDPBackend.FLASH_ATTENTION)),
    "efficient attention": lambda: holding(partial(Attention, SDPBackend.EFFICIENT_ATTENTION)),
    "cuDNN attention": lambda: holding(partial(Attention, SDPBackend.CUDNN_ATTENTION)),
    "LSTM": lambda: holding(partial(Recurrent, nn.LSTM)),
    "GRU": lambda: holding(partial(Recurrent, nn.GRU)),
    "convolution": lambda: holding(convolution),
    "capturable Adam": lambda: Model(capturable),
    "fused Adam": lambda: Model(partial(adam, fused=True)),
    "inductor": partial(compiled, "default"),
    "CUDA graphs": partial(compiled, "reduce-overhead"),
}


@pytest.mark.parametrize("name", MODELS)
def test_skip_diagnose_and_roll_back(any_device, name):
    options = any_device.options("bf16-mixed" if "attention" in name else "32-true")
    faults = {4: "forward", 6: "backward", 7: "input"}
    made, guard = make_batches(12, faults), NanGuardCallback()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = training_state(fit(MODELS[name](), without(made, faults), **options))
        assert_identical(training_state(fit(MODELS[name](), made, guard, **options)), expected)
    assert [(each.cause.op, each.cause.line, each.cause.rows) for each in guard.incidents] == [
        ("log", line_of("forward culprit"), (BAD_ROW,)),
        ("sqrt", line_of("backward culprit"), (BAD_ROW,)),
        (None, None, (BAD_ROW,)),
    ], "\n".join(map(str, guard.incidents))

    history, guard = History(), NanGuardCallback(snapshot_every_n_steps=5)
    fit(MODELS[name](), make_batches(22), guard, Sabotage([17]), history, **options)
    assert_identical(history.states[19]["model"], history.states[15]["model"])
    assert_identical(*(history.states[step]["optimizers"][0]["state"] for step in (19, 15)))


def test_a_healthy_run_with_the_dropout_of_a_cudnn_rnn_is_untouched(any_device):
    """A scale that grows 16-fold overflows several times in a row, which would be replayed."""

    def run(*callbacks):
        model = holding(partial(Recurrent, nn.LSTM, dropout=0.5))
        scaler = torch.amp.GradScaler(any_device.name, init_scale=2.0**12, growth_factor=16, growth_interval=3)
        plugin = MixedPrecision("16-mixed", any_device.name, scaler)
        fit(model, make_batches(30), *callbacks, plugins=[plugin], **any_device.options())
        return model.state_dict()

    assert_identical(run(NanGuardCallback(snapshot_every_n_steps=5)), run())


@pytest.mark.cuda
@pytest.mark.parametrize(("shift", "phase"), [(-0.5, "forward"), (0.0, "backward")])
def test_a_triton_kernel_is_blamed(device, shift, phase):
    from tests.cuda.triton_root import Root

    class Fused(nn.Module):
        def forward(self, out, gate):
            return 2 * Root.apply(gate[:, :1] * (out.square() + 1) + shift)

    model = Model()
    model.gate = Fused()
    cause = guarded(model, make_batches(2, {1: "forward"}), **device.options()).incidents[0].cause
    assert (cause.phase, cause.op, cause.module, cause.rows) == (phase, "Root", "gate", (BAD_ROW,))


def test_each_micro_batch_keeps_its_loss_under_cuda_graphs(any_device):
    made, guard = make_batches(12, {8: "forward"}), NanGuardCallback()
    fit(compiled("reduce-overhead"), made, guard, accumulate_grad_batches=2, **any_device.options())
    assert [each.total_batch_idx for each in guard.incidents] == [8]
