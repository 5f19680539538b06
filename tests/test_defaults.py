"""What the defaults do to a run that is finite, and to one whose loss is not."""

import resource
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.optim.lr_scheduler import LambdaLR

from lightning_nanguard import NanGuardCallback, is_replaying
from tests.helpers import (
    Model,
    Sabotage,
    adam,
    assert_identical,
    at_batch,
    decaying,
    fit,
    guarded,
    halted,
    held_out_loss,
    make_batches,
    one_line,
    sgd,
    training_state,
)


class Counted(Model):
    replays = 0

    def training_step(self, batch, batch_idx):
        Counted.replays += is_replaying()
        return super().training_step(batch, batch_idx)


@pytest.fixture(autouse=True)
def _no_replays_yet():
    Counted.replays = 0


class Wild(Counted):
    """Each stretch of steps multiplies the loss by a factor, and adds an offset."""

    def __init__(self, stretches, **options):
        super().__init__(adam, decaying, batch_norm=True, dropout=0.1, **options)
        self.changes = [(factor, offset) for length, factor, offset in stretches for _ in range(length)]

    def loss(self, batch):
        factor, offset = self.changes[self.trainer.fit_loop.batch_idx]
        return factor * super().loss(batch) + offset

    def on_save_checkpoint(self, checkpoint):
        checkpoint["drawn"] = torch.rand(())


STRETCHES = st.tuples(
    st.sampled_from([1, 5, 30, 90]), st.sampled_from([1, 0, -1, 1e-9, 1e4, 1e9]), st.sampled_from([0, 1e6, -1e6])
)


@settings(max_examples=20)
@given(stretches=st.lists(STRETCHES, min_size=1, max_size=3), accumulate=st.integers(1, 2), saves=st.booleans())
def test_a_finite_run_is_untouched_whatever_its_loss_and_gradients_do(stretches, accumulate, saves):
    def run(*callbacks):
        model, savers = Wild([(40, 1, 0), *stretches]), [ModelCheckpoint(every_n_train_steps=35)] * saves
        trainer = fit(model, make_batches(len(model.changes)), *callbacks, *savers, accumulate_grad_batches=accumulate)
        return training_state(trainer), torch.get_rng_state()

    assert_identical(run(guard := NanGuardCallback()), run())
    assert (Counted.replays, guard.stats.faults, guard.stats.rollbacks) == (0, 0, 0)


@pytest.mark.parametrize("steps", [125, 250])
def test_a_finite_run_that_diverges_leaves_one_good_checkpoint_that_can_be_resumed(steps, caplog):
    made = make_batches(steps)
    guard = guarded(Model(partial(adam, lr=1e-3)), made, Sabotage([110], 30.0), ModelCheckpoint("saved"))
    (path,) = Path("saved").glob("good-*")
    assert path.name in one_line(guard.incidents[0])
    assert path.name in caplog.messages[-1]
    resumed = fit(Model(partial(adam, lr=1e-3)), made, NanGuardCallback(), ckpt_path=path, max_epochs=0)
    step = int(path.name.split("=")[1].split("-")[0])
    assert step in (64, 100)
    assert_identical(training_state(resumed), training_state(fit(Model(partial(adam, lr=1e-3)), made[:step])))


def test_faults_do_not_fold_into_the_notice_that_the_loss_has_risen():
    guard = guarded(Model(adam), make_batches(160), Sabotage([50], 30.0), Sabotage([150], 1e30))
    notice, faults = guard.incidents[:2]
    assert (notice.action, notice.count, faults.action, faults.cause.phase) == ("warn", 1, "skip", "divergence")


def test_a_trainer_without_checkpoints_gets_no_good_one():
    (incident,) = guarded(Model(adam), make_batches(70), Sabotage([50], 30.0)).incidents
    assert "the loss has risen from" in one_line(incident)
    assert not list(Path().rglob("*.ckpt"))


def test_a_network_that_dies_before_it_has_learned_starts_over_on_request():
    def kill(trainer):
        trainer.lightning_module.net[0].bias.data.fill_(1e4)

    def run(**keywords):
        (model := Model(partial(adam, lr=0.03))).net[1] = torch.nn.Linear(8, 8)
        model.net[2] = torch.nn.Hardtanh(-0.1, 0.1)
        return guarded(model, make_batches(130), at_batch(1, kill), guard=keywords)

    assert "most layers get no gradient" in one_line(run().incidents[0])
    assert "to step 0, because most layers get no gradient" in one_line(run(rollback_on_spike=True).incidents[0])


class Rooted(Counted):
    """The root of an infinite error has a slope of 0."""

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]).sqrt()


@pytest.mark.parametrize("diagnose", [True, False])
def test_a_loss_that_stays_infinite_is_rolled_back(diagnose):
    guard = guarded(model := Rooted(adam), make_batches(100), Sabotage([70], 1e25), guard={"diagnose": diagnose})
    assert (guard.stats.rollbacks, guard.stats.skipped_steps, held_out_loss(model) < 0.2) == (1, 0, True)


class Unlabelled(Counted):
    def __init__(self, start):
        super().__init__()
        self.start = start

    def loss(self, batch):
        return super().loss(batch) if self.global_step < self.start else self.net(batch[0])[:0].mean()


@pytest.mark.parametrize(("start", "steps", "reason"), [(0, 20, "trained on nothing"), (20, 500, "fault_window=400")])
def test_a_run_without_labels_halts_after_few_replays(start, steps, reason):
    assert reason in one_line(halted(Unlabelled(start), make_batches(steps), guard={"fault_window": 400}))
    assert Counted.replays < 200


def test_a_halt_for_too_many_faults_names_the_keyword_and_the_share():
    error = halted(Model(), make_batches(30, dict.fromkeys(range(9, 30), "input")), guard={"fault_window": 10})
    assert "6 of the last 10 steps (60%) were faults, which is over `max_fault_rate=0.5`" in one_line(error)


def test_whatever_logs_the_rate_shows_the_one_in_use():
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            logged.append((self.optimizers().param_groups[0]["lr"], *self.lr_schedulers().get_last_lr()))
            return super().training_step(batch, batch_idx)

        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(lambda each, *_: used.append(each.param_groups[0]["lr"]))

    logged, used, monitor = [], [], LearningRateMonitor("step")
    model = Logging(partial(sgd, lr=0.01), lambda optimizer: LambdaLR(optimizer, lambda step: 1 if step < 9 else 0.1))
    guarded(model, make_batches(12), monitor, Sabotage([2, 5]), logger=CSVLogger("logs"), log_every_n_steps=1)
    assert used[-4:] == pytest.approx([1e-3, 1e-3, 1e-3, 1e-4])
    assert (logged[-4:], monitor.lrs["lr-SGD"][-4:]) == ([(rate, rate) for rate in used[-4:]], used[-4:])


@pytest.mark.unguarded
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])
def test_a_full_disk_does_not_end_the_run(kind):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = LambdaCallback(on_train_batch_end=lambda *args: resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1])))
    try:
        guard = guarded(Model(), make_batches(120), fill, logger=kind("logs"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert guard.stats.steps == 120


def test_a_spike_that_is_healing_at_a_checkpoint_is_no_incident(caplog):
    class Jolted(Model):
        def training_step(self, batch, batch_idx):
            return 0 * self.loss(batch) + (9 if 75 <= batch_idx < 95 else 1 / (1 + min(batch_idx, 9)))

    assert not guarded(Jolted(), make_batches(100), ModelCheckpoint("saved")).incidents
    assert "No faults" in caplog.messages[-1]
