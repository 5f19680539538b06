"""Code that cleans gradients after the guard's check. Plain Lightning trains with it, and so must a guarded run."""

import pytest
import torch

from tests.helpers import (
    Manual,
    Model,
    adam,
    assert_identical,
    decaying,
    fit,
    guarded,
    halted,
    make_batches,
    ours,
    training_state,
    without,
)


def clean(optimizer, *args):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad.nan_to_num_(0, 0, 0)


class InClipping(Model):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.log("clipped", 1.0)
        clean(optimizer)


class Cleaning(torch.optim.AdamW):
    def step(self, closure=None):
        loss = closure and closure()
        clean(self)
        super().step()
        return loss


def with_hook(weights):
    (optimizer := adam(weights)).register_step_pre_hook(clean)
    return optimizer


class Raw(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


CLEANERS = {
    "clipping": lambda: InClipping(adam, decaying, batch_norm=True),
    "optimizer": lambda: Model(Cleaning, decaying),
    "manual": lambda: Manual(optimizer=Cleaning),
    "raw": lambda: Raw(Cleaning),
    "hook": lambda: Raw(with_hook),
}


@pytest.mark.parametrize("where", CLEANERS)
@pytest.mark.parametrize("first", [0, 6])
def test_gradients_that_are_cleaned_are_applied_once_their_faults_persist(where, first, recwarn):
    made, model = make_batches(30, dict.fromkeys(range(first, 30), "backward")), CLEANERS[where]()
    guard = guarded(model, made, guard={"patience": 4})
    plain = fit(CLEANERS[where](), without(made, range(first, first + 4)))
    assert_identical(training_state(model.trainer), training_state(plain))
    assert (guard.stats.skipped_steps, guard.stats.rollbacks) == (4, 0)
    assert sum("In a trial update" in text for text in ours(recwarn)) == 1


def test_scattered_ones_do_not_halt_the_run():
    made = make_batches(40, {index: "backward" for index in range(40) if index % 3})
    assert guarded(InClipping(), made, guard={"fault_window": 10}).stats.skipped_steps == 6


class Adaptive(Model):
    """Clips at a running mean of the norm, which one NaN would spoil for good."""

    usual = 1.0

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), self.usual, error_if_nonfinite=self.is_strict)
        self.usual = 0.9 * self.usual + 0.1 * norm.item()


class Skipping(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        if all(weight.grad.isfinite().all() for weight in self.param_groups[0]["params"]):
            super().step()
        return loss


@pytest.mark.parametrize("is_strict", [False, True], ids=["spoils the weights", "raises"])
def test_a_trial_that_fails_leaves_no_trace(is_strict):
    made, model, plain = make_batches(24, dict.fromkeys(range(6, 18), "backward")), Adaptive(adam), Adaptive(adam)
    model.is_strict = plain.is_strict = is_strict
    assert guarded(model, made, guard={"patience": 4}).stats.rollbacks == 0
    assert_identical(training_state(model.trainer), training_state(fit(plain, without(made, range(6, 18)))))


@pytest.mark.parametrize(
    ("make", "keywords"),
    [(lambda: Model(Skipping), {}), (InClipping, {"diagnose": False}), (InClipping, {"action": "halt"})],
    ids=["an optimizer that only skips", "no replays", "halt"],
)
def test_otherwise_they_halt_it(make, keywords):
    error = halted(make(), make_batches(20, dict.fromkeys(range(20), "backward")), guard=keywords)
    assert error.incident.count == 10
