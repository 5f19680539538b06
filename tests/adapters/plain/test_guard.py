"""`NanGuard` in a plain loop, against the same loop without it."""

import copy
import functools
import itertools
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

from lightning_nanguard import NanGuard, TrainingHaltedError, replay, scan
from tests.adapters.plain.loops import Net, Run
from tests.helpers import (
    BAD_ROW,
    adam,
    assert_identical,
    is_finite,
    line_of,
    make_batches,
    one_line,
    read_scalars,
    without,
)
from tests.reporting.test_timeline import records_in

LOOPS = {
    "plain": {},
    "clipped": {"max_norm": 0.1},
    "scaled": {"amp": True},
    "scaled, clipped and accumulated": {"amp": True, "max_norm": 0.1, "every": 2},
    "scaled and fused": {"amp": True, "optimizer": functools.partial(adam, fused=True)},
    "compiled": {"wrap": functools.partial(torch.compile, backend="eager")},
}
FAULTS = {4: "forward", 9: "input", 14: "backward"}


def table(bad):
    return TensorDataset(*map(torch.cat, zip(*make_batches(20, bad), strict=True)))


@pytest.mark.parametrize("step_alone", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_loop_is_untouched(loop, step_alone):
    made, scale = make_batches(40), torch.amp.GradScaler.scale
    guard = (run := Run(**LOOPS[loop])).guarded(made, step_alone=step_alone)
    assert_identical(run.state(), Run(**LOOPS[loop]).unguarded(made))
    assert all(run.applied)
    assert (guard.stats.steps, guard.incidents) == (len(run.applied), [])
    assert torch.amp.GradScaler.scale is scale
    assert "state_dict" not in vars(run.optimizer)


@pytest.mark.parametrize("loop", ["plain", "clipped", "compiled"])
def test_a_fault_leaves_no_trace_and_is_explained(loop):
    made = make_batches(20, FAULTS)
    guard = (run := Run(**LOOPS[loop])).guarded(made)
    assert_identical(run.state(), Run(**LOOPS[loop]).unguarded(without(made, FAULTS)))
    assert [step for step, applied in enumerate(run.applied) if not applied] == list(FAULTS)
    causes = [each.cause for each in guard.incidents]
    assert [(each.phase, each.rows) for each in causes] == [(kind, (BAD_ROW,)) for kind in FAULTS.values()]
    assert (causes[0].module, causes[0].line, bool(causes[2].patch)) == ("gate", line_of("forward culprit"), True)


def test_a_bad_micro_batch_costs_its_step_and_leaves_the_scale():
    made, loop = make_batches(20, {8: "input"}), LOOPS["scaled, clipped and accumulated"]
    guard = (run := Run(**loop)).guarded(made)
    assert_identical(run.state(), Run(**loop).unguarded(without(made, {8, 9})))
    assert [(each.total_batch_idx, each.global_step) for each in guard.incidents] == [(8, 4)]


def test_the_step_alone_skips_and_says_what_a_diagnosis_needs():
    made = make_batches(20, {0: "input", 9: "forward"})
    guard = (run := Run()).guarded(made, step_alone=True)
    assert_identical(run.state(), Run().unguarded(without(made, {0, 9})))
    assert "did not come from `guard.loss`" in one_line(guard.incidents[0])


@pytest.mark.parametrize(("step_alone", "back_to"), [(False, 64), (True, 64)])
def test_a_rollback_and_its_cut_outlast_a_resume_and_not_the_block(step_alone, back_to, caplog):
    with (run := Run()).guard() as guard:
        run.train(guard, make_batches(95), ruin_at=90, step_alone=step_alone)
        run.train(guard, make_batches(9), ruin_at=3, step_alone=step_alone)
        torch.save([guard.state_dict(), run.optimizer.state_dict()], "saved.pt")
        cut = run.optimizer.param_groups[0]["lr"]
    own, (state, optimizer) = run.optimizer.param_groups[0]["lr"], torch.load("saved.pt", weights_only=True)
    assert f"to step {back_to}" in one_line(guard.incidents[0])
    assert (cut, optimizer["param_groups"][0]["lr"]) == (pytest.approx(own / 10), own)

    with (run := Run()).guard() as guard:
        guard.load_state_dict(state)
        run.train(guard, make_batches(1))
        assert run.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.98 / 10)
    assert (guard.stats.steps, guard.stats.rollbacks) == (105, 2)
    assert "had been rolled back. The learning rate is cut to 0.1 of its own" in caplog.text


@pytest.mark.parametrize("step_alone", [False, True])
def test_check_and_the_end_of_the_block_leave_sound_weights(step_alone):
    with (run := Run()).guard() as guard:
        run.train(guard, make_batches(5), ruin_at=4, step_alone=step_alone)
        guard.check()
        assert is_finite(run.state())
        run.train(guard, make_batches(5), ruin_at=4, step_alone=step_alone)
    assert (is_finite(run.state()), guard.stats.rollbacks) == (True, 2)


def test_weights_that_are_loaded_within_the_block_are_the_ones_to_go_back_to():
    (trained := Run()).unguarded(make_batches(5))
    with (run := Run()).guard() as guard:
        run.net.load_state_dict(trained.net.state_dict())
        run.train(guard, make_batches(3), ruin_at=2)
    assert_identical(run.net.state_dict(), trained.net.state_dict())


@pytest.mark.parametrize("dirpath", [None, "kept"])
def test_a_halt_writes_weights_only_where_it_is_told_to(dirpath):
    made = make_batches(60, dict.fromkeys(range(40, 60), "forward"))
    with pytest.raises(TrainingHaltedError) as halt:
        (run := Run()).guarded(made, action="halt", dirpath=dirpath)
    assert_identical(run.state(), Run().unguarded(made[:40]))
    assert ("`dirpath`" in str(halt.value)) == (dirpath is None)
    assert not any(word in str(halt.value) for word in ("ckpt_path", "Trainer", "training_step"))
    assert {path.parts[0] for path in Path().rglob("*") if path.suffix in (".pt", ".ckpt")} == {dirpath} - {None}
    if dirpath:
        assert_identical(torch.load(halt.value.checkpoint_path, weights_only=True)["model"], run.net.state_dict())
        assert replay(halt.value.incident.path, run.net, loss_fn=run.loss).op == "log"
        with pytest.raises(TypeError, match="loss_fn="):
            replay(halt.value.incident.path, run.net)


def test_it_logs_where_a_summary_writer_would():
    Run(amp=True).guarded(make_batches(55, {3: "input"}))
    (folder,) = Path("runs").iterdir()
    scalars = read_scalars(folder)
    assert (scalars["nanguard/skipped_steps"], scalars["nanguard/loss_scale"][54]) == ({0: 0, 3: 1, 49: 1, 54: 1}, 256)
    assert records_in(SimpleNamespace(log_dir=folder))[-1].header["status"] == "finished"
    assert len(list(folder.glob("nanguard/incident-*"))) == 1


TAKES = {
    "as they come": lambda x, y, gate: (x, y, gate),
    "cast and reshaped": lambda x, y, gate: (x.double().float().reshape(-1, 2, 2), y.clone(), gate),
    "computed": lambda x, y, gate: (x * 2, y, gate),
}


@pytest.mark.parametrize("take", TAKES)
def test_samples_are_named_however_the_loop_takes_its_inputs_from_a_batch(take):
    run, data = Run(), DataLoader(table({3: "input", 11: "backward"}), 8, shuffle=True)
    with run.guard() as guard:
        for batch in guard.follow(data):
            guard.loss(lambda x, *rest: run.loss(x.flatten(1), *rest), *TAKES[take](*batch)).backward()
            guard.step()
    assert {each.cause.phase: each.samples for each in guard.incidents} == {"input": (20,), "backward": (68,)}


def test_of_two_loaders_the_one_that_holds_the_sample_is_named():
    run, clean, bad = Run(), DataLoader(table({}), 8), DataLoader(table({3: "input"}), 8)
    with run.guard() as guard:
        for one, other in zip(guard.follow(clean), guard.follow(bad), strict=True):
            guard.loss(lambda one, other: run.loss(*one) + run.loss(*other), one, other).backward()
            guard.step()
    assert "dataset[20] of loader 1" in one_line(guard.incidents[0])


def test_samples_that_keep_failing_are_swapped_out_of_later_epochs():
    run, data = Run(), DataLoader(table(dict.fromkeys(range(2, 20, 3), "input")), 8)
    with run.guard() as guard:
        assert [run.train(guard, data).count(False) for _ in range(2)] == [6, 0]
    assert guard.stats.replaced_samples == 6


def test_an_exception_that_a_nan_causes_is_a_fault_and_the_output_keeps_its_form():
    def loss(x, y, gate):
        out = run.model(x, gate)
        return -torch.distributions.Normal(out, 1).log_prob(y).mean(), out

    with (run := Run()).guard() as guard:
        for batch in make_batches(5, {2: "input"}):
            value, out = guard.loss(loss, *batch)
            value.backward()
            assert (guard.step(), out.shape) == (math.isfinite(value.item()), (6, 1))
    assert (guard.stats.faults, guard.incidents[0].cause.phase) == (1, "input")


def test_an_update_of_ones_own_and_a_plateau_scheduler():
    def update():
        run.scaler.unscale_(run.optimizer)
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        run.scaler.step(run.optimizer)

    run, made = Run(amp=True), make_batches(8, {3: "input"})
    with run.guard(scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer)) as guard:
        guard.step = functools.partial(guard.step, update)
        run.train(guard, made)
    (plain := Run(amp=True, max_norm=0.1)).scheduler.gamma = 1
    assert_identical(run.state()[:-2], plain.unguarded(without(made, {3}))[:-2])


def test_yaml_and_alerts():
    class Alerting(NanGuard):
        def on_incident(self, trainer, incident):
            heard.append((trainer, incident.action))

    Path("guard.yaml").write_text("action: halt\npatience: 9")
    run, heard = Run(), []
    with (
        pytest.raises(TrainingHaltedError),
        Alerting.from_yaml("guard.yaml", run.net, run.optimizer, patience=2) as guard,
    ):
        run.train(guard, make_batches(5, {1: "input", 2: "input"}))
    assert heard == [(None, "skip"), (None, "halt")]


class DeepSpeedEngine(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (lambda net: ([net], adam(net.parameters())), "nn.ModuleList"),
        (lambda net: (net, adam([*net.parameters(), nn.Parameter(torch.ones(3))])), r"shape \[3\].*nn.ModuleList"),
        (lambda net: (net, [adam(net.parameters())] * 2), "several optimizers"),
        (lambda net: (DeepSpeedEngine(1, 1), None), "DeepSpeed"),
    ],
)
def test_what_it_cannot_guard_is_refused(arguments, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        NanGuard(*arguments(Net()))


def test_a_forgotten_scaler_or_block_is_refused_before_any_update():
    run = Run(amp=True)
    with pytest.raises(RuntimeError, match="with NanGuard"):
        run.guard().step()
    with pytest.raises(RuntimeError, match="scaler=scaler"):
        run.guarded(make_batches(1), scaler=None)
    assert_identical(list(run.net.parameters()), list(Net().parameters()))


def test_a_forward_pass_outside_the_function_is_refused():
    x, y, gate = make_batches(1)[0]
    with pytest.raises(ValueError, match=r"criterion\(model\(x\), y\)"), (run := Run()).guard() as guard:
        guard.loss(nn.MSELoss(), run.model(x, gate), y)


def test_samples_are_named_through_a_progress_bar():
    assert Run().guarded(tqdm(DataLoader(table({3: "input"}), 8))).incidents[0].samples == (20,)


def test_following_changes_no_order_and_no_random_draw():
    def draws(follow):
        torch.manual_seed(0)
        one, other = (follow(DataLoader(range(9), 3, shuffle=True)) for _ in range(2))
        twice = [list(zip(one, other, strict=True)) for _ in range(2)]
        return twice, len(one), (batches := iter(one), torch.rand(()))[1], next(batches)

    with Run().guard() as guard:
        assert_identical(draws(guard.follow), draws(lambda loader: loader))
        assert (next(batches := guard.follow("abc")), list(batches)) == ("a", ["b", "c"])


def test_behind_a_prefetcher_no_sample_is_named():
    with (run := Run()).guard() as guard:
        for batch, _ in itertools.pairwise(guard.follow(DataLoader(table({3: "input"}), 8))):
            guard.loss(run.loss, *(2 * each for each in batch)).backward()
            guard.step()
    assert [(each.cause.rows, each.samples) for each in guard.incidents] == [((4,), ())]


def test_a_pass_without_a_step_is_no_epoch():
    with (run := Run()).guard() as guard:
        for bad in ({}, {}, {1: "input"}):
            run.train(guard, make_batches(2, bad))
            list(guard.follow(make_batches(2)))
    assert (guard.incidents[0].epoch, guard.incidents[0].batch_idx) == (2, 1)


def test_a_target_network_that_has_followed_the_weights_does_not_clear_them():
    torch.manual_seed(0)
    target = copy.deepcopy(net := nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))).requires_grad_(False)
    with NanGuard(nn.ModuleList([net, target]), torch.optim.SGD(net.parameters(), 1.5)) as guard:
        for x, y, _ in make_batches(80):
            guard.loss(lambda x, y: (net(x) - y - target(3 * x.flip(0))).square().mean(), x, y).backward()
            guard.step()
            torch._foreach_lerp_(list(target.parameters()), [each.detach() for each in net.parameters()], 0.01)
    assert guard.stats.rollbacks
    assert all(weight.abs().max() < 10 for weight in (*net.parameters(), *target.parameters()))


def test_a_rate_that_the_loop_sets_by_hand_is_not_advised_on():
    with (run := Run()).guard(scheduler=None) as guard:
        run.optimizer.param_groups[0]["lr"] = 0.05
        for _ in range(2):
            run.train(guard, make_batches(9), ruin_at=3)
    assert one_line(guard.incidents[-1]).count("training goes on at 0.005. Fix") == 1


def test_a_scan_names_each_cause_and_leaves_the_model():
    run = Run()
    data = table({0: "input", 1: "backward", 9: "forward"})
    run.net.eval()
    torch.save({"model": run.net.state_dict()}, "last.pt")
    found = scan(run.net, DataLoader(data, 12), loss_fn=lambda batch: run.loss(*batch), ckpt_path="last.pt")
    assert {each.cause.phase: each.samples for each in found} == {"input": (2,), "backward": (8,), "forward": (56,)}
    assert_identical(run.net.state_dict(), Net().state_dict())
    assert not run.net.training
    assert {path.parts[0] for path in Path().rglob("*")} == {"last.pt", "nanguard_runs"}
    with pytest.raises(TypeError, match="loss_fn="):
        scan(run.net, DataLoader(data))


def test_only_the_callbacks_import_lightning():
    names = "NanGuard, explain, guard_trainer, replay, scan"
    program = f"import sys; from lightning_nanguard import {names}; sys.exit('lightning' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
