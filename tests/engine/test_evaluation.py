"""Faults in validation, testing and prediction are reported, and change nothing."""

import math
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torchmetrics import MeanSquaredError, MinMetric

from lightning_nanguard import NanGuardCallback
from lightning_nanguard.core.formats import incidents
from tests.helpers import (
    BAD_ROW,
    Model,
    assert_identical,
    line_of,
    loader,
    make_batches,
    make_trainer,
    ours,
    read_scalars,
    training_state,
)

STAGES = ["validate", "test", "predict"]


class Evaluating(Model):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", self.loss(batch), batch_size=6)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return {"y": torch.rand(1) - self.gate(self.net(batch[0]), batch[2])}


def evaluate(model, made, stage="validate", **options):
    guard = NanGuardCallback(**options.pop("guard", {}))
    getattr(make_trainer(guard, **options), stage)(model, loader(made))
    return guard


@pytest.mark.parametrize("inference_mode", [True, False])
@pytest.mark.parametrize("stage", STAGES)
def test_on_its_own(stage, inference_mode, recwarn):
    def run(*callbacks):
        trainer = make_trainer(*callbacks, inference_mode=inference_mode)
        return getattr(trainer, stage)(Evaluating(batch_norm=True, dropout=0.5), loader(made)), torch.rand(1)

    made, guard = make_batches(7, {1: "forward", 3: "input", 5: "forward"}), NanGuardCallback()
    torch.testing.assert_close(run(guard), run(), rtol=0, atol=0, equal_nan=True)
    found = [(each.stage, each.batch_idx, each.count, each.cause.line, each.cause.rows) for each in guard.incidents]
    traced = (line_of("forward culprit"), (BAD_ROW,)) if stage == "validate" else (None, None)
    assert found == [(stage, 1, 2, *traced), (stage, 3, 1, None, (BAD_ROW,))]
    assert (guard.stats.evaluation_faults, guard.stats.faults, guard.stats.steps) == (3, 0, 0)
    assert incidents.read(guard.incidents[0].path).stage == stage
    assert any("3 faults" in text for text in ours(recwarn))


def test_within_a_fit():
    def run(*callbacks):
        logger, stop = TensorBoardLogger("logs"), EarlyStopping("score", check_finite=False, patience=2)
        trainer = make_trainer(*callbacks, stop, max_epochs=5, num_sanity_val_steps=2, logger=logger)
        held_out = [loader(make_batches(2)), loader(make_batches(3, {1: "forward"}))]
        trainer.fit(Scored(dropout=0.5), loader(make_batches(4, seed=1)), held_out)
        return trainer

    class Scored(Evaluating):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            if dataloader_idx:
                self.log("score", self.loss(batch), batch_size=6, add_dataloader_idx=False)

    guard = NanGuardCallback(on_bad_samples="skip_step")
    trainer = run(guard, LambdaCallback(on_validation_batch_end=lambda *args: pickle.dumps(guard)))
    assert_identical(training_state(trainer), training_state(run()))
    (incident,) = guard.incidents
    assert (incident.stage, incident.global_step, incident.batch_idx, incident.count) == ("validate", 4, 1, 2)
    assert "dataloader_idx 1" in str(incident)
    assert read_scalars(trainer.logger.log_dir)["nanguard/evaluation_faults"] == {3: 1, 7: 2}


def test_the_same_cause_in_training_is_another_incident():
    made, guard = make_batches(3, {1: "forward"}), NanGuardCallback()
    make_trainer(guard).fit(Evaluating(), loader(made), loader(made))
    assert [(each.stage, each.action) for each in guard.incidents] == [("train", "skip"), ("validate", "skip")]


def test_a_fused_path_that_only_evaluation_takes():
    """A sequence that is all padding gives NaN there, and not in training."""

    class Attending(Evaluating):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def loss(self, batch):
            x, padding = batch[0][:, None].repeat(1, 3, 1), batch[2][:, :1].repeat(1, 3) == 0
            return self.attention(x, x, x, key_padding_mask=padding, need_weights=False)[0].mean()  # culprit

    made = make_batches(3, {1: "forward"})
    with torch.no_grad():
        if Attending().eval().loss(made[1]).isfinite():
            pytest.skip("the fused path of this torch gives no NaN")
    assert Attending().loss(made[1]).isfinite()
    (incident,) = evaluate(Attending(), made).incidents
    cause = incident.cause
    assert (cause.op, cause.module, cause.rows) == ("_native_multi_head_attention", "attention", (BAD_ROW,))
    assert cause.line == line_of("culprit", Attending)


def test_a_logged_metric():
    class Measuring(Evaluating):
        def __init__(self):
            super().__init__()
            self.error, self.least = MeanSquaredError(), MinMetric()

        def validation_step(self, batch, batch_idx):
            self.error.update(self.net(batch[0]), batch[1])
            if batch_idx:
                self.least.update(batch[1].mean())
            self.log_dict({"error": self.error, "least": self.least}, batch_size=6)

    (incident,) = evaluate(Measuring(), make_batches(4, {1: "input"})).incidents
    assert (incident.batch_idx, incident.count, incident.cause.phase, incident.cause.rows) == (
        1,
        1,
        "input",
        (BAD_ROW,),
    )


def test_a_value_that_is_logged_at_the_end():
    class Averaging(Model):
        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            self.log("recall", torch.zeros(0).mean())

    (incident,) = evaluate(Averaging(), make_batches(2)).incidents
    assert incident.cause.phase == "unknown"
    assert "`recall`" in str(incident)


def test_masks_and_labels_with_gaps_are_no_fault():
    class Masking(Model):
        def predict_step(self, batch, batch_idx):
            return self.net(batch[2].repeat(1, 2)).index_fill(0, torch.tensor(0), -math.inf), batch[0][:, 1], "text"

    assert not evaluate(Masking(), make_batches(3, {1: "input"}), "predict").incidents


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_an_exception_carries_the_report(sanity_steps):
    class Raising(Model):
        def validation_step(self, batch, batch_idx):
            torch.distributions.Normal(self.net(batch[0]), 1.0, validate_args=True)

    guard = NanGuardCallback(catch_errors=False)
    trainer = make_trainer(guard, num_sanity_val_steps=sanity_steps)
    with pytest.raises(ValueError, match="Expected parameter loc") as raised:
        trainer.fit(Raising(), loader(make_batches(2)), loader(make_batches(2, {1: "input"})))
    assert raised.value.__notes__ == [str(guard.incidents[0])]
    assert (guard.incidents[0].stage, guard.incidents[0].cause.rows) == ("validate", (BAD_ROW,))
    assert not {"log", "validation_step"} & {*vars(trainer.lightning_module), *vars(trainer.strategy)}


def test_without_a_replay_it_names_the_value_and_the_field():
    (incident,) = evaluate(Evaluating(), make_batches(2, {1: "input"}), guard={"diagnose": False}).incidents
    assert incident.cause.phase == "unknown"
    assert "`score`" in str(incident)
    assert "batch[0]" in str(incident)


def test_weights_that_are_not_finite():
    model = Evaluating()
    model.net[0].bias.data[0] = math.nan
    (incident,) = evaluate(model, make_batches(20), "test").incidents
    assert (incident.count, incident.cause.phase, incident.cause.module) == (20, "state", "net.0")


def test_a_compiled_module_is_not_compiled_anew_for_each_validation():
    def count(epochs):
        torch.compiler.reset()
        graphs, guard = [], NanGuardCallback()
        model = torch.compile(Continuing(), backend=lambda graph, inputs: graphs.append(graph) or graph)
        make_trainer(guard, max_epochs=epochs).fit(model, loader(make_batches(2)), loader(make_batches(2)))
        return len(graphs)

    class Continuing(Model):
        def validation_step(self, batch, batch_idx):
            self.log("score", loss := self.loss(batch), batch_size=6)
            return loss.exp()

    assert count(5) == count(2)


@pytest.mark.parametrize("stage", STAGES)
def test_a_file_that_the_step_writes_ends_with_its_real_results(stage):
    class Writing(Model):
        def predict_step(self, batch, batch_idx):
            torch.save(out := self.net(batch[0]), f"{batch_idx}.pt")
            note(out.isnan().any().item() or batch_idx != 1)
            return out

        validation_step = test_step = predict_step

    were_real = []
    note = were_real.append
    assert evaluate(Writing(), make_batches(3, {1: "input"}), stage).incidents[0].cause.rows == (BAD_ROW,)
    assert torch.load("1.pt", weights_only=True)[BAD_ROW].isnan()
    assert all(were_real) == (stage != "validate")


@pytest.mark.parametrize(
    "give",
    [
        lambda model, batch: model.log("score", model.loss(batch).item(), batch_size=6),
        lambda model, batch: model.log("score", model.loss(batch).numpy()[()], batch_size=6),
        lambda model, batch: model.loss(batch).item(),
        lambda model, batch: model.loss(batch).reshape(1).numpy(),
        lambda model, batch: model.loss(batch).reshape(1).tolist(),
        lambda model, batch: model.loss(batch).expand(2, 3).T.contiguous().double().float(),
        lambda model, batch: batch.append(model.loss(batch)) or batch,
    ],
    ids=["logged float", "logged NumPy number", "float", "array", "list", "copies", "in the batch"],
)
def test_a_result_in_any_form(give):
    class Giving(Model):
        def validation_step(self, batch, batch_idx):
            return give(self, batch)

    (incident,) = evaluate(Giving(), make_batches(3, {1: "forward"})).incidents
    assert (incident.batch_idx, incident.cause.op, incident.cause.line) == (1, "log", line_of("forward culprit"))


@pytest.mark.parametrize("index", [0, 2])
def test_a_batch_that_the_step_edits_under_inference_mode(index):
    class Editing(Model):
        def validation_step(self, batch, batch_idx):
            return batch[2].sub_(0.5).log().sum()

    guard, rows = NanGuardCallback(), [row for batch in make_batches(3, {index: "forward"}) for row in zip(*batch)]  # noqa: B905
    make_trainer(guard).validate(Editing(), torch.utils.data.DataLoader(rows, 6))
    (incident,) = guard.incidents
    assert (incident.cause.rows, incident.samples) == ((BAD_ROW,), (6 * index + BAD_ROW,))
    assert "log(-0.5)" in incident.cause.evidence


def test_a_step_that_draws_its_own_batches():
    class Drawing(Model):
        def validation_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    (incident,) = evaluate(Drawing(), make_batches(4, {2: "forward"})).incidents
    assert (incident.batch_idx, incident.cause.op) == (2, "log")


def test_a_step_that_adapts_the_model_with_an_optimizer_of_its_own():
    class Adapts(Model):
        def on_validation_start(self):
            self.own = torch.optim.Adam(self.parameters(), 0.01)
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.own, 0.9)

        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                self.own.zero_grad()
                self.net(batch[0]).square().mean().backward()
                self.own.step()
                self.schedule.step()
            return self.loss(batch)

    guard, model, plain = NanGuardCallback(), Adapts(), Adapts()
    make_trainer(guard, inference_mode=False).validate(model, loader(made := make_batches(6, {2: "forward"})))
    make_trainer(inference_mode=False).validate(plain, loader(made))
    assert guard.incidents[0].cause.op == "log"
    for state in (lambda each: each.state_dict(), lambda each: each.own.state_dict()):
        assert_identical(state(model), state(plain))
