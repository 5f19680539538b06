"""A parameter that the step itself updates, as a VQ-VAE does with its codebook, is put back like a buffer."""

import pytest
import torch
from torch import nn

from lightning_nanguard import NanGuardCallback
from lightning_nanguard.runtime import written_weights
from tests.helpers import Manual, Model, assert_identical, fit, guarded, make_batches, one_line, training_state, without


def in_place(model, mean):
    model.codebook.data.lerp_(mean, 0.1)


def new_data(model, mean):
    model.codebook.data = model.codebook.data.lerp(mean, 0.1)


def new_parameter(model, mean):
    model.codebook = nn.Parameter(model.codebook.data.lerp(mean, 0.1), requires_grad=model.codebook.requires_grad)


def quantizing(kind, write, requires_grad=False, from_epoch=0):
    class Quantizing(kind):
        def loss(self, batch):
            x, y, gate = batch
            if self.current_epoch >= from_epoch:
                write(self, x.mean(0))
            return super().loss((x + self.codebook.detach(), y, gate))

    model = Quantizing()
    model.codebook = nn.Parameter(torch.zeros(4), requires_grad=requires_grad)
    return model


@pytest.mark.parametrize("write", [in_place, new_data, new_parameter])
@pytest.mark.parametrize(("kind", "requires_grad"), [(Model, False), (Model, True), (Manual, False)])
def test_bad_batches_leave_no_trace_in_it(write, kind, requires_grad):
    made, guard = make_batches(12, {2: "input", 5: "forward", 9: "input"}), NanGuardCallback()
    actual = training_state(fit(quantizing(kind, write, requires_grad), made, guard))
    assert_identical(actual, training_state(fit(quantizing(kind, write, requires_grad), without(made, [2, 5, 9]))))
    assert (guard.stats.rollbacks, [incident.cause.phase for incident in guard.incidents]) == (0, ["input", "forward"])
    assert "Not undone" not in one_line(guard.incidents[1])


@pytest.mark.parametrize("write", [in_place, new_data, new_parameter])
def test_a_replay_ahead_of_an_update_leaves_it_as_the_step_did(write):
    class EmptyMean(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + batch[1][: batch_idx != 5].mean()

    made, guard = make_batches(8), NanGuardCallback()
    actual = training_state(fit(quantizing(EmptyMean, write), made, guard))
    assert_identical(actual, training_state(fit(quantizing(EmptyMean, write), made)))
    assert guard.incidents[0].cause.op == "mean"


def test_writes_that_begin_in_a_later_epoch():
    made = make_batches(5, {3: "input"})
    assert guarded(quantizing(Model, in_place, from_epoch=1), made, max_epochs=3).stats.rollbacks == 0


def test_the_report_names_one_that_is_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(written_weights, "MOST_BYTES", 8)
    (incident,) = guarded(quantizing(Model, in_place), make_batches(5, {3: "forward"})).incidents
    assert "the step writes to the weight `codebook`" in one_line(incident)
    assert "left no trace" not in one_line(incident)
