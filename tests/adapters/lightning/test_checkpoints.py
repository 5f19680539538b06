"""A halt names the fault that caused it, and a checkpoint that really resumes."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_nanguard import NanGuardCallback
from tests.helpers import Model, Sabotage, at_batch, fit, guarded, halted, held_out_loss, make_batches, one_line

HALT = {"action": "halt"}


def test_a_halt_blames_the_fault_that_caused_it():
    class TwoBugs(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx >= 100:
                return loss * torch.tensor(2.0).acos()
            return loss * torch.tensor(-1.0).sqrt() if batch_idx % 3 == 2 and batch_idx < 96 else loss

    assert halted(TwoBugs(), make_batches(120), guard=HALT).incident.cause.op == "acos"


def test_a_halt_offers_the_checkpoint_that_the_run_came_from():
    fit(Model(), make_batches(4)).save_checkpoint("good.ckpt")
    error = halted(Model(), make_batches(4), Sabotage([5]), guard=HALT, max_epochs=3, ckpt_path=Path("good.ckpt"))
    assert error.checkpoint_path == "good.ckpt"


def test_a_halt_does_not_offer_the_checkpoint_whose_weights_were_the_cause():
    fit(Model(), make_batches(4), Sabotage([3])).save_checkpoint("bad.ckpt")
    assert halted(Model(), make_batches(4), max_epochs=2, ckpt_path="bad.ckpt").checkpoint_path is None


@pytest.mark.parametrize(("value", "diagnose"), [(-1.0, True), (-1e30, False)])
def test_a_halt_does_not_offer_a_checkpoint_that_holds_the_broken_weights(value, diagnose):
    class Rooted(Model):
        def loss(self, batch):
            return super().loss(batch) + (self.net[-1].weight + 0.9).sqrt().mean()

    saver = ModelCheckpoint(every_n_train_steps=2, save_top_k=-1)
    error = halted(Rooted(), make_batches(20), Sabotage([5], value), saver, guard=HALT | {"diagnose": diagnose})
    assert Path(error.checkpoint_path).name == "epoch=0-step=4.ckpt"


def test_a_halt_never_says_to_resume_from_weights_alone():
    saver = ModelCheckpoint(every_n_train_steps=1, save_weights_only=True)
    assert "ckpt_path=" not in str(halted(Model(), make_batches(8), Sabotage([4]), saver, guard=HALT))


def test_a_halt_does_not_offer_a_checkpoint_that_has_been_deleted():
    save = [at_batch(index, lambda trainer: trainer.save_checkpoint(f"{trainer.global_step}.ckpt")) for index in (1, 2)]
    delete = at_batch(3, lambda trainer: Path("3.ckpt").unlink())
    assert halted(Model(), make_batches(8), *save, delete, Sabotage([4]), guard=HALT).checkpoint_path == "2.ckpt"


@pytest.mark.parametrize("value", [float("nan"), 1e30])
@pytest.mark.parametrize("keywords", [HALT, {"max_rollbacks": 0}, {"max_rollbacks": 0, "diagnose": False}], ids=str)
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "precision": "16-mixed"}], ids=["plain", "amp"])
def test_the_run_goes_on_from_the_checkpoint_that_a_halt_names(value, keywords, options):
    made, saver = make_batches(40), ModelCheckpoint(every_n_train_steps=2)
    error = halted(Model(), made, Sabotage([13], value), saver, guard=keywords, **options)
    model = Model()
    guard = guarded(model, made, guard=keywords, ckpt_path=error.checkpoint_path, max_epochs=2, **options)
    assert held_out_loss(model) < 0.1
    assert guard.stats.rollbacks == 0


def test_one_guard_serves_the_trials_of_a_sweep_that_catches_halts():
    guard = NanGuardCallback(**HALT)
    with pytest.raises(RuntimeError, match="Training halted"):
        fit(Model(), make_batches(6), guard, Sabotage([2]))
    fit(Model(), make_batches(6), guard)
    assert (guard.stats.steps, guard.incidents) == (6, [])


class Counting(Model):
    def loss(self, batch):
        self.total = getattr(self, "total", 0) + batch[0].sum()
        return super().loss(batch)


class WithACodebook(Model):
    def loss(self, batch):
        self.net[0].bias.data.add_(0.01)
        return super().loss(batch)


@pytest.mark.parametrize(("kind", "is_clean"), [(Model, True), (Counting, True), (WithACodebook, False)])
def test_no_trace_is_claimed_only_where_there_is_none(kind, is_clean):
    (incident,) = guarded(kind(), make_batches(4, {2: "input"})).incidents
    assert ("left no trace" in one_line(incident)) == is_clean


def test_without_a_replay_no_trace_is_not_claimed():
    (incident,) = guarded(Model(), make_batches(4, {2: "input"}), guard={"diagnose": False}).incidents
    assert "left no trace" not in one_line(incident)


def test_a_subclass_whose_state_needs_its_own_hooks():
    class Timed(ModelCheckpoint):
        def on_train_start(self, trainer, module):
            self.began = trainer.global_step

        def state_dict(self):
            return super().state_dict() | {"began": self.began}

    guarded(Model(), make_batches(3), saver := Timed())
    assert Path(saver.best_model_path).exists()


@pytest.mark.parametrize(("breaks", "saved_at"), [([6], 5), ([], 9)], ids=["broken weights", "bad batches"])
def test_an_exception_before_the_rollback_saves_no_broken_weights(breaks, saved_at):
    def interrupt(trainer):
        raise KeyError

    if not hasattr(ModelCheckpoint(), "save_on_exception"):
        pytest.skip("this Lightning does not save on an exception")
    saver = ModelCheckpoint("saved", save_last=True, every_n_train_steps=5, save_on_exception=True)
    made = make_batches(12, {7: "forward", 8: "forward"})
    with pytest.raises(KeyError):
        guarded(Model(), made, Sabotage(breaks, 1e30), at_batch(9, interrupt, "on_train_batch_start"), saver)
    assert max(torch.load(path, weights_only=True)["global_step"] for path in Path("saved").glob("*.ckpt")) == saved_at


@pytest.mark.unguarded
@pytest.mark.parametrize("is_full", [False, True])
def test_a_halt_under_asynchronous_writes(is_full):
    class Disk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            if is_full:
                raise OSError(28, "No space left on device")
            super().save_checkpoint(*args, **kwargs)

    keywords = {"action": "halt", "patience": 1, "dirpath": "out"}
    error = halted(Model(), make_batches(6, {4: "input"}), guard=keywords, plugins=[AsyncCheckpointIO(Disk())])
    assert error.checkpoint_path is None if is_full else Path(error.checkpoint_path).exists()
