"""A loss that is not finite, with gradients that are. Plain Lightning learns from those, and so must a guarded run."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
    Manual,
    Model,
    adam,
    amp,
    assert_identical,
    fit,
    guarded,
    halted,
    is_finite,
    make_batches,
    one_line,
    ours,
    without,
)


class Tagger(Model):
    def __init__(self, optimizer=adam, scheduler=None):
        super().__init__(optimizer, scheduler)
        self.net = nn.Linear(4, 4)

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def answers(count, cut_off):
    """All labels of an answer that is cut off are ignored. Its loss is 0/0, and its gradient is 0."""
    made = [(x, x.argmax(1)) for x, *_ in make_batches(count)]
    return [(x, y.fill_(-100) if index in cut_off else y) for index, (x, y) in enumerate(made)]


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
    assert "Some repeats were applied" in one_line(guard.incidents[0])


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


def test_the_verdict_tells_skipped_faults_from_harmless_ones(recwarn):
    class Both(Model):
        def loss(self, batch):
            return super().loss(batch) + TERMS["empty mean"](batch[0])

    guarded(Both(), make_batches(40, dict.fromkeys(range(7, 40, 4), "input")))
    assert "12 of the last 40 steps were faults that were skipped" in ours(recwarn)[-1]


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


def test_inf_that_keeps_coming_is_left_to_clipping_by_value(recwarn):
    class Penalized(Model):
        def loss(self, batch):
            bias = self.net[0].bias
            return super().loss(batch) + (bias - bias.detach())[0].sqrt()

    guard = guarded(model := Penalized(), make_batches(30), gradient_clip_val=0.1, gradient_clip_algorithm="value")
    assert (guard.stats.skipped_steps, guard.stats.rollbacks) == (3, 0)
    assert is_finite(model.state_dict())
    assert sum("clipping by value" in str(warning) for warning in ours(recwarn)) == 1
