"""A loss that is not finite, with gradients that are. Plain Lightning learns from those, and so must a guarded run."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import (
    Manual,
    Model,
    adam,
    amp,
    assert_identical,
    at_batch,
    fit,
    guarded,
    halted,
    is_finite,
    loader,
    make_batches,
    make_trainer,
    one_line,
    ours,
    without,
)


class Tagger(Model):
    def __init__(self):
        super().__init__(adam)
        self.net = nn.Linear(4, 4)

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def answers(count, cut_off):
    """All labels of an answer that is cut off are ignored. Its loss is 0/0, and its gradient is 0."""
    made = [(x, x.argmax(1)) for x, *_ in make_batches(count)]
    return [(x, y.fill_(-100) if index in cut_off else y) for index, (x, y) in enumerate(made)]


class Stream:
    def __init__(self, made):
        self.made = made

    def __iter__(self):
        return iter(self.made)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_answers_that_are_cut_off_under_accumulation(precision):
    made, model, plain = answers(120, range(13, 120, 3)), Tagger(), Tagger()
    guard = guarded(model, made, accumulate_grad_batches=4, precision=precision)
    fit(plain, made, accumulate_grad_batches=4, precision=precision)
    assert_identical(model.state_dict(), plain.state_dict())
    assert (guard.stats.faults, guard.stats.skipped_steps) == (27, 0)
    assert "Applied the update" in one_line(guard.incidents[0])


def test_a_run_whose_every_loss_is_nan_learns():
    guard = guarded(Tagger(), answers(120, range(0, 120, 2)), accumulate_grad_batches=2)
    assert (guard.stats.skipped_steps, guard.stats.rollbacks) == (3, 0)


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize(
    "empty", [[n for n in range(150) if n % 5 > 1], range(25), range(60, 85)], ids=["scattered", "first", "in a row"]
)
def test_empty_batches_cost_no_progress(empty, diagnose):
    made, model, plain = answers(150, empty), Tagger(), Tagger()
    guarded(model, made, guard={"diagnose": diagnose})
    fit(plain, without(made, empty))
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize("empty", [range(20), range(25, 45), range(40, 60)], ids=["first", "between", "last"])
def test_sorted_data_may_have_more_empty_batches_in_a_row_than_the_window_allows(empty, diagnose):
    made, model, plain = answers(60, empty), Tagger(), Tagger()
    guarded(model, made, guard={"diagnose": diagnose, "fault_window": 10, "patience": 4}, max_epochs=2)
    fit(plain, without(made, empty), max_epochs=2)
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("epochs", "empty"), [(1, range(45)), (1, range(5, 59)), (3, range(1, 60))])
@pytest.mark.parametrize("has_length", [True, False])
def test_most_of_the_data_may_be_empty(epochs, empty, has_length):
    made, model, plain = answers(60, empty), Tagger(), Tagger()
    data = loader(made) if has_length else Stream(made)
    make_trainer(NanGuardCallback(fault_window=10), max_epochs=epochs).fit(model, data)
    fit(plain, without(made, empty), max_epochs=epochs)
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize("empty", [[0], [1], [1, 2, 3], [0, 2, 4]], ids=str)
def test_whole_epochs_may_be_without_labels(empty, diagnose):
    class Shards(Tagger):
        def train_dataloader(self):
            return loader(answers(20, range(20) if self.current_epoch in empty else ()))

    model, plain, guard = Shards(), Tagger(), NanGuardCallback(fault_window=10, diagnose=diagnose)
    make_trainer(guard, max_epochs=5, reload_dataloaders_every_n_epochs=1).fit(model)
    fit(plain, answers(20, ()), max_epochs=5 - len(empty))
    assert_identical(model.state_dict(), plain.state_dict())


def test_so_may_the_first_ones_after_a_resume_from_an_unguarded_run():
    fit(Tagger(), answers(20, ())).save_checkpoint("plain.ckpt")
    options = {"guard": {"fault_window": 10}, "ckpt_path": "plain.ckpt", "max_epochs": 4}
    assert guarded(Tagger(), answers(20, range(20)), **options).stats.steps == 60


@pytest.mark.parametrize("diagnose", [True, False])
def test_few_labels_under_accumulation_do_not_halt_the_start(diagnose):
    made = answers(200, [index for index in range(200) if index % 13])
    guard = guarded(Tagger(), made, guard={"diagnose": diagnose}, accumulate_grad_batches=2)
    assert (guard.stats.steps - guard.stats.skipped_steps, guard.stats.rollbacks) == (16 - 3, 0)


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


TERMS = {
    "empty mean": lambda out: out[out > math.inf].mean(),
    "constant": lambda out: torch.tensor(0.0).log(),
    "detached": lambda out: out.detach()[0, :1].std(),
}


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize("term", TERMS)
def test_a_term_without_a_gradient_is_applied_and_kept_out_of_the_means(kind, term):
    class WithATerm(kind):
        def __init__(self):
            super().__init__(batch_norm=True)
            self.finite = []

        def loss(self, batch):
            loss = super().loss(batch)
            if self.trainer.fit_loop.batch_idx in range(5, 20):
                loss = loss + TERMS[term](self.net[0].weight)
            else:
                self.finite.append(loss.item())
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1)
            return loss

    model, plain, guard = WithATerm(), WithATerm(), NanGuardCallback()
    trainer = fit(model, make_batches(24), guard)
    fit(plain, make_batches(24))
    assert_identical(model.state_dict(), plain.state_dict())
    assert trainer.callback_metrics["loss"] == pytest.approx(sum(plain.finite) / 9)
    assert (guard.stats.faults, guard.stats.rollbacks) == (15, 0)


def test_huge_gradients_beside_a_nan_loss_are_not_applied():
    class Huge(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * 1e6 + math.nan if batch_idx == 6 else self.loss(batch)

    made, model, plain = make_batches(9), Huge(), Model()
    guarded(model, made)
    fit(plain, without(made, [6]))
    assert_identical(model.state_dict(), plain.state_dict())


class EmptyTerm(Model):
    """Every loss is NaN. From step 30 on it weighs `factor` times as much."""

    def __init__(self, factor=1):
        super().__init__(adam)
        self.factor = factor

    def loss(self, batch):
        return super().loss(batch) * (self.factor if self.global_step >= 30 else 1) + TERMS["empty mean"](batch[0])


def test_an_overflow_beside_a_nan_loss_lowers_the_scale():
    guard = guarded(EmptyTerm(), make_batches(40), plugins=[amp(2.0**28)])
    assert guard.stats.skipped_steps < 20
    assert guard.stats.rollbacks == 0


def test_a_lasting_rise_of_the_gradients_beside_a_nan_loss_becomes_ordinary(recwarn):
    guard = guarded(EmptyTerm(factor=50), make_batches(60))
    assert guard.stats.skipped_steps <= 12
    assert guard.stats.rollbacks == 0
    assert "Non-finite loss on" in str(ours(recwarn)[-1])


class Auxiliary(Model):
    """Between two steps there are no labels, and what is left of the loss weighs `factor` times as much."""

    def __init__(self, factor, steps):
        super().__init__(adam)
        self.factor, self.steps = factor, steps

    def loss(self, batch):
        loss = super().loss(batch)
        return self.factor * loss + TERMS["empty mean"](batch[0]) if self.global_step in self.steps else loss


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize(("factor", "steps"), [(40, range(30, 70)), (1e5, range(60))], ids=["later", "at the start"])
def test_larger_gradients_in_a_stretch_without_labels_do_not_end_the_run(factor, steps, diagnose):
    guard = guarded(Auxiliary(factor, steps), make_batches(80), guard={"fault_window": 30, "diagnose": diagnose})
    assert (guard.stats.steps, guard.stats.rollbacks) == (80, 0)
    assert 15 <= guard.stats.skipped_steps < 30


def test_huge_ones_halt_it_with_its_weights():
    model, plain = Auxiliary(1e6, range(10, 70)), Model(adam)
    halted(model, make_batches(80), guard={"fault_window": 30})
    fit(plain, make_batches(10))
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("mean", [lambda z: z[z > 0].mean(), lambda z: z.sum() / (z > 0).sum()])
def test_a_margin_loss_that_has_no_mistakes_left(mean):
    class Hinge(Model):
        def loss(self, batch):
            return mean(F.relu(1 - self.net(batch[0]) * batch[1].sign()))

    made = make_batches(2)
    guard = guarded(model := Hinge(partial(adam, lr=0.1)), made, max_epochs=80)
    assert guard.stats.skipped_steps > 60
    assert guard.stats.rollbacks == 0
    assert all(torch.equal(model.net(x).sign(), y.sign()) for x, y, _ in made)


def test_dead_units_are_no_such_success():
    class Normalizes(Model):
        def loss(self, batch):
            hidden = F.relu(self.net[0](batch[0]) + 2)
            return (hidden / hidden.norm(dim=1, keepdim=True))[:, 0].mean()

    def kill(trainer):
        model.net[0].weight.data.zero_()
        model.net[0].bias.data.fill_(-2.5)

    model = Normalizes()
    assert guarded(model, make_batches(30), at_batch(10, kill)).stats.rollbacks == 1


def test_inf_that_keeps_coming_is_left_to_clipping_by_value(recwarn):
    class Penalized(Model):
        def loss(self, batch):
            bias = self.net[0].bias
            return super().loss(batch) + (bias - bias.detach())[0].sqrt()

    guard = guarded(model := Penalized(), make_batches(30), gradient_clip_val=0.1, gradient_clip_algorithm="value")
    assert (guard.stats.skipped_steps, guard.stats.rollbacks) == (3, 0)
    assert is_finite(model.state_dict())
    assert sum("clipping by value" in str(warning) for warning in ours(recwarn)) == 1
