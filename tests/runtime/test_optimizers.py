"""All that an optimizer keeps is checked and restored, wherever it keeps it."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from torch.optim import SGD, Optimizer

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
    Manual,
    Model,
    Sabotage,
    adam,
    assert_identical,
    at_batch,
    decaying,
    fit,
    is_finite,
    make_batches,
    rolled_back,
    sgd,
    training_state,
    without,
)


class Wrapper(Optimizer):
    """Keeps its state in an inner optimizer."""

    def __init__(self, parameters):
        self.inner = adam(parameters)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Lookahead(Wrapper):
    """Has slow weights and a count among its attributes."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.count, self.slow = 0, None

    def step(self, closure=None):
        loss = super().step(closure)
        self.count += 1
        if self.count % 3 == 0:
            self.slow = self.slow or [weight.detach().clone() for weight in self.param_groups[0]["params"]]
            for slow, weight in zip(self.slow, self.param_groups[0]["params"], strict=True):
                weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss

    def state_dict(self):
        return super().state_dict() | {"count": self.count, "slow": self.slow}


class Combined(Optimizer):
    """One optimizer for the matrices and one for the rest, as Muon is used. It never calls `Optimizer.__init__`."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.parts = [sgd([w for w in parameters if w.dim() == 2]), adam([w for w in parameters if w.dim() != 2])]
        self.defaults = {}

    def __reduce__(self):
        return object.__new__, (Combined,), vars(self)

    def __setstate__(self, state):
        vars(self).update(state)

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self):
        return {key: value for part in self.parts for key, value in part.state.items()}

    def zero_grad(self, set_to_none=True):
        for part in self.parts:
            part.zero_grad(set_to_none)

    def step(self, closure=None):
        loss = closure()
        for part in self.parts:
            part.step()
        return loss

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}


class Duck:
    """Lightning takes any object with these attributes for an optimizer."""

    def __init__(self, parameters):
        self.inner = adam(parameters)
        self.state, self.param_groups, self.defaults = self.inner.state, self.inner.param_groups, self.inner.defaults

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Forwarding:
    """Has all that it needs from `__getattr__`."""

    def __init__(self, parameters):
        self.inner = adam(parameters)

    def __getattr__(self, name):
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class InGroups(SGD):
    """Keeps running values in its parameter groups, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.02)

    def step(self, closure=None):
        loss, group = super().step(closure), self.param_groups[0]
        group["k"] = group.get("k", 0) + 1
        group["d"] = 0.9 * group.get("d", 0.0) + group["params"][0].grad.norm().item()
        group["lr_max"] = max(group.get("lr_max", 0.0), group["d"])
        group["norms"] = [*group.get("norms", [])[-2:], group["d"]]
        return loss


class WithHistory(SGD):
    """Keeps Python numbers in its state, and a list that it edits in place."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.02)

    def step(self, closure=None):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            state.setdefault("norms", []).append(weight.grad.norm().item())
            state["total"] = state.get("total", 0.0) + state["norms"][-1]
        return loss


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0


class WithArrays(Wrapper):
    """Scales its steps by statistics that it keeps in NumPy arrays, a set and objects, and edits in place."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.latest, self.mean, self.seen, self.mode = np.zeros(3), Mean(), set(), bytearray()

    def step(self, closure=None):
        loss, group = super().step(closure), self.param_groups[0]
        for weight in group["params"]:
            state = self.state[weight] = self.state[weight] or {"sum": np.zeros(weight.shape), "mean": Mean()}
            state["sum"] += weight.grad.numpy()
            state["mean"].count += 1
            weight.data -= 1e-3 * torch.from_numpy(state["sum"]).float() / state["mean"].count
        self.latest[self.mean.count % 3] = group["peak"] = np.float32(weight.grad.abs().max())
        self.mean.total += self.latest.sum()
        self.mean.count += 1
        self.seen.add(self.mean.count)
        self.mode.append(0)
        return loss

    def state_dict(self):
        own = [self.latest.copy(), self.mean.total, sorted(self.seen), len(self.mode)]
        return {"inner": self.inner.state_dict(), "own": own}


class Averaging(Wrapper):
    """Keeps a module, whose mask is no fault."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.average = torch.nn.ParameterList(weight.detach().clone() for weight in self.param_groups[0]["params"])
        self.average.register_buffer("mask", torch.tensor([0, -math.inf]), persistent=False)

    def step(self, closure=None):
        loss = super().step(closure)
        for average, weight in zip(self.average, self.param_groups[0]["params"], strict=True):
            average.data.lerp_(weight.data, 0.1)
        return loss

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "average": dict(self.average.state_dict())}


OWN = [Wrapper, Lookahead, Combined, Duck, Forwarding, InGroups, WithHistory, WithArrays, Averaging]
TORCHS = [getattr(torch.optim, name) for name in ("ASGD", "Adafactor", "Adagrad", "NAdam", "Rprop")]


@pytest.mark.parametrize("optimizer", [*OWN, *TORCHS, partial(adam, amsgrad=True, lr=torch.tensor(0.01))])
def test_a_skip_and_a_rollback_leave_the_state_of_a_run_without_those_batches(optimizer):
    made, guard = make_batches(12, {1: "forward"}), NanGuardCallback(snapshot_every_n_steps=2)
    actual = training_state(fit(Model(optimizer), made, guard, Sabotage([7])))
    assert_identical(actual, training_state(fit(Model(optimizer), without(made, [1, *rolled_back(guard, 8)]))))
    assert (guard.stats.faults, guard.stats.rollbacks) == (2, 1)


def first_state(optimizer):
    return next(iter(optimizer.state.values()))


SPOILERS = {
    Wrapper: lambda optimizer: first_state(optimizer.inner)["exp_avg_sq"].fill_(math.inf),
    Lookahead: lambda optimizer: optimizer.slow[0].fill_(math.nan),
    Combined: lambda optimizer: first_state(optimizer.parts[1])["exp_avg_sq"].fill_(math.inf),
    Averaging: lambda optimizer: optimizer.average[0].data.fill_(math.nan),
    InGroups: lambda optimizer: optimizer.param_groups[0].update(d=math.nan),
    WithHistory: lambda optimizer: first_state(optimizer).update(total=math.nan),
}


@pytest.mark.parametrize("optimizer", SPOILERS)
def test_nonfinite_state_reaches_no_checkpoint_wherever_it_lies(optimizer):
    guard, saver = NanGuardCallback(), ModelCheckpoint()
    spoil = at_batch(3, lambda trainer: SPOILERS[optimizer](trainer.optimizers[0]))
    fit(Model(optimizer), make_batches(5), spoil, guard, saver)
    assert (guard.stats.rollbacks, guard.incidents[0].cause.phase) == (1, "optimizer")
    assert is_finite(torch.load(saver.best_model_path, weights_only=False)["optimizer_states"])


PLAIN_DATA = {
    "array": lambda optimizer: optimizer.latest.fill(math.inf),
    "array of a weight": lambda optimizer: first_state(optimizer)["sum"].fill(math.nan),
    "NumPy scalar": lambda optimizer: optimizer.param_groups[0].update(peak=np.float32("nan")),
    "object": lambda optimizer: setattr(optimizer.mean, "total", math.nan),
    "list": lambda optimizer: first_state(optimizer).update(norms=[1.0, math.nan]),
}


@pytest.mark.parametrize("where", PLAIN_DATA)
def test_nonfinite_plain_data_is_found_and_put_back(where):
    guard, means = NanGuardCallback(snapshot_every_n_steps=2), []
    keep = at_batch(0, lambda trainer: means.append(trainer.optimizers[0].mean))
    spoil = at_batch(6, lambda trainer: PLAIN_DATA[where](trainer.optimizers[0]))
    trainer = fit(Model(WithArrays), make_batches(7), keep, spoil, guard)
    assert_identical(
        training_state(trainer), training_state(fit(Model(WithArrays), make_batches(rolled_back(guard, 6).start)))
    )
    assert (guard.stats.rollbacks, guard.incidents[0].cause.phase) == (1, "optimizer")
    assert trainer.optimizers[0].mean is means[0]


def test_placeholders_in_plain_data_and_scalars_are_no_fault():
    class Unfilled(Wrapper):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.last_loss, self.best = math.nan, torch.tensor(math.inf)
            self.param_groups[0].update(recent=[math.nan] * 3, itself=(loop := {}))
            loop["loop"] = loop

        def step(self, closure=None):
            self.state["history"].setdefault("losses", np.full(100, math.nan))[0] = 1
            self.state[self.param_groups[0]["params"][0]].setdefault("lowest", torch.tensor(math.inf))
            return super().step(closure)

    guard = NanGuardCallback(snapshot_every_n_steps=2)
    fit(Model(Unfilled), make_batches(5), guard)
    assert not guard.incidents


class Bounded(Wrapper):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("upper", torch.full_like(weight, math.inf))
        return super().step(closure)


def test_a_tensor_that_holds_inf_from_the_first_update_on_is_no_fault(tmp_path):
    guard = NanGuardCallback(snapshot_every_n_steps=2)
    fit(Model(Bounded), make_batches(5), guard).save_checkpoint(tmp_path / "last.ckpt")
    fit(Model(Bounded), make_batches(5), guard, ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert (guard.stats.steps, guard.incidents) == (10, [])


def test_nan_in_such_a_tensor_is_found():
    guard = NanGuardCallback()
    spoil = at_batch(3, lambda trainer: first_state(trainer.optimizers[0])["upper"].fill_(math.nan))
    fit(Model(Bounded), make_batches(5), spoil, guard)
    assert (guard.stats.rollbacks, guard.incidents[0].cause.phase) == (1, "optimizer")


def test_inf_in_a_running_average_is_no_placeholder():
    guard = NanGuardCallback()
    spoil = at_batch(0, lambda trainer: SPOILERS[Wrapper](trainer.optimizers[0]))
    fit(Model(Wrapper), make_batches(5), spoil, guard)
    assert guard.stats.rollbacks == 1


def test_a_limit_of_inf_among_the_settings_is_no_fault():
    guard = NanGuardCallback()
    fit(Model(lambda weights: sgd([{"params": list(weights), "growth_rate": math.inf}])), make_batches(3), guard)
    assert not guard.incidents


def test_a_scheduler_inside_the_optimizer_stays_tied_to_it_and_keeps_its_place():
    class Scheduled(Wrapper):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.scheduler = decaying(self.inner)

        def step(self, closure=None):
            super().step(closure)
            self.scheduler.step()

    guard = NanGuardCallback(snapshot_every_n_steps=2)
    (optimizer,) = fit(Model(Scheduled), make_batches(10), guard, Sabotage([6])).optimizers
    assert (guard.stats.rollbacks, optimizer.param_groups[0]["lr"]) == (1, pytest.approx(0.01 * 0.98**9))


def test_an_optimizer_whose_state_dict_is_its_attributes():
    class Noam(Duck):
        def zero_grad(self, set_to_none=True):
            super().zero_grad()

        def state_dict(self):
            return {key: value for key, value in vars(self).items() if key not in ("inner", "state", "param_groups")}

    saver = ModelCheckpoint()
    fit(Manual(optimizer=Noam), make_batches(2), NanGuardCallback(), saver)
    assert list(torch.load(saver.best_model_path, weights_only=True)["optimizer_states"][0]) == ["defaults"]


def test_a_hook_on_the_optimizer_outlives_a_rollback():
    steps = []
    hook = at_batch(1, lambda trainer: trainer.optimizers[0].register_step_post_hook(lambda *args: steps.append(1)))
    fit(Model(Wrapper), make_batches(8), NanGuardCallback(), hook, Sabotage([3]))
    assert len(steps) == 5


def test_unfreezing_under_several_manual_optimizers():
    class Several(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.manual_backward(self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [make(self.net[-1].parameters()) for make in (sgd, adam, sgd)]

    class Unfreeze(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1 and not isinstance(optimizer, SGD):
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    made = make_batches(3)
    actual = training_state(fit(Several(), made, NanGuardCallback(), Unfreeze(), max_epochs=3))
    assert_identical(actual, training_state(fit(Several(), made, Unfreeze(), max_epochs=3)))
