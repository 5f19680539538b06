"""Two-rank scenarios in which the guard could do harm: signals, errors on one rank, and state outside the model."""

import contextlib
import math
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_nanguard import NanGuardCallback, is_replaying
from tests.adapters.lightning.rank_setup import Gathering, Syncing
from tests.helpers import Model, Sabotage, adam, assert_identical, at_batch, is_finite, rolled_back, without
from tests.runtime.test_written_weights import in_place, quantizing


@contextlib.contextmanager
def handling(handler):
    """Yields a function that sends this rank one signal, however often it is called."""
    sent, before = [], signal.signal(signal.SIGUSR1, lambda *args: handler())
    try:
        yield lambda *args: sent or sent.append(os.kill(os.getpid(), signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)


def a_signal_on_one_rank_during_a_joint_replay(rank):
    class Signalled(Gathering):
        def loss(self, batch):
            if is_replaying() and rank.rank == 0:
                send()
            return super().loss(batch)

    made, heard = rank.batches(4, {2: "backward"}), []
    with handling(lambda: heard.append(is_replaying())) as send:
        actual = rank.train(Signalled(), made, NanGuardCallback())
    assert_identical(actual, rank.train(Gathering(), without(made, [2])))
    assert heard == [False] * (rank.rank == 0)


def saves_in_step(rank, model, made, *callbacks):
    """A save has a barrier, so the two handlers have to run between the same two collectives."""
    path = Path(f"{type(model).__name__}.ckpt")
    with handling(lambda: model.trainer.save_checkpoint(path)) as model.send:
        rank.train(model, made, NanGuardCallback(), *callbacks)
    assert is_finite(torch.load(path, weights_only=True)["state_dict"])


def signals_on_either_side_of_a_diagnosis(rank):
    class AfterBackward(Model):
        def on_after_backward(self):
            if self.global_step == 2 and rank.rank == 0:
                self.send()

        def loss(self, batch):
            if is_replaying() and rank.rank == 1:
                self.send()
            return super().loss(batch)

    saves_in_step(rank, AfterBackward(batch_norm=True), rank.batches(4, {2: "input"}))


def signals_during_and_after_a_check_of_the_weights(rank):
    class InACheck(Model):
        is_armed = False

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.is_armed = batch_idx == 1 and rank.rank == 0

        def named_parameters(self, *args, **kwargs):
            if self.is_armed:
                self.send()
            return super().named_parameters(*args, **kwargs)

    late = LambdaCallback(on_train_epoch_end=lambda trainer, module: module.send())
    saves_in_step(rank, InACheck(), rank.batches(2), late)


def an_error_on_one_rank_still_saves_on_exception(rank):
    class OutOfMemory(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx < 2:
                return self.loss(batch)
            deadline = time.monotonic() + 20
            while rank.rank == 1 and not (saved := list(Path("crash").glob("*.ckpt"))) and time.monotonic() < deadline:
                time.sleep(0.02)
            # Rank 1 follows only now, so that the two are in step again for the next scenario.
            raise torch.OutOfMemoryError(rank.rank == 0 or bool(saved))

    if hasattr(ModelCheckpoint(), "save_on_exception"):
        try:
            rank.train(
                OutOfMemory(), rank.batches(4), NanGuardCallback(), ModelCheckpoint("crash", save_on_exception=True)
            )
        except torch.OutOfMemoryError as error:
            (was_saved_alone,) = error.args
        assert was_saved_alone


def a_precision_context_that_holds_a_collective(rank):
    class Fp8(Precision):
        """As TransformerEngine's autocast does on its way out, under delayed scaling."""

        @contextlib.contextmanager
        def forward_context(self):
            try:
                yield
            finally:
                dist.all_reduce(torch.zeros(64), dist.ReduceOp.MAX)

    made, guard = rank.batches(4, {2: "forward"}), NanGuardCallback()
    assert_identical(rank.train(Model(), made, guard, plugins=[Fp8()]), rank.train(Model(), without(made, [2])))
    assert (guard.incidents[0].cause.rank, guard.incidents[0].cause.op) == (1, "log")


def powersgd_forgets_skipped_and_rolled_back_steps(rank):
    class Compressing(DDPStrategy):
        def _register_ddp_hooks(self):
            """Lightning registers `ddp_comm_hook` on CUDA only."""
            self.model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)

    def run(made, *callbacks):
        model = Model()
        model.net = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 1))
        return rank.train(model, made, *callbacks, strategy=Compressing())

    made, guard = rank.batches(14, {4: "input"}), NanGuardCallback(snapshot_every_n_steps=3)
    assert_identical(run(made, guard, Sabotage([10])), run(without(made, [4, *rolled_back(guard, 11)])))
    assert (guard.stats.faults, guard.stats.rollbacks) == (2, 1)


def zero_redundancy_optimizer(rank):
    def zero(parameters):
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.Adam, lr=0.01)

    def spoil(trainer):
        if rank.rank == 1:
            next(iter(trainer.optimizers[0].optim.state.values()))["exp_avg_sq"].fill_(math.inf)

    made, guard, saver = rank.batches(9), NanGuardCallback(snapshot_every_n_steps=2), ModelCheckpoint("zero", "last")
    actual = rank.train(Model(zero), made, at_batch(4, spoil), guard, saver)
    assert_identical(actual, rank.train(Model(zero), made[:4] + made[6:]))
    assert is_finite(torch.load("zero/last.ckpt", weights_only=True)["optimizer_states"])


def an_empty_mean_on_one_rank_is_applied(rank):
    class Sometimes(Syncing):
        def loss(self, batch):
            is_empty = self.trainer.fit_loop.batch_idx > 3 and rank.rank == 1
            return super().loss(batch) + batch[1][: 0 if is_empty else 1].mean()

    made, guard = rank.batches(8), NanGuardCallback(patience=2)
    actual = rank.train(Sometimes(adam), made, guard)
    assert_identical(actual[:-1], rank.train(Sometimes(adam), made)[:-1])
    assert (guard.stats.faults, guard.stats.skipped_steps, is_finite(actual)) == (4, 0, True)


def a_streak_of_bad_data_on_one_rank_costs_no_progress(rank):
    made, guard = rank.batches(9, dict.fromkeys(range(4, 9), "forward")), NanGuardCallback(patience=3)
    assert_identical(rank.train(Syncing(adam), made, guard), rank.train(Syncing(adam), made[:4]))
    assert guard.stats.rollbacks == 0


def a_parameter_that_the_step_writes_to_on_one_rank(rank):
    def make():
        return quantizing(Model, lambda model, mean: rank.rank and in_place(model, mean))

    made = rank.batches(5, {3: "input"})
    actual = rank.train(make(), made, NanGuardCallback(), max_epochs=2)
    assert_identical(actual, rank.train(make(), without(made, [3]), max_epochs=2))


def a_loss_that_stays_infinite(rank):
    class Rooted(Syncing):
        def loss(self, batch):
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]).sqrt()

    made, guard = rank.batches(50), NanGuardCallback()
    actual = rank.train(Rooted(), made, guard, Sabotage([34], 1e25))
    assert_identical(actual[:-1], rank.train(Rooted(), [*made[:32], *made[36:]])[:-1])


def a_finite_run_that_diverges_leaves_a_good_checkpoint(rank):
    made, saver = rank.batches(57), ModelCheckpoint(f"diverged-{rank.strategy}", save_top_k=0, save_last=True)
    actual = rank.train(Syncing(adam), made, NanGuardCallback(), saver, Sabotage([50], 9.0))
    assert_identical(actual, rank.train(Syncing(adam), made, Sabotage([50], 9.0)))
    (path,) = Path(saver.dirpath).glob("good-step=32-*")
    rank.train(Syncing(adam), made[:32], plain := ModelCheckpoint(f"plain-{rank.strategy}"))
    resumed = rank.train(Syncing(adam), made, NanGuardCallback(), ckpt_path=path, max_epochs=2)
    assert_identical(resumed[:-1], rank.train(Syncing(adam), made, ckpt_path=plain.best_model_path, max_epochs=2)[:-1])


def a_lost_run_is_rolled_back(rank, **keywords):
    def kick(optimizer):
        return LambdaLR(optimizer, lambda step: 300 if step == 37 else 0.1 if step > 37 else 1)

    made, guard = rank.batches(57), NanGuardCallback(rollback_on_spike=True, **keywords)
    actual = rank.train(Syncing(adam, kick), made, guard)
    assert_identical(actual[:-1], rank.train(Syncing(adam), made[:32])[:-1])
    rank.assert_all_agree((guard.stats, list(map(str, guard.incidents))))


def gradients_that_the_module_cleans(rank):
    class Cleans(Syncing):
        def configure_gradient_clipping(self, optimizer, **options):
            for gradient in (weight.grad for weight in self.parameters() if weight.grad is not None):
                getattr(gradient, "_local_tensor", gradient).nan_to_num_(0, 0, 0)

    made, guard = rank.batches(6, {2: "backward", 3: "backward"}), NanGuardCallback()
    assert_identical(rank.train(Cleans(), made, guard), rank.train(Cleans(), made))
    assert guard.stats.faults == 0


EVERYWHERE = [
    a_lost_run_is_rolled_back,
    a_loss_that_stays_infinite,
    a_finite_run_that_diverges_leaves_a_good_checkpoint,
    gradients_that_the_module_cleans,
    a_signal_on_one_rank_during_a_joint_replay,
    an_empty_mean_on_one_rank_is_applied,
    a_streak_of_bad_data_on_one_rank_costs_no_progress,
]
UNDER_DDP = [
    a_parameter_that_the_step_writes_to_on_one_rank,
    signals_on_either_side_of_a_diagnosis,
    signals_during_and_after_a_check_of_the_weights,
    an_error_on_one_rank_still_saves_on_exception,
    a_precision_context_that_holds_a_collective,
    powersgd_forgets_skipped_and_rolled_back_steps,
    zero_redundancy_optimizer,
]
