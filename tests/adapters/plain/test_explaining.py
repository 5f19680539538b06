"""`explain`, and stopping at the culprit."""

import copy
import math
import traceback

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

from lightning_nanguard import explain, replay
from tests.helpers import BAD_ROW, Model, assert_identical, line_of, make_batches, reproduced


def last_frame(raised):
    frame, line = list(traceback.walk_tb(raised.value.__traceback__))[-1]
    return frame.f_locals, line


@pytest.mark.parametrize(("fault", "op"), [("input", None), ("forward", "log"), ("backward", "sqrt")])
@pytest.mark.parametrize("autocast", [False, True])
def test_it_names_the_cause_and_leaves_all_as_it_was(fault, op, autocast):
    model, (good, bad) = Model(batch_norm=True, dropout=0.1), make_batches(2, {1: fault})
    model.loss(good).backward()
    state = lambda: [model.state_dict(), [each.grad for each in model.parameters()], torch.get_rng_state()]  # noqa: E731
    before = copy.deepcopy(state())
    with torch.autocast("cpu", enabled=autocast):
        assert explain(model.loss, model, good) is None
        cause = explain(model.loss, model, bad)
    assert (cause.phase, cause.op, cause.rows) == (fault, op, (BAD_ROW,))
    assert_identical(state(), before)


def test_a_patch_is_tested_on_the_batchs_good_rows():
    def loss(x):
        return net(x).square().sum(1).sqrt().mean()

    net, x = nn.Linear(4, 4, bias=False), make_batches(1)[0][0]
    x[1] = 0
    cause = explain(loss, net, x)
    assert "+" in cause.patch
    assert "on 1 healthy batch" in cause.evidence
    assert "incident" not in str(cause)


def test_an_overflow_in_fp16_is_told_from_a_bug():
    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    net[0].weight.data *= 1e3
    with torch.autocast("cpu", torch.float16):
        cause = explain(lambda x: {"loss": net(x).square().mean()}, net, 1e3 * torch.ones(2, 4))
    assert (cause.module, "the precision is to blame" in cause.evidence) == ("0", True)


def test_under_fabric(monkeypatch):
    monkeypatch.setenv("NANGUARD", "1")
    with pytest.warns(UserWarning, match="nothing is guarded"):
        fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    net = fabric.setup(nn.Linear(4, 4))
    assert explain(lambda x: (0 * net(x)).log().mean(), net, torch.ones(2, 4)).op == "log"


def test_an_inf_that_the_step_makes_finite_is_the_batchs():
    net, (x, y, _) = nn.Linear(4, 1), make_batches(1)[0]
    y[3] = -math.inf
    cause = explain(lambda x, y: nn.functional.mse_loss(net(x), y.nan_to_num()), net, x, y)
    assert (cause.phase, cause.rows) == ("input", (3,))


def test_rows_with_nan_in_different_fields_are_confirmed_together():
    net, (x, y, _) = nn.Linear(4, 1), make_batches(1)[0]
    x[4, 0] = y[1:4] = math.nan
    cause = explain(lambda x, y: nn.functional.mse_loss(net(x), y), net, x, y)
    assert (cause.rows, "(confirmed" in cause.evidence) == ((1, 2, 3, 4), True)


def test_what_is_no_loss_and_any_other_error_are_raised():
    with pytest.raises(TypeError, match="should return the loss"):
        explain(lambda: None, nn.Linear(1, 1))
    with pytest.raises(ZeroDivisionError):
        explain(lambda: 1 / 0, nn.Linear(1, 1))


@pytest.mark.parametrize("fault", ["forward", "backward"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_debug_stops_at_the_culprit_line_with_its_locals(fault, is_saved):
    model, made = Model(), make_batches(2, {1: fault})
    path = is_saved and reproduced(Model(), made)[0].path
    with pytest.raises(FloatingPointError, match="Where") as raised:
        replay(path, model, debug=True) if is_saved else explain(model.loss, model, made[1], debug=True)
    names, line = last_frame(raised)
    assert (line, names["gate"][BAD_ROW].min()) == (line_of(f"{fault} culprit"), 0)
    assert_identical(model.state_dict(), Model().state_dict())


def test_debug_stops_in_the_pass_of_a_loop_that_fails():
    def loss(x):
        for shift in (3, 2, 0, 1):
            x = x + (0 * net(x) + shift).log()
        return x.sum()

    net = nn.Linear(4, 4)
    with pytest.raises(FloatingPointError) as raised:
        explain(loss, net, torch.ones(2, 4), debug=True)
    assert last_frame(raised)[0]["shift"] == 0
