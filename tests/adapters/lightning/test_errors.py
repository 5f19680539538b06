"""A NaN that raises before there is a loss, and exceptions that have nothing to do with one."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_nanguard import NanGuardCallback, TrainingHaltedError, replay
from tests.helpers import (
    BAD_ROW,
    Manual,
    Model,
    Sabotage,
    adam,
    assert_identical,
    decaying,
    fit,
    guarded,
    is_finite,
    line_of,
    make_batches,
    training_state,
    without,
)


def likelihood(out, y):
    return -torch.distributions.Normal(out, 1.0, validate_args=True).log_prob(y).mean()


def cross_entropy(out, y):
    return F.binary_cross_entropy(out.float().sigmoid(), (y > 0).float())


def factorization(out, y):
    return torch.linalg.cholesky(out @ out.T + torch.eye(len(out))).diag().log().sum()


def sampling(out, y):
    choice = torch.multinomial(torch.cat([out, y], 1).softmax(1), 1, generator=torch.Generator().manual_seed(0))
    return (out - choice).square().mean()


def box_assert(out, y):
    assert (out + 1 > out).all(), "a box has no width"
    return F.mse_loss(out, y)


def check_in_numpy(out, y):
    np.asarray_chkfinite(out.detach().numpy())
    return F.mse_loss(out, y)


def check_of_the_loss(out, y):
    if not math.isfinite(loss := F.mse_loss(out, y).item()):
        raise Exception(f"the loss is {loss}, and the outputs reach {out.max()}")
    return F.mse_loss(out, y)


def constant_instead(out, y):
    loss = F.mse_loss(out, y)
    return loss if loss.isfinite() else torch.tensor(1e9)  # Backward then raises.


def check_of_a_gradient(out, y):
    out.register_hook(lambda gradient: torch._assert(gradient.isfinite().all(), "a bad gradient"))  # noqa: SLF001
    return F.mse_loss(out, y)


CRITERIA = [
    likelihood,
    cross_entropy,
    factorization,
    sampling,
    box_assert,
    check_in_numpy,
    check_of_the_loss,
    constant_instead,
    check_of_a_gradient,
]


class Raising(Model):
    def __init__(self, criterion=likelihood, **options):
        super().__init__(**options)
        self.criterion = criterion

    def loss(self, batch):
        x, y, gate = batch
        return self.criterion(self.gate(self.net(x), gate), y)


class RaisingManual(Raising, Manual):
    pass


@pytest.mark.parametrize("criterion", CRITERIA)
def test_it_is_skipped_without_a_trace_and_explained(criterion):
    def run(made, *callbacks):
        return training_state(fit(Raising(criterion, optimizer=adam, scheduler=decaying), made, *callbacks))

    made, guard = make_batches(6, {0: "input", 4: "input"}), NanGuardCallback(save_reproductions=1)
    assert_identical(run(made, guard), run(without(made, [0, 4])))
    (incident,) = guard.incidents
    assert (incident.count, incident.action, incident.cause.phase, incident.cause.rows) == (
        2,
        "skip",
        "input",
        (BAD_ROW,),
    )
    assert "Caught the exception" in str(incident)
    assert replay(incident.path, Raising(criterion)) == incident.cause


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize(("kind", "accumulate"), [(Raising, 1), (Raising, 3), (RaisingManual, 1)])
def test_in_every_kind_of_loop(kind, accumulate, precision):
    def run(made, *callbacks):
        model = kind(check_of_the_loss, scheduler=decaying, batch_norm=True)
        return training_state(fit(model, made, *callbacks, precision=precision, accumulate_grad_batches=accumulate))

    made, guard = make_batches(9, {4: "forward"}), NanGuardCallback()
    assert_identical(run(made, guard), run(without(made, [4] if accumulate == 1 else [3, 4, 5])))
    (incident,) = guard.incidents
    assert (incident.total_batch_idx, incident.cause.op, incident.cause.line) == (4, "log", line_of("forward culprit"))
    assert re.search(r"Exception at test_errors.py:\d+: the loss is inf", incident.cause.evidence)
    assert incident.parameters == ()


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize(
    ("hook", "phase"),
    [("on_before_backward", "forward"), ("on_after_backward", "backward"), ("on_before_optimizer_step", "backward")],
)
def test_a_check_in_one_of_the_modules_hooks(hook, phase, precision):
    def check(self, *given):
        if not is_finite([given[0]] if hook == "on_before_backward" else [each.grad for each in self.parameters()]):
            raise FloatingPointError

    def run(made, *callbacks):
        return training_state(fit(type("Checking", (Model,), {hook: check})(), made, *callbacks, precision=precision))

    made, guard = make_batches(5, {2: phase}), NanGuardCallback()
    assert_identical(run(made, guard), run(without(made, [2])))
    assert (guard.incidents[0].cause.phase, guard.incidents[0].cause.line) == (phase, line_of(f"{phase} culprit"))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_histogram_of_the_gradients(precision):
    def draw(trainer, module, optimizer):
        trainer.logger.experiment.add_histogram("gradient", module.net[0].weight.grad)

    def run(made, *callbacks):
        options = {"precision": precision, "logger": TensorBoardLogger("logs")}
        return training_state(fit(Model(), made, *callbacks, **options))

    made, guard = make_batches(5, {2: "input"}), NanGuardCallback()
    hook = LambdaCallback(on_before_optimizer_step=lambda *args: args[0].global_step == 2 and draw(*args))
    with pytest.warns(UserWarning, match="a hook raised on non-finite gradients"):
        assert_identical(run(made, guard, hook), run(without(made, [2])))
    assert guard.incidents[0].cause.phase == "input"


def test_a_scale_that_has_sunk_to_zero_is_rolled_back(checked_distributions):
    def narrow(out, y):
        return -torch.distributions.Normal(out.tanh(), (-out.abs()).exp()).log_prob(y).mean()

    guard = guarded(Raising(narrow), make_batches(20), Sabotage([4], 1e6))
    assert (guard.stats.rollbacks, guard.incidents[-1].cause.phase) == (1, "divergence")


def test_a_value_that_a_distribution_refuses_and_would_survive_is_raised(checked_distributions):
    with pytest.raises(ValueError, match="support"):
        guarded(Raising(lambda out, y: -torch.distributions.Bernoulli(logits=out).log_prob(y).mean()), make_batches(2))


def test_clipping_that_raises_in_a_manual_step():
    class Clipping(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1, error_if_nonfinite=True)
            self.optimizers().step()

    made, guard = make_batches(5, {2: "backward"}), NanGuardCallback()
    assert_identical(training_state(fit(Clipping(), made, guard)), training_state(fit(Clipping(), without(made, [2]))))
    assert guard.incidents[0].cause.op == "sqrt"


def test_later_hooks_get_an_output_of_the_usual_form_that_is_nan():
    class Telling(Raising):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "predictions": self.net(batch[0]).detach()}

    seen = []
    look = LambdaCallback(on_train_batch_end=lambda *args: seen.append(args[2]["predictions"].isnan().all().item()))
    guarded(Telling(), make_batches(3, {1: "input"}), look)
    assert seen == [False, True, False]


@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_weights_that_raise_are_rolled_back(value):
    guard = guarded(Raising(check_of_the_loss), make_batches(20), Sabotage([4], value))
    assert guard.stats.rollbacks == 1


def test_a_halt_is_raised_from_it():
    with pytest.raises(TrainingHaltedError) as halt:
        guarded(Raising(), make_batches(9, {4: "input", 5: "input"}), guard={"action": "halt", "patience": 2})
    assert isinstance(halt.value.__cause__, ValueError)


@pytest.mark.parametrize("keywords", [{"action": "warn"}, {"catch_errors": False}], ids=str)
@pytest.mark.parametrize("criterion", [likelihood, constant_instead])
def test_where_it_is_not_to_be_caught_it_carries_the_report(keywords, criterion):
    guard = NanGuardCallback(**keywords)
    with pytest.raises((ValueError, RuntimeError)) as raised:
        fit(Raising(criterion), make_batches(5, {2: "input"}), guard)
    (incident,) = guard.incidents
    assert raised.value.__notes__ == [str(incident)]
    assert (incident.action, incident.cause.phase, guard.stats.faults) == ("warn", "input", 1)


def typo(out, y):
    return {}["typo"]


def wrong_shapes(out, y):
    return y[:4] + out


def out_of_memory(out, y):
    if out.isnan().any():
        raise torch.OutOfMemoryError


def objects_to_the_mask(out, y):
    assert torch.zeros(2).masked_fill(torch.tensor([True, False]), -math.inf).isfinite().all()


@pytest.mark.parametrize(
    ("bug", "kind", "fault"),
    [
        (typo, KeyError, None),
        (typo, KeyError, "input"),
        (wrong_shapes, RuntimeError, None),
        (wrong_shapes, RuntimeError, "input"),
        (out_of_memory, torch.OutOfMemoryError, "input"),
    ],
)
def test_any_other_exception_goes_on_unchanged(bug, kind, fault):
    """Every batch has a masked NaN label and a -inf mask."""

    class Buggy(Model):
        def training_step(self, batch, batch_idx):
            out, y = self.net(batch[0]), batch[1].index_fill(0, torch.tensor(0), math.nan)
            share = out.masked_fill(y.isnan(), -math.inf).softmax(0)
            if batch_idx == 2:
                bug(out, y)
            return F.mse_loss(out[1:] + share[1:], y[1:])

    guard = NanGuardCallback()
    with pytest.raises(kind) as raised:
        fit(Buggy(), make_batches(4, {2: fault}), guard)
    assert not hasattr(raised.value, "__notes__")
    assert raised.value.__context__ is None
    assert not guard.incidents


@pytest.mark.parametrize(
    ("step", "kind"),
    [(lambda out, y: out[:, 0] - y[~y.isnan()], RuntimeError), (lambda out, y: y.nan_to_nun(), AttributeError)],
    ids=["a selection of another shape", "a typo"],
)
def test_a_bug_in_the_code_that_handles_missing_labels_is_no_tie(step, kind):
    class Buggy(Model):
        def training_step(self, batch, batch_idx):
            y = batch[0][:, 1]
            return step(self.net(batch[0].nan_to_num()), y).mean() if y.isnan().any() else self.loss(batch)

    with pytest.raises(kind):
        guarded(Buggy(), make_batches(3, {1: "input"}))


def test_a_shape_bug_that_only_a_missing_label_shows_is_no_tie():
    class Buggy(Model):
        def training_step(self, batch, batch_idx):
            y = batch[0][:, 1]
            return (self.net(batch[0].nan_to_num())[~y.isnan(), 0] - y).square().mean()

    with pytest.raises(RuntimeError, match="must match the size"):
        guarded(Buggy(), make_batches(3, {1: "input"}))


def test_a_check_that_selects_the_nonfinite_values_is_a_tie():
    class Checks(Model):
        def training_step(self, batch, batch_idx):
            if len(batch[0][batch[0].isnan()]):
                raise ValueError("NaN in the input")
            return self.loss(batch)

    assert guarded(Checks(), make_batches(3, {1: "input"})).stats.skipped_steps == 1


def test_in_a_compiled_step():
    def checked(out, y):
        loss = F.mse_loss(out, y)
        assert loss.isfinite()
        return loss

    torch.compiler.reset()
    guard = guarded(torch.compile(Raising(checked), backend="aot_eager"), make_batches(3, {1: "forward"}))
    assert (guard.stats.skipped_steps, guard.incidents[0].cause.op) == (1, "log")


def test_a_mask_is_no_tie():
    with pytest.raises(AssertionError) as raised:
        guarded(Raising(objects_to_the_mask), make_batches(1))
    assert not hasattr(raised.value, "__notes__")


def test_an_error_that_does_not_come_again_is_no_tie():
    failures = [ConnectionError()]

    def flaky(out, y):
        if out.isnan().any() and failures:
            raise failures.pop()
        return F.mse_loss(out, y)

    with pytest.raises(ConnectionError):
        guarded(Raising(flaky), make_batches(3, {1: "input"}))


def test_without_a_replay_nothing_is_caught():
    with pytest.raises(ValueError, match="Expected parameter loc"):
        guarded(Raising(), make_batches(3, {1: "input"}), guard={"diagnose": False})
