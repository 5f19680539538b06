"""Pins what each private name in `compat.py` means, so that an upgrade that breaks one points straight at it."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import nn
from torchmetrics import SumMetric

from lightning_nanguard.runtime import compat
from tests.helpers import History, Manual, Model, adam, fit, make_batches, make_trainer, read_scalars, sgd


def test_the_loops_counters():
    def look(trainer, module, *args):
        seen.append((compat.logger_step(trainer), compat.is_accumulating(trainer), compat.current_hook(module)))

    seen = []
    fit(Model(), make_batches(3), LambdaCallback(on_after_backward=look), accumulate_grad_batches=2)
    assert seen == [(0, True, "on_after_backward"), (0, False, "on_after_backward"), (1, False, "on_after_backward")]


@pytest.mark.parametrize("kind", [Model, Manual])
def test_moving_the_trainer_to_another_position(kind):
    def position():
        return trainer.fit_loop.total_batch_idx, trainer.fit_loop.batch_idx, trainer.current_epoch, trainer.global_step

    trainer = fit(kind(), make_batches(2))
    before = position()
    with compat.at_position(trainer, 7, 3, 2, 5):
        assert position() == (7, 3, 2, 5)
    assert position() == before
    assert compat.step_counter(trainer).completed == trainer.global_step
    assert compat.attached_trainer(trainer.lightning_module) is trainer


def test_logged_values_replace_their_tensors():
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            self.log("value", float(batch_idx + 1), on_step=True, on_epoch=True, batch_size=1)
            (result,) = compat.logged_results(self.trainer).values()
            kept.append((result.value, result.cumulated_batch_size))
            states.append(compat.result_state(result))
            if batch_idx == 1:
                compat.rewind_result(result, states[0])
            return self.loss(batch)

    kept, states = [], []
    trainer = fit(Logging(), make_batches(2))
    assert kept == [(1, 1), (3, 2)]
    assert compat.callback_metrics(trainer)["value_step"] == trainer.callback_metrics["value_epoch"] == 1


def test_hooks_flags_and_toggling():
    assert not compat.overrides(Model(), "on_after_backward")
    assert not compat.overrides(History(), "on_after_backward")
    assert compat.overrides(History(), "on_train_batch_start")
    assert compat.detects_anomalies(make_trainer(detect_anomaly=True))
    model = Manual()
    model.toggle_optimizer(fit(model, make_batches(1)).optimizers[0])
    compat.untoggle(model)
    assert model.critic.weight.requires_grad


def test_writing_a_summary():
    logger = TensorBoardLogger("logs", prefix="a")
    compat.add_summary(logger, Summary(value=[{"tag": compat.logger_prefix(logger) + "b", "simple_value": 2}]), 5)
    logger.finalize("success")
    assert read_scalars(logger.log_dir) == {"a-b": {5: 2}}


def test_weight_averages():
    swa = StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=1, device=None)
    assert compat.averaging_callbacks(fit(Model(), make_batches(1), swa, max_epochs=2)) == [swa]
    assert {"net.0.weight", "n_averaged"} <= set(compat.averaged_tensors(swa))


def test_modules_and_metrics():
    norm, metric = nn.InstanceNorm1d(2, track_running_stats=True), SumMetric()
    assert compat.is_normalization(norm)
    assert compat.buffer_table(norm)["running_mean"] is norm.running_mean
    assert "sum_value" in compat.metric_fields(metric)
    assert set(compat.metric_fields(metric)) <= set(vars(metric))
    wrapper = torch.compile(norm, backend="eager")
    assert [compat.is_compiled(module) for module in (norm, wrapper, torch.compile(Model()))] == [False, True, True]
    assert [compat.uncompiled_name(name) for name, _ in nn.Sequential(wrapper).named_modules()] == ["", "0", "0"]


def test_tensors():
    tensor = torch.tensor([3.0, 4.0])
    compat.copy_all([tensor[:1]], [torch.tensor([-3.0])])
    assert (compat.version(tensor), compat.norms([tensor.half()], torch.float32)[0]) == (1, 5)
    assert compat.storage_id(tensor[1:]) == compat.storage_id(tensor) != compat.storage_id(tensor + 1)
    assert compat.tensor_id(tensor) == compat.tensor_id(compat.local(tensor)) != compat.tensor_id(tensor[1:])


def test_the_scaler():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=8.0), nn.Parameter(torch.ones(1))
    optimizer = sgd([weight])
    assert compat.scale_tensor(scaler) is None
    scaler.scale(weight.sum()).backward()
    assert (compat.scale_tensor(scaler), compat.is_unscaled(scaler, optimizer)) == (8, False)
    scaler.unscale_(optimizer)
    assert compat.is_unscaled(scaler, optimizer)
    assert [compat.unscales_itself(make([weight])) for make in (adam, partial(adam, fused=True))] == [False, True]


def test_a_node_is_numbered_before_its_op_is_dispatched_and_is_known_in_backward():
    class Spy(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = compat.running_node()
            seen.append(compat.newest_node_number() if node is None else compat.node_number(node))
            return op(*args, **kwargs or {})

    seen, leaf, one = [], torch.ones((), requires_grad=True), torch.ones(())
    with Spy():
        torch.autograd.grad(result := leaf.neg(), leaf, one)
        with compat.unseen_by_modes():
            one + 1
    assert seen == [compat.node_number(result.grad_fn)] * 2
    assert compat.custom_function_name(result.grad_fn) is None
    assert compat.argument_schema(torch.ops.aten.add_.Tensor)[:2] == [("self", True), ("other", False)]
