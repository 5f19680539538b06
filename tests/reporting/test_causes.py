"""One incident has one cause, and its advice hides no bug."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_nanguard import explain, scan
from lightning_nanguard.diagnosis import advice
from tests.helpers import Model, Sabotage, adam, at_batch, guarded, halted, make_batches, one_line
from tests.samples import Reader, Table, train


def test_a_halt_blames_the_field_that_caused_it():
    made = make_batches(200, {10: "input"})
    for _, y, _ in made[30:]:
        y.fill_(math.nan)
    report = one_line(halted(Model(), made).incident)
    assert report.startswith("NanGuard: `batch[1]` holds NaN")
    assert "Earlier 49 times" in report


def test_each_rollback_has_its_own_cause():
    def spoil(trainer):
        next(iter(trainer.optimizers[0].state.values()))["exp_avg_sq"].fill_(math.inf)

    first, second = guarded(Model(adam), make_batches(70), Sabotage([10]), at_batch(40, spoil)).incidents
    assert (first.action, second.action) == ("rollback", "rollback")
    assert ("exp_avg_sq" in str(first), "exp_avg_sq" in str(second)) == (False, True)


def test_faults_in_several_modules_fold_and_keep_their_names():
    class Twice(Model):
        def __init__(self):
            super().__init__()
            self.second = type(self.gate)()

        def loss(self, batch):
            return (self.gate if self.global_step < 4 else self.second)(self.net(batch[0]), batch[2]).mean()

    (incident,) = guarded(Twice(), make_batches(8, {2: "forward", 6: "forward"})).incidents
    assert "Modules gate, second Latest batch 6 of epoch 0, global step 6; module `second`" in one_line(incident)


def test_a_fault_that_was_not_replayed_is_said_to_be_presumed():
    class Rooted(Model):
        def loss(self, batch):
            return super().loss(batch) * torch.tensor(-1.0 if self.global_step % 3 == 2 else 1).sqrt()

    (incident,) = guarded(Rooted(), make_batches(60)).incidents
    assert "of them only look the same, and were not replayed" in one_line(incident)


class Divides(Reader):
    def loss(self, batch):
        return super().loss(batch) * (batch["gate"][:, 1] / batch["gate"][:, 1]).mean()


@pytest.mark.parametrize("handling", ["skip_step", "replace"])
def test_a_rare_fault_among_recurring_ones_has_its_own_cause(handling):
    faults = dict.fromkeys(range(8, 480, 24), "backward") | {401: "forward"}
    guard = train(DataLoader(Table(480, faults), 8), model=Divides(), guard={"on_bad_samples": handling})
    assert {each.cause.op: len(each.samples) for each in guard.incidents} == {"div": 20, "log": 1}


@pytest.mark.parametrize("other", ["input", "backward"])
@pytest.mark.parametrize("how", ["skip_step", "replace", "scan"])
def test_two_faults_in_one_batch(how, other):
    data = DataLoader(Table(64, {41: "forward", 44: other}), 8)
    found = scan(Reader(), data) if how == "scan" else train(data, guard={"on_bad_samples": how}).incidents
    assert {each.cause.phase: each.samples for each in found} == {"forward": (41,), other: (44,)}
    assert all(each.cause.patch for each in found if each.cause.phase == "backward")


def test_a_fault_on_the_first_batch_gets_its_patch_once_healthy_ones_have_run(caplog):
    assert guarded(Model(), make_batches(3, {0: "backward"})).incidents[0].cause.patch is None
    (incident,) = guarded(Model(), make_batches(6, {0: "backward"})).incidents
    assert ".clamp(" in incident.cause.patch
    assert "now that healthy batches have run" in caplog.text


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_no_bound_is_advised_where_no_step_was_finite(fault):
    cause = halted(Model(), make_batches(20, dict.fromkeys(range(20), fault))).incident.cause
    assert cause.patch is None
    assert "clamp(" not in cause.advice
    assert "No step had been finite" in cause.advice
    assert "Upstream" in cause.evidence


def test_each_guess_still_says_what_is_wrong_without_its_bound():
    for _, guess in advice._BY_OP:  # noqa: SLF001
        left = advice.without_bounds(guess)
        assert left.startswith(guess.split(". ")[0])
        assert not any(word in left for word in ("clamp", "correction", "finfo"))


def test_adams_epsilon_in_half_precision_is_not_put_down_to_the_rate():
    model = Model(lambda weights: adam(weights, eps=1e-8))
    model.unused = torch.nn.Parameter(torch.ones(1))
    model.training_step = lambda batch, batch_idx: model.loss(batch) + 0 * model.unused.sum()
    report = one_line(halted(model, make_batches(20), precision="16-true"))
    assert "in fp32" in report
    assert not any(word in report for word in ("16-mixed", "Next time", "Lower the"))


def test_explain_names_statistics_that_are_already_nan():
    (model := Model(batch_norm=True)).net[1].running_var[0] = math.nan
    assert "`net.1.running_var` already holds NaN" in str(explain(model.loss, model, make_batches(1)[0]))
