"""Scenarios for two gloo ranks. Run as a script, it is one rank that goes through them under one strategy."""

import contextlib
import io
import math
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from lightning_nanguard import KeepInFloat32, NanGuardCallback, TrainingHaltedError, is_replaying, replay
from lightning_nanguard.core.console import UnguardedWarning
from tests.adapters.lightning import rank_errors, rank_harm, rank_samples
from tests.adapters.lightning.rank_setup import Gathering, Rank, Syncing, unguarded
from tests.adapters.plain import on_ranks
from tests.helpers import (
    BAD_ROW,
    Manual,
    Model,
    Sabotage,
    adam,
    amp,
    assert_identical,
    fit,
    is_finite,
    line_of,
    loader,
    make_batches,
    read_scalars,
    training_state,
    without,
)
from tests.reporting.test_timeline import records_in


class FailingReplay(Syncing):
    """Its replay raises on rank 0, at a place that leaves rank 1 heading for a collective."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        self.net[0].register_forward_hook(lambda *args: self.fail_at("in a module"))

    def fail_at(self, place):
        if place == self.place and is_replaying() and self.global_rank == 0:
            raise KeyError("only here")

    def loss(self, batch):
        x, y, gate = batch
        self.all_gather(x)
        self.fail_at("before the model")
        out = self.net(x)
        out.register_hook(lambda grad: self.fail_at("in backward"))
        self.fail_at("after the model")
        self.all_gather(x)
        return (self.gate(out, gate) - y).square().mean()


def skip_and_diagnose(rank, kind=Syncing, failing=1, **options):
    faults = {0: "backward", 3: "forward", 6: "input"}
    made, guard = rank.batches(9, faults, on=failing), NanGuardCallback(snapshot_every_n_steps=2, save_reproductions=1)
    expected = rank.train(kind(adam, batch_norm=True), without(made, faults), **options)
    assert_identical(
        rank.train(kind(adam, batch_norm=True), without(made, faults), NanGuardCallback(), **options), expected
    )
    assert_identical(rank.train(kind(adam, batch_norm=True), made, guard, **options), expected)
    assert [
        (each.total_batch_idx, each.cause.rank, each.cause.op, each.cause.line, each.cause.rows)
        for each in guard.incidents
    ] == [
        (0, failing, "sqrt", line_of("backward culprit"), (BAD_ROW,)),
        (3, failing, "log", line_of("forward culprit"), (BAD_ROW,)),
        (6, failing, None, None, (BAD_ROW,)),
    ], "\n".join(map(str, guard.incidents))
    assert guard.incidents[1].cause.module == "gate"
    rank.assert_all_agree((guard.stats, [str(incident) for incident in guard.incidents]))
    assert len(list(Path(guard.incidents[0].path).parent.glob("incident-*"))) == 3
    return guard


def one_rank_goes_bad(rank):
    guard = skip_and_diagnose(rank)
    if rank.strategy == "ddp":
        assert replay(guard.incidents[0].path, Model(adam, batch_norm=True)) == guard.incidents[0].cause


def a_collective_inside_the_step(rank):
    skip_and_diagnose(rank, Gathering, failing=0)


@unguarded
def a_replay_that_raises_on_one_rank(rank):
    made = rank.batches(6, {2: "backward"}, on=0)
    expected = rank.train(FailingReplay(None), without(made, [2]))
    for place in ("before the model", "in a module", "after the model", "in backward"):
        guard = NanGuardCallback()
        assert_identical(rank.train(FailingReplay(place), made, guard), expected)
        assert "only here" in guard.incidents[0].cause.evidence, str(guard.incidents[0])


def a_replay_that_runs_out_of_time(rank):
    made, guard = rank.batches(6, {2: "backward"}), NanGuardCallback(diagnosis_timeout=1e-9)
    assert_identical(rank.train(Gathering(), made, guard), rank.train(Gathering(), without(made, [2])))
    assert "`diagnosis_timeout`" in guard.incidents[0].cause.evidence


def accumulation(rank):
    made, guard = rank.batches(8, {2: "backward"}), NanGuardCallback()
    expected = rank.train(Syncing(), without(made, [2, 3]), accumulate_grad_batches=2)
    assert_identical(rank.train(Syncing(), made, guard, accumulate_grad_batches=2), expected)
    assert (guard.incidents[0].total_batch_idx, guard.incidents[0].cause.rank) == (2, 1)


class RuinOneRank(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 4 and trainer.global_rank == 1:
            for weight in module.parameters():
                getattr(weight, "_local_tensor", weight).data.fill_(math.nan)


def rollback(rank, **keywords):
    made, guard = rank.batches(9), NanGuardCallback(snapshot_every_n_steps=2, **keywords)
    actual = rank.train(Syncing(adam), made, guard, RuinOneRank())
    assert_identical(actual[:-1], rank.train(Syncing(adam), made[:4] + made[6:])[:-1])
    assert (guard.stats.rollbacks, guard.incidents[0].cause.rank) == (1, 1)


def room_for(snapshots):
    """Of the weights, and Adam's two averages and its count."""
    return {"max_snapshot_gb": snapshots * sum(3 * each.nbytes + 4 for each in Model().parameters()) / 1e9}


def ddp_shares_snapshots_that_no_rank_has_room_for(rank):
    rollback(rank, **room_for(0.6))
    rank_harm.a_lost_run_is_rolled_back(rank, **room_for(1.6))


@unguarded
def ddp_shares_no_snapshot_of_ranks_that_differ(rank):
    drift = LambdaCallback(on_train_batch_end=lambda trainer, module, *args: module.net[0].bias.data.add_(rank.rank))
    guard = NanGuardCallback(snapshot_every_n_steps=2, **room_for(0.6))
    with pytest.raises(TrainingHaltedError, match=r"there\s+is\s+no\s+snapshot"):
        rank.train(Syncing(adam), rank.batches(9), drift, guard, RuinOneRank())


def rollback_after_validation(rank):
    class Validating(Syncing):
        def val_dataloader(self):
            return loader(make_batches(1))

        def validation_step(self, batch, batch_idx):
            self.loss(batch)

    def ruin(trainer, module):
        if trainer.current_epoch == 0 and not trainer.sanity_checking:
            for entries in trainer.optimizers[0].state.values():
                entries["exp_avg"].fill_(math.nan)

    made, guard = rank.batches(3), NanGuardCallback()
    actual = rank.train(Validating(adam), made, LambdaCallback(on_validation_end=ruin), guard, max_epochs=2)
    assert_identical(actual, rank.train(Validating(adam), made))
    assert guard.stats.rollbacks == 1


def halt_and_resume(rank):
    made = rank.batches(8, {3: "forward"})
    with contextlib.suppress(TrainingHaltedError):
        guard = NanGuardCallback(action="halt", patience=1, dirpath="halted")
        rank.train(Syncing(adam), made, guard)
    assert guard.incidents[0].action == "halt"
    (path,) = Path("halted").glob("*.ckpt")
    guard = NanGuardCallback()
    assert is_finite(rank.train(Syncing(adam), rank.batches(8), guard, ckpt_path=path))
    assert (guard.stats.steps, guard.stats.faults) == (8, 1)


def no_ruined_checkpoint(rank):
    saver = ModelCheckpoint("saved", every_n_train_steps=1, save_weights_only=True)
    with contextlib.suppress(TrainingHaltedError):
        rank.train(Syncing(), rank.batches(8), NanGuardCallback(action="halt"), RuinOneRank(), saver)
    assert [path.name for path in Path("saved").iterdir()] == ["epoch=0-step=4.ckpt"]


@unguarded
def an_unwritable_halt_checkpoint(rank):
    Path("a file").touch()
    try:
        rank.train(
            Syncing(), rank.batches(4, {1: "input"}), NanGuardCallback(action="halt", patience=1, dirpath="a file/in")
        )
    except TrainingHaltedError as error:
        outcome = error.checkpoint_path, error.incident.path
    assert outcome == (None, None)


def the_logged_norm_is_the_whole_models(rank):
    logger, reference = TensorBoardLogger("logs", version=0), Model()
    rank.train(Syncing(), rank.batches(1), NanGuardCallback(), logger=logger, log_every_n_steps=1)
    sum(reference.loss(make_batches(1, seed=seed)[0]) / 2 for seed in range(2)).backward()
    expected = torch.cat([weight.grad.flatten() for weight in reference.parameters()]).norm().item()
    if rank.rank == 0:
        assert math.isclose(read_scalars(logger.log_dir)["nanguard/grad_norm"][0], expected, rel_tol=1e-5)


def one_small_all_reduce_a_step(rank):
    def collectives(*callbacks):
        profiler = torch.profiler.profile()

        def switch(trainer, *args):
            {66: profiler.start, 86: profiler.stop}.get(trainer.global_step, lambda: None)()

        rank.train(Syncing(batch_norm=True), rank.batches(87), LambdaCallback(on_train_batch_start=switch), *callbacks)
        events = profiler.profiler.kineto_results.events()  # `profiler.events()` takes far longer than the fit.
        return Counter(event.name() for event in events if event.name().startswith("c10d::"))

    assert collectives(NanGuardCallback()) - collectives() == {"c10d::allreduce_": 20}


def a_start_at_which_every_step_fails(rank):
    with pytest.raises(TrainingHaltedError, match="trained on nothing"):
        rank.train(Syncing(), rank.batches(4, dict.fromkeys(range(4), "forward")), NanGuardCallback(patience=3))


def fsdp2_with_partial_gradients(rank):
    """Under sequence parallelism a norm layer's gradients are partial sums, whose norms do not add up."""

    class Split(Model):
        def configure_model(self):
            self.net = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 16), torch.nn.Linear(16, 4))
            plan = [SequenceParallel(sequence_dim=0), ColwiseParallel(input_layouts=Shard(0)), RowwiseParallel()]
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], dict(zip("012", plan, strict=True)))

        def loss(self, batch):
            return (self.net(batch[0].chunk(2)[rank.rank]) - batch[1]).square().mean()

        def on_before_optimizer_step(self, optimizer):
            norms.append(math.hypot(*(weight.grad.full_tensor().norm() for weight in self.parameters())))

    norms, logger = [], TensorBoardLogger("parallel", version=0)
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    rank.train(Split(), make_batches(1), NanGuardCallback(), strategy=strategy, logger=logger, log_every_n_steps=1)
    assert rank.rank or read_scalars(logger.log_dir)["nanguard/grad_norm"][0] == pytest.approx(norms[0], rel=1e-4)


def ddp_with_a_static_graph(rank):
    skip_and_diagnose(rank, static_graph=True)


def ddp_with_a_scaler_and_modules_in_float32(rank):
    def run(made, *callbacks):
        return rank.train(Syncing(), made, KeepInFloat32(modules=["net.0"]), *callbacks, plugins=[amp(2.0**18)])

    made, guard = rank.batches(12, {7: "forward"}), NanGuardCallback()
    assert_identical(run(made, guard), run(without(made, [7])))
    assert guard.stats.faults == 1 < guard.stats.overflows


def ddp_with_manual_optimization(rank):
    def run(made, *callbacks):
        strategy = DDPStrategy(find_unused_parameters=True)
        return training_state(
            fit(Manual(), made, *callbacks, strategy=strategy, devices=2, use_distributed_sampler=False)
        )

    made, guard = rank.batches(6, {2: "backward"}), NanGuardCallback()
    assert_identical(run(made, guard), run(without(made, [2])))
    assert (guard.incidents[0].cause.rank, guard.incidents[0].cause.op) == (1, "sqrt")


def the_tab_has_the_totals_of_the_last_line(rank):
    guard, logger = NanGuardCallback(), TensorBoardLogger("totals", version=0)
    with contextlib.redirect_stderr(heard := io.StringIO()):
        rank.train(Syncing(), rank.batches(12, {2: "forward", 9: "input"}), guard, Sabotage([5]), logger=logger)
    if rank.rank == 0:
        totals = records_in(logger, "summary")[-1].header["totals"]
        line = "{steps} steps, {applied} applied and {skipped_steps} skipped; {faults} faults, 0 overflows, {rollbacks}"
        assert line.format(**totals) in heard.getvalue()
        assert (totals["steps"], totals["faults"], totals["rollbacks"]) == (12, 3, 1)


EVERYWHERE = [
    one_rank_goes_bad,
    a_collective_inside_the_step,
    a_replay_that_raises_on_one_rank,
    a_replay_that_runs_out_of_time,
    accumulation,
    rollback,
    rollback_after_validation,
    halt_and_resume,
    a_start_at_which_every_step_fails,
    no_ruined_checkpoint,
    an_unwritable_halt_checkpoint,
    the_logged_norm_is_the_whole_models,
    one_small_all_reduce_a_step,
    *rank_harm.EVERYWHERE,
    *rank_errors.EVERYWHERE,
    *rank_samples.EVERYWHERE,
]
SCENARIOS = {
    "ddp": [
        *EVERYWHERE,
        ddp_shares_snapshots_that_no_rank_has_room_for,
        ddp_shares_no_snapshot_of_ranks_that_differ,
        ddp_with_a_static_graph,
        ddp_with_a_scaler_and_modules_in_float32,
        ddp_with_manual_optimization,
        the_tab_has_the_totals_of_the_last_line,
        *rank_harm.UNDER_DDP,
        *rank_errors.UNDER_DDP,
        *rank_samples.UNDER_DDP,
        on_ranks.a_plain_loop_skips_rolls_back_and_halts,
        on_ranks.hugging_faces_trainer_skips_on_both_ranks,
    ],
    "fsdp": EVERYWHERE,
    "fsdp2": [*EVERYWHERE, fsdp2_with_partial_gradients, on_ranks.a_plain_loop_skips_rolls_back_and_halts],
}


def verdict_on(scenario, rank):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", UnguardedWarning)
        try:
            scenario(rank)
        except AssertionError:
            return traceback.format_exc()
    unexpected = [str(warning.message) for warning in heard if warning.category is UnguardedWarning]
    return "\n".join(unexpected) if unexpected and not hasattr(scenario, "is_unguarded") else "passed"


if __name__ == "__main__":
    torch.set_num_threads(1)
    this, names = Rank(sys.argv[1]), sys.argv[2:]
    for scenario in SCENARIOS[this.strategy]:
        if scenario.__name__ in names or not names:
            Path(f"{scenario.__name__}.{this.rank}").write_text(verdict_on(scenario, this))
