"""The replay finds the op, module, line and rows, whatever else goes on in the step."""

import math
import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_nanguard import NanGuardCallback
from tests.helpers import BAD_ROW, Gate, Model, Sabotage, fit, guarded, line_of, make_batches, ours

Triple = namedtuple("Triple", "x y gate")


@dataclass(frozen=True, slots=True)
class Fields:
    x: torch.Tensor
    y: torch.Tensor
    gate: torch.Tensor


@dataclass
class OpenFields:
    x: torch.Tensor
    y: torch.Tensor
    gate: torch.Tensor


def encoding(**fields):
    return pytest.importorskip("transformers").BatchEncoding(fields)


CONTAINERS = {
    "namedtuple": (Triple, "batch.x"),
    "dict": (dict, "batch['x']"),
    "ordered dict": (OrderedDict, "batch['x']"),
    "dataclass": (OpenFields, "batch.x"),
    "frozen dataclass": (Fields, "batch.x"),
    "namespace": (SimpleNamespace, "batch.x"),
    "BatchEncoding": (encoding, "batch['x']"),
}


class Unpacking(Model):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return self.container(**dict(zip(Triple._fields, batch, strict=True)))

    def training_step(self, batch, batch_idx):
        return self.loss(
            [batch.pop(name) if hasattr(batch, "pop") else getattr(batch, name) for name in Triple._fields]
        )


class Step(Model):
    """Takes its loss from a function of (model, x, y, gate)."""

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def training_step(self, batch, batch_idx):
        return self.function(self, *batch)


def cause_of(model, fault="forward", **options):
    (incident,) = guarded(model, make_batches(4, {2: fault}), **options).incidents
    assert incident.total_batch_idx == 2
    return incident.cause


def assert_blames(cause, phase, op, source, marker="culprit", rows=(BAD_ROW,)):
    assert (cause.phase, cause.op, cause.line, cause.rows) == (phase, op, line_of(marker, source), rows), str(cause)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-true"])
@pytest.mark.parametrize(("phase", "op"), [("forward", "log"), ("backward", "sqrt")])
def test_op_module_line_and_row(phase, op, precision):
    cause = cause_of(Model(batch_norm=True, dropout=0.5), phase, precision=precision)
    assert_blames(cause, phase, op, Gate, f"{phase} culprit")
    assert (cause.module, cause.rank, cause.fp32_modules) == ("gate", 0, None)
    assert f"{op}(0) at [{BAD_ROW}, 0]" in cause.evidence
    assert ("In fp32: the step fails too" in cause.evidence) == (precision != "32-true")


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_field_and_rows_of_any_batch(name):
    model = Unpacking()
    model.container, field = CONTAINERS[name]
    cause = cause_of(model, "input")
    assert (cause.phase, cause.rows) == ("input", (BAD_ROW,))
    assert f"`{field}` holds NaN" in cause.evidence
    assert "(confirmed" in cause.evidence


DRAWS = {
    "torch": lambda model: torch.rand(()).item(),
    "python": lambda model: random.random(),
    "numpy": lambda model: np.random.rand(),
    "numpy normal": lambda model: np.random.randn() % 1,
    "generator": lambda model: torch.rand((), generator=model.generator).item(),
}


@pytest.mark.parametrize("source", DRAWS)
def test_random_draws_replay_exactly_and_are_not_used_up(source):
    def step(model, x, y, gate):
        draw = DRAWS[source](model)
        draws.append(draw)
        return model.loss((x, y, gate * (1 + draw)))

    runs = []
    for diagnose in (False, True):
        model, draws = Step(step), []
        model.generator = torch.Generator().manual_seed(1)
        random.seed(1)
        np.random.seed(1)
        guarded(model, make_batches(6, {3: "forward"}), guard={"diagnose": diagnose})
        runs.append(draws)
    assert len(runs[1]) > len(runs[0])
    assert runs[0][3] in runs[1][4:-2]
    assert runs[1][:4] + runs[1][-2:] == runs[0]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("phase", "op"), [("forward", "log"), ("backward", "sqrt")])
def test_activation_checkpointing(phase, op, reentrant):
    def step(model, x, y, gate):
        return F.mse_loss(checkpoint(model.gate, model.net(x), gate, use_reentrant=reentrant), y)

    cause = cause_of(Step(step), phase)
    assert_blames(cause, phase, op, Gate, f"{phase} culprit")
    assert cause.module == "gate"


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(root := value.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])


def test_a_custom_function_is_blamed_where_it_is_applied():
    def step(model, x, y, gate):
        squares = gate[:, 1:] * model.net(x).square()
        return Root.apply(squares).mean()  # culprit

    cause = cause_of(Step(step), "backward")
    assert_blames(cause, "backward", "Root", step)
    assert "return grad / (2 * ctx.saved_tensors[0])" in cause.evidence


def fused_attention(model, x, y, gate):
    mask = torch.full((4, 4), -math.inf).triu(1)
    tokens = (x * model.net(x))[:, None, :, None]
    mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, attn_mask=mask).flatten(1)
    return (mixed + gate[:, :1].log()).square().mean()  # culprit


def mask_made_with_log(model, x, y, gate):
    scores = x * model.net(x) + torch.tensor([1.0, 1, 0, 0]).log()
    return (scores.softmax(1) - gate[:, :1].log()).mean()  # culprit


def harmless_nan_beside_it(model, x, y, gate):
    labels = torch.where(gate[:, 1:] > 2, y * math.nan, y)
    return F.mse_loss(model.net(x), labels + gate[:, :1].log())  # culprit


def in_place_on_a_view(model, x, y, gate):
    table = torch.empty(6, 2)
    table[:, 1:] = model.net(x)
    table[:, 0] = gate[:, 0]
    table[:, 0].log_()  # culprit
    return table.square().mean()


def a_banned_column_written_later(model, x, y, gate):
    logits = x * model.net(x) - gate[:, :1].log()  # culprit
    logits[:, 0] = -math.inf
    return -logits.log_softmax(1)[:, 1].mean()


def missing_labels_dropped_later(model, x, y, gate):
    labels = y.index_fill(0, torch.tensor([0, 1]), math.nan)
    errors = model.net(x) + gate[:, :1].log() - labels  # culprit
    return errors[~labels.isnan()].mean()


def a_mask_made_with_log_in_the_same_sum(model, x, y, gate):
    mask = torch.tensor([1.0, 1, 0, 0]).log()
    scores = x * model.net(x) - gate[:, :1].log()  # culprit
    return (scores + mask).softmax(1)[:, 0].mean()


def through_a_python_number(model, x, y, gate):
    lowest = gate[:, 0].log().min().item()  # culprit
    return model.net(x).mean() + lowest


def time_first(model, x, y, gate):
    steps = gate[:, 0].expand(5, 6).reshape(30).log()  # culprit
    return steps.mean() + model.net(x).mean()


def after_a_reduction(model, x, y, gate):
    return model.net(x).mean() + gate[:, 0].min().log()  # culprit


@pytest.mark.parametrize(
    "step",
    [
        fused_attention,
        mask_made_with_log,
        harmless_nan_beside_it,
        in_place_on_a_view,
        a_banned_column_written_later,
        missing_labels_dropped_later,
        a_mask_made_with_log_in_the_same_sum,
        through_a_python_number,
        time_first,
        after_a_reduction,
    ],
)
def test_nothing_else_in_the_step_misleads_it(step):
    cause = cause_of(Step(step))
    assert_blames(cause, "forward", "log_" if step is in_place_on_a_view else "log", step)
    assert "(confirmed" in cause.evidence


def test_an_overflow_beside_a_mask_is_the_culprit():
    def step(model, x, y, gate):
        masked = (x + model.net(x)).abs().add(1).masked_fill(torch.tensor([True, False, False, False]), -math.inf)
        scores = masked * (1 + (1 - gate[:, :1]) * 3.4e38)  # culprit
        return scores.softmax(1)[:, 1].mean()

    assert_blames(cause_of(Step(step)), "forward", "mul", step)


def test_the_derivative_of_an_in_place_op():
    def step(model, x, y, gate):
        squares = model.net(x).square() * gate
        squares[:, 1].sqrt_()  # culprit
        return squares.mean()

    assert_blames(cause_of(Step(step), "backward"), "backward", "sqrt_", step)


def test_a_gradient_penalty():
    def step(model, x, y, gate):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad((model.net(x) * gate[:, 1:]).sum(), x, create_graph=True)
        length = slope.square().sum(1).sqrt()  # culprit
        return (length - 1).square().mean()

    assert_blames(cause_of(Step(step), "backward"), "backward", "sqrt", step)


def test_rows_of_a_large_batch_are_found_by_halving():
    made = [(torch.randn(100, 4), torch.randn(100, 1), torch.ones(100, 2))]
    made[0][2][77, 0] = 0
    assert guarded(Step(after_a_reduction), made).incidents[0].cause.rows == (77,)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_fault_that_depends_on_the_step_count(value):
    def step(model, *batch):
        loss = model.loss(batch)
        return loss * value if model.global_step == 2 else loss  # culprit

    assert_blames(cause_of(Step(step), None), "forward", "mul", step, rows=None)


def test_a_gradient_hook_that_writes_nan():
    model = Model()
    model.net[0].weight.register_hook(lambda grad: grad * math.nan if model.global_step == 2 else grad)
    cause = cause_of(model, None)
    assert cause.phase == "backward"
    assert "lambda grad: grad * math.nan" in cause.evidence


def test_state_that_the_faulty_step_left_behind_is_not_blamed():
    def step(model, x, y, gate):
        loss = model.loss((x, y + model.carried.value, gate))
        model.carried.value = loss.detach() * 0
        return loss

    model = Step(step)
    model.carried = SimpleNamespace(value=torch.zeros(()))  # A skip does not look into such an object.
    first, second = guarded(model, make_batches(4, {2: "input"})).incidents
    assert (first.cause.phase, second.cause.phase) == ("input", "state")
    assert "(confirmed" in first.cause.evidence
    assert "`carried.value` already held NaN" in second.cause.evidence


def test_rows_of_a_time_first_batch():
    made = [(torch.randn(7, 5, 4), torch.randn(5, 1))]
    made[0][0][1, 3, 0] = math.nan
    (incident,) = guarded(Step(lambda model, x, y: F.mse_loss(model.net(x).mean(0), y)), made).incidents
    assert incident.cause.rows == (3,)


def test_a_frozen_weight_that_the_step_writes_to_is_not_the_optimizers_doing():
    def step(model, x, y, gate):
        model.codebook.data.lerp_(x.mean(0), 0.1)
        return model.loss((x + model.codebook, y, gate))

    model = Step(step)
    model.codebook = nn.Parameter(torch.zeros(4), requires_grad=False)
    cause = guarded(model, make_batches(4, {1: "input"})).incidents[0].cause  # Too early to know of the writes.
    assert cause.phase == "state"
    assert "batch[0]" in cause.evidence
    assert "make it a buffer" in cause.advice


def test_an_epsilon_that_underflows_gets_a_patch():
    def step(model, x, y, gate):
        return F.normalize(x * gate[:, :1]).mean() + model.net(x).mean()

    cause = cause_of(Step(step), precision="16-true")
    assert (cause.op, "In fp32: the step is finite" in cause.evidence) == ("div", True)
    assert "F.normalize((x * gate[:, :1]).float())" in cause.patch


def test_broken_weights_are_named_even_if_some_rows_survive_them():
    def step(model, x, y, gate):
        return model.net(x).exp().mean()

    incident, _ = guarded(Step(step), make_batches(4), Sabotage([2], 1e15)).incidents
    assert "Weights: their norm went" in incident.cause.evidence


def test_a_backward_that_bypasses_lightning_is_named_as_the_obstacle():
    def step(model, *batch):
        model.optimizers().zero_grad()
        model.loss(batch).backward()
        model.optimizers().step()

    model = Step(step)
    model.automatic_optimization = False
    assert "did not come from `self.manual_backward`" in cause_of(model).evidence


def test_a_batch_that_the_step_edits_is_copied_from_then_on():
    def step(model, x, y, gate):
        return model.net(x).mean() + gate.log_().mean()  # culprit

    first, second = guarded(Step(step), make_batches(4, {0: "forward", 2: "forward"})).incidents
    assert first.cause.phase == "unknown"
    assert "edited its batch in place" in first.cause.evidence
    assert_blames(second.cause, "forward", "log_", step)


def test_one_cause_in_several_modules_is_one_incident_and_another_cause_is_another():
    def step(model, x, y, gate):
        return F.mse_loss(model.gates[model.global_step % 2](model.net(x), gate), y)

    model = Step(step)
    model.gates = nn.ModuleList([Gate(), Gate()])
    incidents = guarded(model, make_batches(8, {1: "forward", 2: "forward", 4: "backward", 5: "input"})).incidents
    assert [(incident.cause.phase, incident.count) for incident in incidents] == [
        ("forward", 2),
        ("backward", 1),
        ("input", 1),
    ]


def test_a_thousand_repeats_make_one_incident_few_replays_and_a_few_lines(caplog, recwarn):
    def step(model, *batch):
        calls.append(None)
        return model.loss(batch)

    calls, guard = [], NanGuardCallback(max_fault_rate=1)
    fit(Step(step), make_batches(2, {1: "forward"}) * 1000, guard)
    (incident,) = guard.incidents
    assert incident.count == 1000
    assert len(calls) - 2000 < 60
    assert len(caplog.records) + len(ours(recwarn)) <= 9


def test_names_and_source_lines_stay_text():
    model = Step(lambda model, x, y, gate: getattr(model, name)(model.net(x), gate).mean())
    name = "<b>```\x1b[2J"
    model.add_module(name, Gate())
    (incident,) = guarded(model, make_batches(2, {1: "forward"})).incidents
    assert incident.cause.module == name
    assert "<b>```\\x1b[2J" in str(incident)
    assert Path(incident.path, "report.md").read_text().startswith("````\n")


def test_a_fault_deep_inside_a_pretrained_model_shows_both_lines():
    transformers = pytest.importorskip("transformers")
    try:
        gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    except OSError:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")
    with torch.no_grad():
        gpt.transformer.h[3].mlp.c_fc.weight[:, 100] *= 1e6  # The cube in its GELU overflows, and tanh hides that.
        gpt.transformer.h[3].mlp.c_fc.bias[100] = -1e20

    def step(model, tokens):
        return model.net(input_ids=tokens, labels=tokens).loss  # mine

    model = Step(step)
    model.net = gpt
    (incident,) = guarded(
        model, [(torch.arange(16).view(2, 8),)], guard={"action": "halt", "save_reproductions": 0}
    ).incidents
    cause = incident.cause
    assert (cause.phase, cause.op, cause.module) == ("backward", "pow", "net.transformer.h.3.mlp.act")
    assert cause.file.endswith("transformers/activations.py")
    assert f"{__file__}:{line_of('mine', step)}" in str(incident)
