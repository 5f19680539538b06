"""Which snapshots are kept, and what happens when memory runs out."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanguard import TrainingHaltedError
from lightning_nanguard.core.config import Config
from lightning_nanguard.integration.loop import LightningLoop
from lightning_nanguard.recovery.snapshot import size_in_bytes
from lightning_nanguard.recovery.snapshots import Snapshots
from tests.helpers import History, Model, Sabotage, assert_identical, fit, guarded, make_batches, ours


def kept_after(script, capacity=3):
    """Take a snapshot every 2 updates. In `script`, `.` is a usual update, `^` a high loss and `!` an outlier."""
    loop = LightningLoop(fit(Model(), make_batches(1)))
    config = Config(
        snapshot_every_n_steps=2, max_snapshot_gb=(capacity + 0.5) * size_in_bytes(loop.state, set())[0] / 1e9
    )
    snapshots = Snapshots(config, loop.state, loop.ranks, loop.console, enabled=True)
    snapshots.take(0, verified=True)
    for step, letter in enumerate(script, 1):
        snapshots.points.count_update(9.0 if letter == "^" else 1.0, steady=letter != "!")
        if snapshots.is_due(before_update=False):
            snapshots.take(step, verified=False)
    return snapshots


def described(snapshots):
    return [(point.step, point.verified) for point in snapshots.points.kept]


def test_the_oldest_snapshot_makes_room():
    assert described(kept_after("........")) == [(4, True), (6, True), (8, False)]


@pytest.mark.parametrize(("capacity", "others"), [(3, [(8, False), (10, False)]), (2, [(10, False)])])
def test_the_only_verified_snapshot_is_never_evicted(capacity, others):
    assert described(kept_after("....!!!!!!", capacity)) == [(2, True), *others]


def test_a_spike_drops_the_snapshots_since_its_start_but_not_the_oldest():
    snapshots = kept_after("........")
    snapshots.distrust(since_step=1)
    assert described(snapshots) == [(4, True)]


def test_going_back_drops_the_later_snapshots():
    snapshots = kept_after(".........")
    assert snapshots.restore(snapshots.points.kept[1]) == 3
    assert described(snapshots) == [(4, True), (6, True)]


def with_a_frozen_base():
    model = Model()
    model.base = torch.nn.Linear(500, 500).requires_grad_(False)
    return model


def test_frozen_weights_are_kept_once_for_all_snapshots():
    loop = LightningLoop(fit(with_a_frozen_base(), make_batches(1)))
    snapshots = Snapshots(Config(max_snapshot_gb=0.0011), loop.state, loop.ranks, loop.console, enabled=True)
    memory = set()
    for step in range(3):
        snapshots.take(step, verified=True)
        memory.add(snapshots.newest()[1].host_tensors(loop.state)[id(loop.state.model.base.weight)].data_ptr())
    assert (len(snapshots.points.kept), len(memory)) == (3, 1)


def test_a_frozen_weight_that_changes_anyway_is_rolled_back_with_the_rest():
    teach = LambdaCallback(on_train_batch_end=lambda trainer, model, *args: model.base.bias.data.add_(1))
    history = History()
    guarded(with_a_frozen_base(), make_batches(20), teach, Sabotage([17]), history, guard={"snapshot_every_n_steps": 5})
    assert_identical(history.states[19]["model"], history.states[10]["model"])


def test_pinned_memory_counts_as_it_is_rounded(monkeypatch):
    state = LightningLoop(fit(with_a_frozen_base(), make_batches(1))).state
    frozen = {id(state.model.base.weight)}
    assert size_in_bytes(state, frozen)[1] == 500 * 500 * 4
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    assert size_in_bytes(state, frozen)[1] == 2**20


@pytest.mark.parametrize(("wrecked_at", "diagnose", "back_to"), [(55, True, 50), (55, False, 0), (49, True, 0)])
def test_a_replay_verifies_the_newest_snapshot(wrecked_at, diagnose, back_to):
    """Too few steps have followed the one from step 50. In the last case it holds the damage."""
    options = {"snapshot_every_n_steps": 50, "diagnose": diagnose}
    guard = guarded(Model(), make_batches(70), Sabotage([wrecked_at], 1e30), guard=options)
    assert guard.stats.rollbacks == 1
    assert f"to step {back_to}, because" in "".join(map(str, guard.incidents))


class NoMemory(TorchDispatchMode):
    """Once `is_full`, it refuses to allocate a snapshot's tensors."""

    is_full = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.is_full and op is torch.ops.aten.empty_like.default:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return op(*args, **kwargs or {})

    def filling_at(self, step):
        return LambdaCallback(on_train_batch_start=lambda *args: setattr(self, "is_full", args[-1] >= step))


@pytest.mark.unguarded
def test_no_memory_for_a_later_snapshot_keeps_the_earlier_ones(recwarn):
    with NoMemory() as memory:
        guard = guarded(
            Model(), make_batches(20), memory.filling_at(4), Sabotage([16]), guard={"snapshot_every_n_steps": 3}
        )
    assert guard.stats.rollbacks == 1
    assert sum("keeping 2 snapshots" in text for text in ours(recwarn)) == 1


@pytest.mark.unguarded
def test_no_memory_for_any_snapshot_behaves_as_halt(recwarn):
    with NoMemory() as memory, pytest.raises(TrainingHaltedError) as raised:
        guarded(Model(), make_batches(20), memory.filling_at(0), Sabotage([16]))
    assert raised.value.incident.total_batch_idx == 17
    assert sum("no snapshot fits" in text for text in ours(recwarn)) == 1
