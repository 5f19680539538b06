"""A signal is neither lost nor undone, whenever it comes."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_nanguard import NanGuardCallback, TrainingHaltedError, is_replaying
from tests.helpers import (
    Manual,
    Model,
    Sabotage,
    adam,
    assert_identical,
    at_batch,
    fit,
    is_finite,
    loader,
    make_batches,
    make_trainer,
)

BAD = 3


def send(*args, number=signal.SIGUSR1):
    os.kill(os.getpid(), number)


def signalled_in_a_replay(kind=Model, number=signal.SIGUSR1):
    class Signalled(kind):
        def loss(self, batch):
            if is_replaying() and not sent:
                sent.append(send(number=number))
            return super().loss(batch)

    sent = []
    return Signalled(optimizer=adam, batch_norm=True)


@pytest.fixture
def preemptible():
    """Makes a Trainer whose handler saves as Lightning's SLURM handler does, and asks for a stop."""
    before = signal.getsignal(signal.SIGUSR1)

    def make(*callbacks, **options):
        def save_and_stop(*args):
            trainer.save_checkpoint("hpc.ckpt")
            trainer.should_stop = True

        trainer = make_trainer(*callbacks, **options)
        signal.signal(signal.SIGUSR1, save_and_stop)
        return trainer

    yield make
    signal.signal(signal.SIGUSR1, before)


def saved_weights():
    return torch.load("hpc.ckpt", weights_only=True)["state_dict"]


def weights_after(count, kind=Model):
    model = kind(optimizer=adam, batch_norm=True)
    fit(model, make_batches(count))
    return model.state_dict()


@pytest.mark.parametrize("kind", [Model, Manual])
def test_a_signal_during_a_diagnosis(kind, preemptible):
    trainer = preemptible(guard := NanGuardCallback())
    trainer.fit(signalled_in_a_replay(kind), loader(make_batches(9, {BAD: "input"})))
    assert guard.stats.steps == BAD + 1
    assert_identical(saved_weights(), weights_after(BAD, kind))


def test_a_signal_during_the_replay_of_an_exception(preemptible):
    class Checking(Model):
        def loss(self, batch):
            loss = super().loss(batch)
            assert loss.isfinite()
            return loss

    trainer = preemptible(NanGuardCallback())
    trainer.fit(signalled_in_a_replay(Checking), loader(make_batches(9, {BAD: "input"})))
    assert trainer.global_step == BAD + 1
    assert_identical(saved_weights(), weights_after(BAD))


def test_a_signal_during_the_replay_of_a_validation_step(preemptible):
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

    trainer = preemptible(NanGuardCallback(), max_epochs=3)
    trainer.fit(signalled_in_a_replay(Validating), loader(make_batches(BAD)), loader(make_batches(2, {0: "input"})))
    assert trainer.global_step == BAD
    assert_identical(saved_weights(), weights_after(BAD))


HOOKS = ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end"]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_signal_in_a_faulty_step_saves_no_trace_of_it(hook, preemptible):
    trainer = preemptible(at_batch(BAD, send, hook), NanGuardCallback())
    trainer.fit(Model(adam, batch_norm=True), loader(make_batches(9, {BAD: "input"})))
    assert trainer.global_step == BAD + 1
    assert_identical(saved_weights(), weights_after(BAD))


def test_a_signal_while_snapshots_are_tried_saves_the_state_after_the_rollback(preemptible):
    class Signalled(Model):
        def loss(self, batch):
            if is_replaying() and self.net[-1].weight.max() < 1e30:  # A snapshot's weights are in the model.
                send()
            return super().loss(batch)

    model, guard = Signalled(), NanGuardCallback(patience=2, snapshot_every_n_steps=3)
    preemptible(guard, Sabotage([10], 1e30)).fit(model, loader(make_batches(20)))
    assert (guard.stats.rollbacks, guard.stats.steps) == (1, 12)
    assert_identical(saved_weights(), model.state_dict())


def test_a_signal_while_the_weights_are_tried_costs_no_progress(preemptible):
    class Signalled(Model):
        def loss(self, batch):
            if is_replaying() and batch[2].all() and self.trainer.callbacks[0].stats.faults == 2:
                send()
            return super().loss(batch)

    trainer = preemptible(NanGuardCallback(patience=2))
    trainer.fit(Signalled(adam, batch_norm=True), loader(make_batches(9, dict.fromkeys((BAD, BAD + 1), "forward"))))
    assert_identical(saved_weights(), weights_after(BAD))


def test_a_signal_during_a_halt(preemptible):
    trainer = preemptible(NanGuardCallback(action="halt", patience=1))
    with pytest.raises(TrainingHaltedError):
        trainer.fit(signalled_in_a_replay(), loader(make_batches(9, {BAD: "input"})))
    assert_identical(saved_weights(), weights_after(BAD))


def test_a_signal_while_the_weights_are_not_finite_keeps_the_last_save(preemptible):
    fit(Model(), make_batches(1)).save_checkpoint("hpc.ckpt")
    trainer = preemptible(NanGuardCallback(), Sabotage([BAD]), at_batch(BAD, send))
    with pytest.warns(UserWarning, match="did not write hpc.ckpt"):
        trainer.fit(model := Model(), loader(make_batches(9)))
    assert is_finite([saved_weights(), model.state_dict()])


def test_a_handler_that_is_installed_in_mid_run(preemptible):
    def handler(*args):
        Path("heard").write_text(str(is_replaying()))

    install = at_batch(1, lambda trainer: signal.signal(signal.SIGUSR1, handler))
    fit(signalled_in_a_replay(), make_batches(5, {BAD: "input"}), NanGuardCallback(), install)
    assert Path("heard").read_text() == "False"


def test_sigterm_during_a_diagnosis_ends_the_run_as_lightning_does():
    before, model = signal.getsignal(signal.SIGTERM), signalled_in_a_replay(number=signal.SIGTERM)
    with pytest.raises(SIGTERMException):
        fit(model, make_batches(9, {BAD: "input"}), NanGuardCallback())
    assert_identical(model.state_dict(), weights_after(BAD))
    assert signal.getsignal(signal.SIGTERM) is before


def test_ctrl_c_during_a_diagnosis_leaves_the_model_whole():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    model = signalled_in_a_replay(number=signal.SIGINT)
    save = LambdaCallback(on_exception=lambda trainer, *args: trainer.save_checkpoint("hpc.ckpt"))
    try:
        with pytest.raises(SystemExit):
            fit(model, make_batches(9, {BAD: "input"}), NanGuardCallback(), save)
    finally:
        signal.signal(signal.SIGINT, before)  # Lightning ignores it from then on.
    assert_identical(saved_weights(), weights_after(BAD))


def test_a_fit_outside_the_main_thread():
    guard = NanGuardCallback()
    thread = threading.Thread(target=fit, args=(Model(), make_batches(5, {BAD: "input"}), guard))
    thread.start()
    thread.join()
    assert (guard.stats.steps, guard.stats.skipped_steps) == (5, 1)
