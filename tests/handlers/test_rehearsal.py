"""Code that cleans gradients after the guard's check. Plain Lightning trains with it, and so must a guarded run."""

import lightning.pytorch as pl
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
from tests.recovery.test_update import Raw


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
    guard = guarded(model, made, guard={"patience": 4, "fault_window": 6})
    plain = fit(CLEANERS[where](), without(made, range(first, first + 4)))
    assert_identical(training_state(model.trainer), training_state(plain))
    assert (guard.stats.skipped_steps, guard.stats.rollbacks) == (4, 0)
    assert sum("In a trial update" in text for text in ours(recwarn)) == 1


def test_scattered_ones_do_not_halt_the_run():
    made = make_batches(40, {index: "backward" for index in range(40) if index % 3})
    assert guarded(InClipping(), made, guard={"fault_window": 10}).stats.skipped_steps == 6


class Clipper(pl.Callback):
    def __init__(self):
        self.norms = [1.0]


class Adaptive(Model):
    """Clips at means of the norm, which it keeps in several places. One NaN would spoil them for good."""

    def __init__(self, is_strict):
        super().__init__(adam)
        self.is_strict, self.mean = is_strict, torch.tensor(1.0)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        norm = torch.nn.utils.clip_grad_norm_(self.parameters(), self.mean.item(), error_if_nonfinite=self.is_strict)
        self.mean.lerp_(norm, 0.1)
        vars(optimizer).setdefault("mean", torch.tensor(1.0)).lerp_(norm, 0.1)
        self.trainer.callbacks[0].norms.append(norm.item())

    def means(self):
        return [self.mean, self.trainer.optimizers[0].mean, self.trainer.callbacks[0].norms]


class Skipping(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        if all(weight.grad.isfinite().all() for weight in self.param_groups[0]["params"]):
            super().step()
        return loss


@pytest.mark.parametrize("is_strict", [False, True], ids=["spoils the weights", "raises"])
def test_a_trial_that_fails_leaves_no_trace(is_strict):
    made = make_batches(24, dict.fromkeys(range(6, 24), "backward"))
    model, plain = Adaptive(is_strict), Adaptive(is_strict)
    error = halted(model, made, Clipper(), guard={"fault_window": 10})
    fit(plain, made[:6], Clipper())
    assert_identical([training_state(model.trainer), model.means()], [training_state(plain.trainer), plain.means()])
    assert error.incident.count == 6


def test_no_trial_is_made_while_skipping_will_do():
    class Counting(InClipping):
        def configure_gradient_clipping(self, *args, **kwargs):
            calls.append(self.global_step)

    calls = []
    guarded(Counting(), make_batches(30, dict.fromkeys(range(5, 28), "backward")))
    assert calls == [0, 1, 2, 3, 4, 28, 29]


@pytest.mark.parametrize(
    ("make", "keywords"),
    [(lambda: Model(Skipping), {}), (InClipping, {"diagnose": False}), (InClipping, {"action": "halt"})],
    ids=["an optimizer that only skips", "no replays", "halt"],
)
def test_otherwise_they_halt_it(make, keywords):
    error = halted(make(), make_batches(20, dict.fromkeys(range(20), "backward")), guard=keywords)
    assert error.incident.count == 10
