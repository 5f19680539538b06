"""Steps with a NaN loss and gradients of 0, as batches without labels give."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import LambdaLR

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import (
    History,
    Manual,
    Model,
    adam,
    assert_identical,
    at_batch,
    decaying,
    fit,
    guarded,
    halted,
    is_finite,
    loader,
    make_batches,
    make_trainer,
    one_line,
    ours,
    sgd,
    training_state,
    without,
)
from tests.recovery.test_harmless_losses import Tagger, answers


class Stream:
    def __init__(self, made):
        self.made = made

    def __iter__(self):
        return iter(self.made)


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize(
    "empty", [[n for n in range(150) if n % 5 > 2], range(25), range(60, 85)], ids=["scattered", "first", "in a row"]
)
def test_empty_batches_cost_no_progress(empty, diagnose):
    made, make_model = answers(150, empty), partial(Tagger, scheduler=decaying)
    actual = training_state(fit(make_model(), made, NanGuardCallback(diagnose=diagnose)))
    assert_identical(actual, training_state(fit(make_model(), without(made, empty))))


MOSTLY = [n for n in range(80) if n % 8]
FIRST_SEVEN = MOSTLY[:7]
"""They pass `max_fault_rate` of a window of 10, and labels follow."""


@pytest.mark.parametrize(("precision", "diagnose"), [("32-true", True), ("16-mixed", False)])
def test_where_they_are_the_rule_they_are_applied(precision, diagnose, recwarn):
    made, guard = answers(80, MOSTLY), NanGuardCallback(fault_window=10, diagnose=diagnose)
    actual = training_state(fit(Tagger(), made, guard, precision=precision))
    assert_identical(actual, training_state(fit(Tagger(), without(made, FIRST_SEVEN), precision=precision)))
    assert (guard.stats.faults, guard.stats.skipped_steps) == (70, 7)
    assert sum("such steps are applied" in text for text in ours(recwarn)) == 1


@pytest.mark.parametrize("saved_after", [5, 24])
def test_a_resume_changes_nothing_about_that(saved_after):
    made, model, whole = answers(80, MOSTLY), Tagger(), Tagger()
    settings = {"fault_window": 10, "diagnose": False}
    fit(Tagger(), made[:saved_after], NanGuardCallback(**settings)).save_checkpoint("saved.ckpt")
    guarded(model, made[saved_after:], guard=settings, ckpt_path="saved.ckpt", max_epochs=2)
    guarded(whole, made, guard=settings)
    assert_identical(model.state_dict(), whole.state_dict())


def test_those_that_are_applied_count_towards_the_next_snapshot():
    settings = {"fault_window": 10, "snapshot_every_n_steps": 16}
    guard = guarded(
        model := Tagger(),
        answers(80, MOSTLY),
        at_batch(75, lambda _: model.net.bias.data.fill_(math.nan)),
        guard=settings,
    )
    assert "to step 57," in one_line(guard.incidents[-1])


def test_a_rate_of_1_skips_them_all():
    made, make_model = answers(80, range(5, 70)), partial(Tagger, scheduler=decaying)
    actual = training_state(
        fit(make_model(), made, NanGuardCallback(fault_window=10, max_fault_rate=1, diagnose=False))
    )
    assert_identical(actual, training_state(fit(make_model(), without(made, range(5, 70)))))


def test_a_long_streak_lets_the_schedule_go_on_and_keeps_the_weights(recwarn):
    history, guard = History(), NanGuardCallback(fault_window=10)
    fit(Tagger(scheduler=decaying), answers(60, range(5, 55)), guard, history)
    before, after = history.states[5], history.states[55]
    assert_identical(after["model"], before["model"])
    assert after["schedulers"][0][0] == 55 - 5
    assert "no trace" not in one_line(guard.incidents[0])
    assert sum("no longer hold back" in text for text in ours(recwarn)) == 1


@pytest.mark.parametrize("empty", [[n for n in range(150) if n % 5], range(115)], ids=["scattered", "in a row"])
def test_a_long_warm_up_ends_about_as_well_as_unguarded(empty):
    def accuracy(*callbacks):
        model = Tagger(partial(adam, lr=0.1), lambda optimizer: LambdaLR(optimizer, lambda step: (step / 150) ** 2))
        fit(model, answers(150, empty), *callbacks)
        return (model.net(x).argmax(1) == x.argmax(1)).float().mean()

    x = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0))
    assert accuracy(NanGuardCallback(fault_window=20, diagnose=False)) > accuracy() - 0.03


@pytest.mark.parametrize("empty", [MOSTLY, range(80)], ids=["mostly", "always"])
def test_one_of_several_optimizers_may_have_them(empty):
    class Masked(Manual):
        def loss(self, batch):
            return super().loss(batch)[None][: self.trainer.fit_loop.batch_idx not in empty].mean()

    made, model, plain = make_batches(80), Masked(), Masked()
    guard = guarded(model, made, guard={"fault_window": 10})
    assert guard.stats.skipped_steps == 6
    fit(plain, without(made, empty[:6]))
    assert_identical(model.critic.state_dict(), plain.critic.state_dict())


def test_an_optimizer_that_cannot_take_them_costs_one_rollback():
    class Normalized(torch.optim.SGD):
        def step(self, closure):
            loss = closure()
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.1 * weight.grad / weight.grad.norm()
            return loss

    guard = guarded(model := Tagger(Normalized), answers(80, MOSTLY), guard={"fault_window": 10})
    assert guard.stats.rollbacks == 1
    assert is_finite(model.state_dict())


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize("empty", [range(20), range(25, 45), range(40, 60)], ids=["first", "between", "last"])
def test_sorted_data_may_have_more_empty_batches_in_a_row_than_the_window_allows(empty, diagnose):
    made, model, plain = answers(60, empty), Tagger(), Tagger()
    guarded(model, made, guard={"diagnose": diagnose, "fault_window": 10, "patience": 4}, max_epochs=2)
    fit(plain, without(made, empty) + made)
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("epochs", "empty"), [(1, range(45)), (1, range(5, 59)), (3, range(1, 60))])
@pytest.mark.parametrize("has_length", [True, False])
def test_most_of_the_data_may_be_empty(epochs, empty, has_length):
    made, model, plain = answers(60, empty), Tagger(), Tagger()
    data = loader(made) if has_length else Stream(made)
    make_trainer(NanGuardCallback(fault_window=10), max_epochs=epochs).fit(model, data)
    fit(plain, without(made, empty) + made * (epochs - 1))
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize("empty", [[0], [1], [1, 2, 3], [0, 2, 4]], ids=str)
def test_whole_epochs_may_be_without_labels(empty, diagnose):
    class Shards(Tagger):
        def train_dataloader(self):
            return loader(answers(20, range(20) if self.current_epoch in empty else ()))

    model, plain, guard = Shards(), Tagger(), NanGuardCallback(fault_window=10, diagnose=diagnose)
    make_trainer(guard, max_epochs=5, reload_dataloaders_every_n_epochs=1).fit(model)
    labelled, unlabelled = answers(20, ()), answers(20, range(20))
    fit(plain, (labelled + unlabelled) * 2 if empty == [0, 2, 4] else labelled * (5 - len(empty)))
    assert_identical(model.state_dict(), plain.state_dict())


def test_so_may_the_first_ones_after_a_resume_from_an_unguarded_run():
    fit(Tagger(), answers(20, ())).save_checkpoint("plain.ckpt")
    options = {"guard": {"fault_window": 10}, "ckpt_path": "plain.ckpt", "max_epochs": 4}
    assert guarded(Tagger(), answers(20, range(20)), **options).stats.steps == 60


@pytest.mark.parametrize("diagnose", [True, False])
def test_few_labels_under_accumulation_do_not_halt_the_start(diagnose):
    made = answers(200, [index for index in range(200) if index % 13])
    guard = guarded(Tagger(), made, guard={"diagnose": diagnose}, accumulate_grad_batches=2)
    assert guard.stats.skipped_steps == 65 - 7  # Ten of the first 65 have labels, and three of those make the history.
    assert guard.stats.rollbacks == 0


@pytest.mark.parametrize(
    ("labelled", "epochs", "faults"), [(10, 1, 30), (0, 1, 40), (0, 50, 80)], ids=["the rest", "all", "every epoch"]
)
def test_labels_that_do_not_come_back_halt_the_run_with_its_weights(labelled, epochs, faults):
    made, model, plain = answers(40, range(labelled, 40)), Tagger(), Tagger()
    error = halted(model, made, guard={"fault_window": 10}, max_epochs=epochs)
    fit(plain, made[:labelled])
    assert error.incident.count == faults
    assert_identical(model.state_dict(), plain.state_dict())


def test_a_stream_without_any_labels_halts_after_two_epochs():
    guard = NanGuardCallback(fault_window=10)
    with pytest.raises(TrainingHaltedError):
        make_trainer(guard, max_epochs=-1).fit(Tagger(), Stream(answers(30, range(30))))
    assert guard.stats.faults == 60


def divided_in_place(z):
    total = z.sum()
    total /= (z > 0).sum()
    return total


MEANS = {
    "selection": lambda z: z[z > 0].mean(),
    "sum and count": lambda z: z.sum() / (z > 0).sum(),
    "in place": divided_in_place,
    "reciprocal": lambda z: z.sum() * (1 / (z > 0).sum()),
    "per column": lambda z: z.repeat(1, 3)[z[:, 0] > 0].mean(0).sum(),
    "columns and counts": lambda z: (z.repeat(1, 3).sum(0) / (z > 0).repeat(1, 3).float().sum(0)).sum(),
    "logsumexp": lambda z: z[z > 0].logsumexp(0),
    "log of the mean": lambda z: z[z > 0].exp().mean().log(),
}


def hinge(out, y):
    return F.relu(1 - out * y.sign())


class Hinge(Model):
    def __init__(self, mean=MEANS["selection"]):
        super().__init__(partial(adam, lr=0.1))
        self.mean = mean

    def loss(self, batch):
        return self.mean(hinge(self.net(batch[0]), batch[1]))

    def has_learned(self, made):
        return all(torch.equal(self.net(x).sign(), y.sign()) for x, y, _ in made)


@pytest.mark.parametrize("mean", MEANS)
def test_a_margin_loss_that_has_no_mistakes_left(mean):
    made = make_batches(2)
    guard = guarded(model := Hinge(MEANS[mean]), made, max_epochs=80)
    assert guard.stats.skipped_steps > 60
    assert guard.stats.rollbacks == 0
    assert model.has_learned(made)


@pytest.mark.parametrize("is_resumed", [True, False])
def test_so_may_one_that_had_none_when_the_fit_began(is_resumed):
    made, model = make_batches(2), Hinge()
    fit(model, made, NanGuardCallback(), max_epochs=20).save_checkpoint("learned.ckpt")
    options = {"guard": {"fault_window": 10}, "ckpt_path": "learned.ckpt" if is_resumed else None}
    before = copy.deepcopy(model.state_dict())
    assert guarded(model, made, max_epochs=45, **options).stats.steps == 90
    assert_identical(model.state_dict(), before)


def test_a_term_with_no_mistakes_left_does_not_make_another_fault_a_wreck():
    class TwoTerms(Hinge):
        def loss(self, batch):
            out = self.gate(self.net(batch[0]), batch[2])
            return F.mse_loss(out, 2 * batch[1].sign()) + self.mean(hinge(out, batch[1]))

    made = make_batches(2) * 40 + make_batches(1, {0: "backward"})
    guard = guarded(model := TwoTerms(), made)
    assert (guard.stats.faults > 40, guard.stats.rollbacks) == (True, 0)
    assert model.has_learned(made)


def test_weights_that_start_small_and_grow_fast_are_no_wreck():
    class Table(Model):
        def __init__(self):
            super().__init__(partial(adam, lr=0.1))
            self.net = torch.nn.Linear(200, 1, bias=False)
            self.net.weight.data.fill_(0.01)

        def loss(self, batch):
            margins = 2 - self.net.weight
            return margins[margins > 0].mean()

    guard = guarded(model := Table(), make_batches(45))
    assert (guard.stats.skipped_steps > 10, guard.stats.rollbacks) == (True, 0)
    assert model.net.weight.min() > 2


def test_the_logarithm_of_a_negative_scalar_is_no_mean_over_nothing():
    class Gaussian(Model):
        def __init__(self):
            super().__init__(partial(sgd, lr=1e-3))
            self.variance = torch.nn.Parameter(torch.ones(()))

        def loss(self, batch):
            return super().loss(batch) / self.variance + self.variance.log()

    model = Gaussian()
    flip = at_batch(10, lambda trainer: model.variance.data.fill_(-0.01))
    assert guarded(model, make_batches(30), flip).stats.rollbacks == 1
    assert model.variance > 0


def test_a_mean_over_nothing_that_reaches_the_gradients_is_a_wreck():
    class Routes(Model):
        def loss(self, batch):
            chosen = batch[0][self.net[0](batch[0])[:, 0] > -10]
            return self.net(chosen.mean(0, keepdim=True)).square().sum()

    model = Routes()
    collapse = at_batch(10, lambda trainer: model.net[0].bias.data[0].fill_(-15))
    assert guarded(model, make_batches(30), collapse).stats.rollbacks == 1


class Normalizes(Model):
    """Dead units give a NaN loss and gradients of 0 too."""

    def loss(self, batch):
        hidden = F.relu(self.net[0](batch[0]) + 2)
        return (hidden / hidden.norm(dim=1, keepdim=True))[:, 0].mean()

    def kill_units(self, *args):
        self.net[0].weight.data.zero_()
        self.net[0].bias.data.fill_(-2.5)


def test_dead_units_are_no_such_success():
    model = Normalizes()
    assert guarded(model, make_batches(30), at_batch(10, model.kill_units)).stats.rollbacks == 1


@pytest.mark.parametrize("dies_at", [35, 76], ids=["in mid-run", "at the end"])
def test_nor_do_they_hide_among_empty_steps_that_are_applied(dies_at):
    made = [
        tuple(tensor[: 0 if index in MOSTLY else 6] for tensor in each) for index, each in enumerate(make_batches(80))
    ]
    model, saver = Normalizes(), ModelCheckpoint()
    settings = {"fault_window": 10, "snapshot_every_n_steps": 2}
    assert guarded(model, made, at_batch(dies_at, model.kill_units), saver, guard=settings).stats.rollbacks == 1
    assert model.loss(made[0]).isfinite()
    assert_identical(torch.load(saver.best_model_path, weights_only=True)["state_dict"], model.state_dict())
