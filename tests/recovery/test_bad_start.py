"""A fit whose weights are wrecked from the start, or from its first updates, though they stay finite."""

import copy
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_nanguard import NanGuardCallback, TrainingHaltedError, is_replaying
from lightning_nanguard.core.restore_points import RestorePoints
from tests.helpers import (
    Manual,
    Model,
    Sabotage,
    amp,
    assert_identical,
    at_batch,
    fit,
    guarded,
    halted,
    held_out_loss,
    loader,
    make_batches,
    make_trainer,
    one_line,
    ours,
    sgd,
    without,
)
from tests.recovery.test_empty_steps import Normalizes


def written():
    return [path.name for path in Path().rglob("*.ckpt") if path.name != "wrecked.ckpt"]


def wrecked(kind=Model, value=1e30):
    model = kind()
    for layer in (model.net[0], model.net[-1]):
        layer.weight.data.fill_(value)
    return model


@pytest.mark.parametrize("action", ["rollback", "halt"])
@pytest.mark.parametrize("steps", [2, 20])
@pytest.mark.parametrize("was_guarded", [False, True])
def test_a_resume_from_wrecked_weights_neither_saves_them_nor_ends_quietly(action, steps, was_guarded):
    earlier = [NanGuardCallback(diagnose=False)] * was_guarded
    fit(Model(), make_batches(steps), *earlier, Sabotage([steps - 1], 1e30)).save_checkpoint("wrecked.ckpt")
    options = {"guard": {"action": action}, "ckpt_path": "wrecked.ckpt", "max_epochs": 2}
    error = halted(Model(), make_batches(steps), ModelCheckpoint(save_last=True), **options)
    assert (error.checkpoint_path, written()) == (None, [])
    assert "net.4.weight scaled down" in one_line(error)
    assert error.incident.cause.op == "pow"
    assert "Start from an earlier checkpoint" in error.incident.cause.advice


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize(("precision", "value"), [("32-true", 1e30), ("16-mixed", 6e4), ("bf16-true", 1e30)])
def test_wrecked_weights_that_were_loaded_by_hand(kind, precision, value):
    model, made = wrecked(kind, value), make_batches(5, {0: "input"})
    before = model.net[-1].weight.detach().clone()
    assert halted(model, made, precision=precision).checkpoint_path is None
    assert_identical(model.net[-1].weight.detach(), before.to(model.dtype))


class Exponential(Model):
    def loss(self, batch):
        return (30 * self.net(batch[0])).exp().mean() * batch[2].mean()


@pytest.mark.parametrize("also", ["nothing", "a mask", "frozen layers", "empty batches"])
def test_weights_that_are_all_somewhat_large(also):
    model, made = Exponential(), make_batches(8)
    for weight in model.parameters():
        weight.data *= 20
    if also == "a mask":
        made = [(*batch, torch.tensor([0, -math.inf])) for batch in made]
    elif also == "frozen layers":
        model.net[0].weight.requires_grad = model.net[-1].weight.requires_grad = False
    elif also == "empty batches":
        made[:5] = [tuple(tensor[:0] for tensor in batch) for batch in made[:5]]
    assert halted(model, made).checkpoint_path is None


def test_one_large_matrix_is_no_wreck():
    model, made = Exponential(partial(sgd, lr=1e-12)), make_batches(6)
    model.net[2] = torch.nn.Identity()
    model.net[0].weight.data *= 20
    model.net[-1].weight.data /= 1000
    made[0][0].mul_(1000)
    assert guarded(model, made, ModelCheckpoint(every_n_train_steps=1)).stats.skipped_steps == 1


def test_a_save_within_a_batch_leaves_them_out(recwarn):
    save = at_batch(2, lambda trainer: trainer.save_checkpoint("requeue.ckpt"), "on_before_backward")
    halted(wrecked(), make_batches(5), save)
    assert not written()
    assert any("did not write requeue.ckpt" in text for text in ours(recwarn))


class Large(Model):
    """Its matrices are large, and its inputs and hidden values small to match."""

    def __init__(self):
        super().__init__(partial(sgd, lr=1e-6))
        self.net[0].weight.data *= 1e5
        self.net[-1].weight.data *= 100
        self.net[2].register_forward_hook(lambda module, inputs, output: output / 100)

    def loss(self, batch):
        return super().loss((batch[0] / 1e3, *batch[1:]))


@pytest.mark.parametrize("fault", ["input", "forward", "backward"])
def test_large_weights_are_not_blamed_for_bad_data(fault):
    made, model, plain = make_batches(9, dict.fromkeys(range(5), fault)), Large(), Large()
    guarded(model, made, ModelCheckpoint(every_n_train_steps=1))
    fit(plain, without(made, range(5)))
    assert_identical(model.state_dict(), plain.state_dict())


def test_nor_for_a_mean_over_no_mistakes():
    class Mines(Large):
        def loss(self, batch):
            sizes = self.net[0](batch[0]).abs().amax(1)
            return sizes[sizes < 100].mean()

    assert guarded(Mines(), make_batches(12), ModelCheckpoint(every_n_train_steps=1)).stats.skipped_steps == 12


def test_nor_for_an_overflow_that_fp32_cures():
    class Overflows(Large):
        def loss(self, batch):
            return super().loss(batch) + 1e-15 * self.net[0](100 * batch[0]).float().square().mean()

    error = halted(Overflows(), make_batches(20), precision="16-mixed")
    assert error.checkpoint_path is not None
    assert "the precision is to blame" in one_line(error)


def test_one_step_that_passes_clears_them():
    class Grows(Large):
        def loss(self, batch):
            return super().loss(batch) + self.net[0](batch[0] * 1e-7).exp().mean()

    made = make_batches(5)
    made[0][0].mul_(1e6)
    assert guarded(Grows(), made, ModelCheckpoint()).stats.skipped_steps == 1
    assert written()


def test_where_no_replay_shows_it_the_halt_says_that_the_weights_may_be_the_cause():
    fit(Model(), make_batches(20), Sabotage([19], 1e30)).save_checkpoint("wrecked.ckpt")
    error = halted(Model(), make_batches(20), guard={"diagnose": False}, ckpt_path="wrecked.ckpt", max_epochs=2)
    assert "try an earlier checkpoint" in one_line(error)
    assert (error.checkpoint_path, written()) == ("wrecked.ckpt", [])


def with_dead_units():
    (model := Normalizes()).kill_units()
    return model


def with_one_huge_weight(kind=Model, frozen=False):
    model = kind()
    model.net[-1].weight.requires_grad_(not frozen).data[0, 0] = 1e30
    return model


def with_a_negative_variance():
    model = Model(batch_norm=True)
    model.net[1].eval().running_var.fill_(-1)
    return model


OTHER_WRECKS = {
    "a buffer": with_a_negative_variance,
    "dead units": with_dead_units,
    "one huge weight": with_one_huge_weight,
    "a frozen one": partial(with_one_huge_weight, frozen=True),
    "manual": partial(with_one_huge_weight, Manual),
}


@pytest.mark.parametrize(("action", "diagnose"), [("rollback", True), ("rollback", False), ("halt", False)])
@pytest.mark.parametrize("wreck", OTHER_WRECKS)
def test_a_halt_saves_no_weights_that_have_failed_every_batch(wreck, action, diagnose):
    model, settings = OTHER_WRECKS[wreck](), {"action": action, "diagnose": diagnose, "fault_window": 10}
    error = halted(model, make_batches(20), guard=settings)
    assert (error.checkpoint_path, written()) == (None, [])
    assert ("finite with random weights" in one_line(error)) == diagnose
    assert_identical(model.state_dict(), OTHER_WRECKS[wreck]().state_dict())


@pytest.mark.parametrize("last", ["input", "empty"])
def test_a_last_batch_that_is_bad_itself_does_not_clear_them(last):
    made = make_batches(10, {9: last})
    made[9] = tuple(tensor[: 0 if last == "empty" else 6] for tensor in made[9])
    assert halted(with_one_huge_weight(), made, guard={"action": "halt"}).checkpoint_path is None


@pytest.mark.parametrize("wreck", OTHER_WRECKS)
def test_nor_does_a_checkpoint_before_the_halt(wreck, recwarn):
    saver = ModelCheckpoint(every_n_train_steps=3, save_top_k=-1)
    in_batch = at_batch(3, lambda trainer: trainer.save_checkpoint("requeue.ckpt"), "on_before_backward")
    halted(OTHER_WRECKS[wreck](), make_batches(6), saver, in_batch)
    assert (saver.best_model_path, written()) == ("", [])
    assert any("finite with random ones" in text for text in ours(recwarn))


SAVERS = {
    "default": {},
    "last": {"save_last": True},
    "link": {"save_last": "link"},
    "link to all": {"save_last": "link", "save_top_k": -1},
    "by steps": {"save_last": "link", "every_n_train_steps": 4},
    "top two": {"monitor": "step", "mode": "max", "save_top_k": 2},
    "validation": {"save_last": "link", "save_on_train_epoch_end": False},
}


class Validated(Normalizes):
    def validation_step(self, batch, batch_idx):
        pass

    def val_dataloader(self):
        return loader(make_batches(1))


@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize("options", SAVERS)
def test_a_checkpoint_that_is_left_out_costs_no_earlier_one(options, earlier):
    def on_disk():
        return {path.name: path.read_bytes() for path in Path("saved").glob("*")}, copy.deepcopy(saver.state_dict())

    model, saver, before = Validated(), ModelCheckpoint("saved", **SAVERS[options]), []
    note = LambdaCallback(on_train_start=lambda *args: before.append(on_disk()))
    trainer = make_trainer(NanGuardCallback(), saver, note, max_epochs=earlier)
    trainer.fit(model, loader(make_batches(4)))
    model.kill_units()
    trainer.fit_loop.max_epochs += 2
    with pytest.raises(TrainingHaltedError):
        trainer.fit(model, loader(make_batches(4)))
    (files, state), (files_before, state_before) = on_disk(), before[-1]
    assert (files, bool(files)) == (files_before, bool(earlier))
    assert state == state_before


@pytest.mark.parametrize("action", ["rollback", "halt"])
@pytest.mark.parametrize("wreck", OTHER_WRECKS)
def test_a_fit_that_is_shorter_than_the_patience_does_not_hand_them_back(wreck, action):
    error = halted(model := OTHER_WRECKS[wreck](), make_batches(3), guard={"action": action})
    assert (error.checkpoint_path, written()) == (None, [])
    assert "about to end without an applied step" in one_line(error)
    assert (error.incident.action, error.incident.count) == ("halt", 3)
    assert_identical(model.state_dict(), OTHER_WRECKS[wreck]().state_dict())


@pytest.mark.parametrize("bad", [2, 3])
def test_that_halt_names_their_fault_and_not_a_bad_batch(bad):
    assert halted(with_one_huge_weight(), make_batches(4, {bad: "input"})).incident.cause.op == "pow"


@pytest.mark.parametrize(
    ("steps", "settings"),
    [(2, {}), (5, {"action": "warn"}), (5, {"diagnose": False})],
    ids=["two steps", "warn", "no replay"],
)
def test_a_short_fit_ends_with_a_warning_where_that_is_not_established(steps, settings, recwarn):
    assert guarded(with_dead_units(), make_batches(steps), guard=settings).stats.faults == steps
    assert f"{steps} faults" in ours(recwarn)[-1]


@pytest.mark.parametrize("norm", [torch.nn.Identity, torch.nn.LayerNorm, torch.nn.BatchNorm1d])
def test_new_weights_are_not_blamed_for_code_that_no_new_model_could_run(norm):
    class Saturates(Model):
        def loss(self, batch):
            return -(1000 * self.net(batch[0])).softmax(0).log().mean()

    model, saver = Saturates(), ModelCheckpoint()
    model.net[1] = norm(8)
    assert guarded(model, make_batches(5), saver).stats.skipped_steps == 5
    assert Path(saver.best_model_path).exists()


class Late(Model):
    """Its first four steps fail, and would not with random weights."""

    def __init__(self):
        super().__init__()
        self.net[-1].bias.data.fill_(0)

    def loss(self, batch):
        return super().loss(batch) + (self.net[-1].bias.log().sum() if self.global_step < 4 else 0)


def test_a_subclass_of_the_saver_runs_to_its_end_and_keeps_its_link():
    class Brackets(ModelCheckpoint):
        best_model_path = property(lambda self: self.best, lambda self, path: setattr(self, "best", path))

        def _save_checkpoint(self, trainer, filepath):
            calls.append("before")
            super()._save_checkpoint(trainer, filepath)
            calls.append("after")

    saver, best, calls = Brackets("saved", "{step}", every_n_train_steps=2, save_last="link"), [], []
    guarded(
        Late(),
        make_batches(6),
        saver,
        at_batch(4, lambda _: best.append(saver.best_model_path), "on_train_batch_start"),
    )
    assert (Path(best[0]).name, calls) == ("step=2.ckpt", ["before", "after"] * 3)
    assert {path.name: path.resolve().name for path in Path("saved").iterdir()} == dict.fromkeys(
        ["last.ckpt", "step=6.ckpt"], "step=6.ckpt"
    )


def test_a_step_that_passes_lifts_the_blame():
    guarded(Late(), make_batches(5), ModelCheckpoint(filename="{step}", every_n_train_steps=1, save_top_k=-1))
    assert sorted(written()) == ["step=1.ckpt", "step=2.ckpt", "step=5.ckpt"]


class Confident(Model):
    """Its probabilities round to 1 on a row of tens, which a new model's do not."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.net.weight.data.fill_(1)

    def loss(self, batch):
        return -(1 - self.net(batch[0]).sigmoid()).log().mean()


def test_trained_weights_are_not_blamed_for_two_batches_of_outliers():
    made, saver = make_batches(2), ModelCheckpoint()
    for x, *_ in made:
        x.fill_(10)
    assert guarded(Confident(), made, saver).stats.skipped_steps == 2
    assert Path(saver.best_model_path).exists()


def test_they_are_if_they_saturate_on_a_row_of_every_batch():
    made = make_batches(4)
    for x, *_ in made:
        x[0] = 10
    assert (halted(Confident(), made, ModelCheckpoint()).checkpoint_path, written()) == (None, [])


def test_a_term_that_has_no_mistakes_left_lays_no_blame():
    class Mines(Confident):
        def loss(self, batch):
            out = self.net(batch[0].abs() + 1)
            return out.square().mean() + out[out < 4].mean()

    assert guarded(Mines(), make_batches(3), saver := ModelCheckpoint()).stats.skipped_steps == 3
    assert Path(saver.best_model_path).exists()


def test_later_checkpoints_need_no_more_replays(recwarn):
    def save(trainer, module):
        calls.clear()
        trainer.save_checkpoint("wrecked.ckpt")
        replayed.append(bool(calls))

    model, calls, replayed = with_dead_units(), [], []
    model.net[0].register_forward_hook(lambda *args: calls.append(True))
    halted(model, make_batches(3), LambdaCallback(on_train_epoch_end=save), max_epochs=3, guard={"patience": 20})
    assert (replayed, written()) == ([True, False, False], [])


def test_a_checkpoint_in_the_loss_scales_first_descent_replays_nothing():
    class Watched(Model):
        def loss(self, batch):
            replays.append(is_replaying())
            return super().loss(batch)

    replays, save = [], at_batch(9, lambda trainer: trainer.save_checkpoint("early.ckpt"), "on_train_batch_start")
    guard = guarded(Watched(), make_batches(10), save, plugins=[amp(2.0**30)], accumulate_grad_batches=2)
    assert (guard.stats.overflows, written(), any(replays)) == (5, ["early.ckpt"], False)


def test_nor_does_it_offer_the_checkpoint_that_they_came_from(recwarn):
    model = Normalizes()
    fit(model, make_batches(20), at_batch(19, model.kill_units)).save_checkpoint("wrecked.ckpt")
    saver = LambdaCallback(on_exception=lambda trainer, *args: trainer.save_checkpoint("failed.ckpt"))
    options = {"guard": {"action": "halt"}, "ckpt_path": "wrecked.ckpt", "max_epochs": 2}
    error = halted(Normalizes(), make_batches(20), saver, **options)
    assert (error.checkpoint_path, written()) == (None, [])
    assert any("no step has passed with these weights" in text for text in ours(recwarn))


@pytest.mark.parametrize(
    ("fault", "diagnose"), [("input", False), ("input", True), ("forward", True), ("backward", True)]
)
def test_it_saves_those_that_bad_data_or_a_replay_clears(fault, diagnose):
    error = halted(
        Model(), make_batches(12, dict.fromkeys(range(12), fault)), guard={"diagnose": diagnose, "fault_window": 10}
    )
    assert_identical(torch.load(error.checkpoint_path, weights_only=True)["state_dict"], Model().state_dict())


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize("snapshots", [1, 3])
@pytest.mark.parametrize(("at", "value"), [(0, 1e3), (1, 1e3), (3, 1e3), (0, 10)])
def test_a_loss_that_blows_up_in_the_first_updates_goes_back_to_the_start(at, value, snapshots, diagnose):
    model = Model(partial(sgd, lr=1e-9, momentum=0))
    settings = {"snapshot_every_n_steps": 10, "diagnose": diagnose, "max_snapshot_gb": (snapshots + 0.5) * 49 * 4 / 1e9}
    guard = guarded(model, make_batches(100), Sabotage([at], value), Sabotage([90]), guard=settings)
    assert guard.stats.rollbacks == 1
    assert held_out_loss(model) == pytest.approx(held_out_loss(Model()), rel=1e-3)


class Scaled(Model):
    def __init__(self, factor):
        super().__init__(partial(sgd, lr=1e-9, momentum=0))
        self.factor = factor

    def loss(self, batch):
        return self.factor * super().loss(batch)


@pytest.mark.parametrize(
    ("factor", "first_batch", "steps"),
    [(1, 1, 100), (1e-3, 1, 100), (1, 30, 27)],
    ids=["a small rise", "under 1", "behind an outlier"],
)
def test_so_does_one_that_only_a_replay_shows(factor, first_batch, steps):
    model, made = Scaled(factor), make_batches(steps)
    made[0][1].mul_(first_batch)
    shift = at_batch(0, lambda trainer: model.net[-1].bias.data.add_(2))
    guarded(model, made, shift, Sabotage([steps - 3]), guard={"snapshot_every_n_steps": 10})
    assert held_out_loss(model) == pytest.approx(held_out_loss(Model()), rel=1e-3)


def test_a_wreck_in_the_first_updates_is_named_though_more_steps_pass():
    guard = guarded(Scaled(1), make_batches(22, {20: "backward"}), Sabotage([0], 1e3), guard={"diagnose": False})
    assert "their norm went from" in one_line(guard.incidents[0])


def test_a_lucky_first_batch_sends_no_rollback_to_the_start():
    model, made = Scaled(1), make_batches(100)
    x, _, gate = made[0]
    made[0] = (x, model.gate(model.net(x), gate).detach() + 0.3, gate)
    guard = guarded(model, made, Sabotage([85, 90]), guard={"snapshot_every_n_steps": 10})
    assert guard.stats.rollbacks == 2
    assert "to step 70" in one_line(guard.incidents[-1])


@pytest.mark.parametrize("first", [0, 1])
def test_a_loss_that_is_warmed_up_is_no_such_case(first):
    class WarmsUp(Model):
        def loss(self, batch):
            return 1000 * min((self.global_step + first) / 10, 1) * super().loss(batch)

    kept = []
    keep = LambdaCallback(on_train_batch_start=lambda trainer, module, *args: kept.append(module.net[0].bias.clone()))
    settings = {"snapshot_every_n_steps": 20, "diagnose": False}
    guarded(WarmsUp(partial(sgd, lr=1e-6)), make_batches(95), keep, Sabotage([90]), guard=settings)
    assert torch.equal(kept[92], kept[60])


@pytest.mark.parametrize(
    ("losses", "level"),
    [([1] + [25] * 19, 1), ([1] * 8 + [8] * 12, 1), ([1] + [8] * 19, 8), ([0.01] + [0.5] * 19, 0.5), (range(20), 9.5)],
    ids=["at once", "after a few steps", "one lucky batch", "under 1", "a warm-up"],
)
def test_the_starting_level(losses, level):
    points = RestorePoints(every=100)
    start = points.add(0, verified=True)
    for loss in losses:
        points.count_update(loss, steady=True)
    assert start.level == level
