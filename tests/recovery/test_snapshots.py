"""Which snapshots are kept, and what happens when memory runs out."""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanguard import TrainingHaltedError
from lightning_nanguard.adapters.lightning.loop import loop_of
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.levels import Levels
from lightning_nanguard.recovery import snapshots as snapshots_module
from lightning_nanguard.recovery.snapshot import size_in_bytes
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.runtime.attributes import Attributes
from tests.helpers import History, Model, Sabotage, assert_identical, fit, guarded, make_batches, one_line, ours


def snapshots_of(model, **keywords):
    loop = loop_of(fit(model, make_batches(1)))
    return Snapshots(Config(**keywords), loop, Attributes(loop.state))


def test_a_young_run_has_more_snapshots():
    snapshots, taken = snapshots_of(Model()), []
    for step in range(301):
        if snapshots.is_due():
            snapshots.take(step, Levels())
            taken.append(step)
        snapshots.points.count_update(1.0)
    assert (taken, [point.step for point in snapshots.points.kept]) == (
        [0, 32, 64, 100, 200, 300],
        [100, 200, 300],
    )


@pytest.mark.parametrize("fits", [0, 1, 2, 3, 9])
def test_fewer_are_kept_where_fewer_fit(fits):
    size = size_in_bytes(loop_of(fit(Model(), make_batches(1))).state, set())[0]
    snapshots = snapshots_of(Model(), max_snapshot_gb=fits and (fits + 0.5) * size / 1e9)
    for step in range(5):
        snapshots.take(step, Levels())
    assert len(snapshots.points.kept) == min(fits, 3)


def with_a_frozen_base():
    model = Model()
    model.base = torch.nn.Linear(500, 500).requires_grad_(False)
    return model


def test_frozen_weights_are_kept_once_for_all_snapshots():
    snapshots, memory = snapshots_of(model := with_a_frozen_base(), max_snapshot_gb=0.0011), set()
    for step in range(3):
        snapshots.take(step, Levels())
        memory.add(snapshots.newest()[1].host_tensors()[id(model.base.weight)].data_ptr())
    assert (len(snapshots.points.kept), len(memory)) == (3, 1)


def test_a_frozen_weight_that_changes_anyway_is_rolled_back_with_the_rest():
    teach = LambdaCallback(on_train_batch_end=lambda trainer, model, *args: model.base.bias.data.add_(1))
    history = History()
    guarded(with_a_frozen_base(), make_batches(20), teach, Sabotage([17]), history, guard={"snapshot_every_n_steps": 5})
    assert_identical(history.states[19]["model"], history.states[15]["model"])


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize(("broken_at", "back_to"), [(69, 64), (63, 32)])
def test_a_snapshot_that_holds_the_damage_is_passed_over(broken_at, back_to, diagnose):
    guard = guarded(Model(), make_batches(84), Sabotage([broken_at], 1e30), guard={"diagnose": diagnose})
    assert guard.stats.rollbacks == 1
    assert f"to step {back_to}, because" in "".join(map(one_line, guard.incidents))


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


@pytest.mark.parametrize(
    ("every", "expected"), [(None, [0, 1500, 3000, 6000, 12000]), (4000, [0, 32, 64, 4000, 8000, 12000])]
)
def test_by_default_large_ones_are_spaced_by_their_size(every, expected, monkeypatch):
    """A step takes 0.1 s, and a snapshot 3 s: 2% of the time at first, and 0.5% in the long run."""
    monkeypatch.setattr(snapshots_module, "time", SimpleNamespace(monotonic=lambda: step / 10))
    monkeypatch.setattr(snapshots_module, "_SECONDS_PER_MODULE", 2.99 / len(list(Model().modules())))
    step, taken = 0, []
    snapshots = snapshots_of(Model(), snapshot_every_n_steps=every)
    for step in range(12_001):
        if snapshots.is_due():
            snapshots.take(step, Levels())
            taken.append(step)
        snapshots.points.count_update(1.0)
    assert taken == expected
