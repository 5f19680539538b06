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
from tests.helpers import Model, Sabotage, fit, guarded, make_batches, ours


def kept_after(script, capacity=3):
    """Take a snapshot every 2 updates. In `script`, `.` is a usual update, `^` a high loss and `!` an outlier."""
    loop = LightningLoop(fit(Model(), make_batches(1)))
    config = Config(
        snapshot_every_n_steps=2, max_snapshot_gb=(capacity + 0.5) * size_in_bytes(loop.state, set())[0] / 1e9
    )
    snapshots = Snapshots(config, loop.state, loop.ranks, loop.console, enabled=True)
    snapshots.take(0, verified=True)
    for step, letter in enumerate(script, 1):
        snapshots.points.count_update(9.0 if letter == "^" else 1.0, usual=letter != "!")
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
