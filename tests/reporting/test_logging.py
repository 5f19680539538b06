"""What reaches the loggers and the console."""

import csv
import logging
import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_nanguard import GradientMonitor, LossScaleMonitor, NanGuardCallback
from lightning_nanguard.reporting.scalars import group_into_blocks
from tests.helpers import History, Model, Sabotage, adam, amp, fit, guarded, make_batches, ours, read_scalars, sgd

SCALE_TAGS = {"loss_scale", "loss_scale_log2", "skip_rate", "skipped_steps", "overflows", "faults"}
GRADIENT_TAGS = {"grad_norm", "nonfinite_parameters"}


def logged(model, made, *callbacks, **options):
    logger = TensorBoardLogger("logs", default_hp_metric=False)
    fit(model, made, *callbacks, logger=logger, **{"log_every_n_steps": 10} | options)
    return read_scalars(logger.log_dir)


def common_tags(scalars):
    return {tag.removeprefix("nanguard/") for tag in scalars if tag.startswith("nanguard/")}


@pytest.mark.parametrize(
    ("make_callbacks", "expected"),
    [
        ([NanGuardCallback], SCALE_TAGS | GRADIENT_TAGS | {"rollbacks", "lr_factor"}),
        ([LossScaleMonitor], SCALE_TAGS),
        ([GradientMonitor], GRADIENT_TAGS),
        ([GradientMonitor, LossScaleMonitor], SCALE_TAGS | GRADIENT_TAGS),
    ],
)
def test_each_callback_logs_its_tags_and_only_finite_values(make_callbacks, expected):
    scalars = logged(Model(), make_batches(20, {3: "input"}), *(make() for make in make_callbacks), plugins=[amp()])
    assert common_tags(scalars) == expected
    assert all(math.isfinite(value) for series in scalars.values() for value in series.values())


@pytest.mark.parametrize("make_callback", [NanGuardCallback, LossScaleMonitor])
@pytest.mark.parametrize("fused", [False, True])
def test_every_skip_and_change_of_scale_is_logged(make_callback, fused):
    history, plugin = History(), amp(2.0**19, growth_interval=6)
    scalars = logged(Model(partial(adam, fused=fused)), make_batches(40), make_callback(), history, plugins=[plugin])
    scales = [state["scaler"]["scale"] for state in history.states] + [plugin.scaler.get_scale()]
    skipped = [step for step in range(40) if scales[step + 1] < scales[step]]
    changed = [step for step in range(40) if step == 0 or scales[step] != scales[step - 1]]
    steps = sorted({*skipped, *changed, 9, 19, 29, 39})
    assert scalars["nanguard/loss_scale"] == {step: scales[step] for step in steps}
    assert scalars["nanguard/loss_scale_log2"] == {step: math.log2(scales[step]) for step in steps}
    assert scalars["nanguard/skipped_steps"] == {step: sum(other <= step for other in skipped) for step in steps}
    assert scalars["nanguard/skip_rate"][39] == pytest.approx(len(skipped) / 40)


def test_skips_at_a_static_scale_are_counted():
    class StaticScaler(torch.amp.GradScaler):
        def update(self, new_scale=None):
            super().update(1024.0)

    plugin = amp()
    plugin.scaler = StaticScaler("cpu", init_scale=1024.0)
    scalars = logged(Model(), make_batches(10, {2: "backward", 5: "backward"}), LossScaleMonitor(), plugins=[plugin])
    assert scalars["nanguard/skipped_steps"] == {0: 0, 2: 1, 5: 2, 9: 2}
    assert set(scalars["nanguard/loss_scale"].values()) == {1024}


@pytest.mark.parametrize(
    ("optimizer", "options"), [(sgd, {"gradient_clip_val": 1e-3}), (partial(adam, fused=True), {})]
)
@pytest.mark.parametrize("hooked", [False, True])
def test_the_gradient_norm_is_unscaled_and_unclipped(optimizer, options, hooked):
    class Hooked(Model):
        def on_after_backward(self):
            """Its mere presence moves the scan to `on_before_optimizer_step`."""

    made, reference = make_batches(1), Model()
    reference.loss(made[0]).backward()
    expected = torch.cat([weight.grad.flatten() for weight in reference.parameters()]).norm().item()
    model = (Hooked if hooked else Model)(optimizer)
    scalars = logged(model, made, GradientMonitor(), plugins=[amp()], log_every_n_steps=1, **options)
    assert scalars["nanguard/grad_norm"][0] == pytest.approx(expected, rel=1e-2)
    blocks = [scalars[f"nanguard_grad_norm/net.{index}"][0] for index in (0, 4)]
    assert math.hypot(*blocks) == pytest.approx(expected, rel=1e-2)


def test_a_parameters_nonfinite_fraction_is_logged_and_returns_to_zero():
    model = Model()
    spoil = lambda grad: grad.index_fill(0, torch.tensor([0, 1]), math.inf) if model.global_step == 3 else grad  # noqa: E731
    model.net[0].bias.register_hook(spoil)
    scalars = logged(model, make_batches(10), NanGuardCallback())
    assert {tag: series for tag, series in scalars.items() if "nonfinite" in tag} == {
        "nanguard/nonfinite_parameters": {3: 1, 9: 0},
        "nanguard_nonfinite/net.0.bias": {3: 0.25, 9: 0},
    }


def test_the_number_of_tags_is_bounded():
    model = Model()
    model.net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(100)), nn.Linear(4, 1))
    scalars = logged(model, make_batches(10, {2: "input"}), NanGuardCallback())
    assert sum(tag.startswith("nanguard_nonfinite/") for tag in scalars) == 32
    assert 8 <= sum(tag.startswith("nanguard_grad_norm/") for tag in scalars) <= 32


@pytest.mark.parametrize("make_callback", [NanGuardCallback, GradientMonitor])
@pytest.mark.parametrize("bad_batches", [{}, {15: "input"}])
def test_overflows_and_faults_in_every_layer_leave_a_tag_for_the_one_that_goes_nan(make_callback, bad_batches):
    model = Model()
    model.net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)), nn.Linear(4, 1))
    model.net[2].bias.register_hook(lambda grad: grad * math.nan if model.global_step == 18 else grad)
    scalars = logged(model, make_batches(20, bad_batches), make_callback(), plugins=[amp(2.0**24)])
    assert scalars["nanguard/nonfinite_parameters"][0] == 42
    assert scalars["nanguard_nonfinite/net.2.bias"] == {18: 1, 19: 0}


def test_blocks_are_the_layers_of_a_transformer():
    names = ["embed.weight", *(f"h.{n}.{part}.weight" for n in range(12) for part in ("attn", "mlp", "norm")), "bias"]
    assert list(dict.fromkeys(group_into_blocks(names))) == ["embed", *(f"h.{n}" for n in range(12)), "bias"]


def test_several_loggers_get_the_scalars_and_only_tensorboard_the_rest():
    table, board = CSVLogger("table"), TensorBoardLogger("board", prefix="run")
    guard = guarded(Model(), make_batches(10, {2: "input"}), logger=[table, board], log_every_n_steps=5)
    with open(Path(table.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    assert [(row["step"], row["nanguard/faults"]) for row in rows] == [("2", "1.0"), ("4", "1.0"), ("9", "1.0")]
    assert all(name == "step" or name.startswith("nanguard/") for name in rows[0])
    assert read_scalars(board.log_dir)["run-nanguard/faults"] == {2: 1, 4: 1, 9: 1}
    assert Path(guard.incidents[0].path).parent == Path(table.log_dir, "nanguard")


def test_without_a_logger_each_run_has_its_own_folder():
    paths = [Path(guarded(Model(), make_batches(2, {1: "input"})).incidents[0].path) for _ in range(2)]
    assert paths[0].parent != paths[1].parent
    assert all(path.parent.name == "nanguard" and (path / "report.md").exists() for path in paths)


def test_a_rollback_shows_in_the_scalars_and_the_text_tab():
    scalars = logged(Model(), make_batches(10), NanGuardCallback(), Sabotage([2, 5]))
    assert scalars["nanguard/rollbacks"] == {3: 1, 6: 2, 9: 2}
    assert scalars["nanguard/lr_factor"] == pytest.approx({3: 1, 6: 0.1, 9: 0.1})
    events = EventAccumulator("logs/lightning_logs/version_0").Reload()
    _, tag = [tag for tag in events.Tags()["tensors"] if tag.startswith("nanguard_incident/")]
    assert events.Tensors(tag)[-1].tensor_proto.string_val[0].startswith(b"```\nNanGuard: finite gradients went")


def test_the_first_overflow_is_explained_with_its_numbers(caplog):
    made = make_batches(8)
    loss = Model().loss(made[0]).item()
    assert guarded(Model(), made, plugins=[amp(2.0**20)]).stats.overflows > 1
    (text,) = [record.message for record in caplog.records if "step 0 had a finite loss" in record.message]
    product = re.search(f"{loss:.3g} x 1,048,576 = ([0-9,]+)", text)[1]
    assert int(product.replace(",", "")) == pytest.approx(loss * 2**20, rel=1e-2)


def test_an_overflow_that_no_smaller_scale_cures_is_not_explained_away(caplog):
    guarded(Model(), make_batches(9, dict.fromkeys(range(7), "backward")), plugins=[amp(8.0)])
    assert not any("finds its range" in message for message in caplog.messages)


def test_the_last_line_ends_with_the_verdict_and_keeps_the_cut_of_the_learning_rate(caplog):
    guarded(Model(), make_batches(5), Sabotage([4]), guard={"action": "warn"})
    assert caplog.messages[-1].endswith("0 rollbacks. In trouble since step 4: NaN or Inf in net.4.weight.")
    guarded(Model(), make_batches(30), Sabotage([2, 5]))
    assert caplog.messages[-1].startswith("NanGuard: 30 steps, 28 applied")
    assert caplog.messages[-1].endswith(
        "cut to as little as 0.1 of its own. Restored at step 6: the loss was not seen to regain its level."
    )


def test_a_loss_that_blew_up_for_a_step_has_no_part_in_the_verdict(caplog):
    made = make_batches(40)
    made[2][1].mul_(50)
    guarded(Model(adam), made)
    assert "0 rollbacks. No faults: the loss went from" in caplog.messages[-1]


def test_detect_anomaly_gets_a_warning():
    with pytest.warns(UserWarning, match="`detect_anomaly=True` raises at the first NaN"):
        guarded(Model(), make_batches(1), detect_anomaly=True)


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_the_report_reaches_the_terminal_beside_a_progress_bar(bar, capsys, monkeypatch):
    pytest.importorskip("rich" if bar is RichProgressBar else "tqdm")
    monkeypatch.setattr(logging.root, "handlers", [])
    guard = guarded(Model(), make_batches(4, {1: "forward"}), bar(), enable_progress_bar=True)
    captured = capsys.readouterr()
    assert str(guard.incidents[0]) in captured.out + captured.err


def test_on_incident_hears_of_news_and_not_of_repeats():
    class Alerting(NanGuardCallback):
        def on_incident(self, trainer, incident):
            heard.append((incident.action, incident.count, Path(incident.path).exists()))

    heard = []
    fit(Model(), make_batches(10), Alerting(patience=3), Sabotage([2], 1e30))
    assert heard == [("skip", 1, True), ("rollback", 1, True)]


@pytest.mark.parametrize(
    ("faults", "options", "level", "text"),
    [
        ({}, {}, "INFO", "3 steps, 3 applied and 0 skipped; 0 faults, 0 overflows, 0 rollbacks. No faults"),
        ({1: "input"}, {}, "WARNING", "2 applied and 1 skipped; 1 fault,"),
        ({}, {"plugins": [amp(2.0**40)]}, "WARNING", "No step was applied"),
    ],
)
def test_the_totals_go_through_the_logger(faults, options, level, text, caplog, recwarn):
    guarded(Model(), make_batches(3, faults), **options)
    assert (caplog.records[-1].levelname, text in caplog.messages[-1], ours(recwarn)) == (level, True, [])
