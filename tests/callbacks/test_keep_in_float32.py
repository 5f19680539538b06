import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanguard import KeepInFloat32, NanGuardCallback, replay
from tests.helpers import Model, assert_identical, fit, guarded, loader, make_batches, make_trainer, reproduced, sgd


class Staged(Model):
    """Notes the dtype that each of its layers puts out, in every stage."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.dtypes = []

    def training_step(self, batch, batch_idx):
        x, dtypes = batch[0], []
        for layer in self.layers:
            dtypes.append((x := layer(x)).dtype)
        self.dtypes.append(dtypes)
        return x.float().mean()

    validation_step = test_step = predict_step = training_step


HALF, FULL = torch.float16, torch.float32


@pytest.mark.parametrize(
    ("modules", "expected"),
    [(["layers.1"], [HALF, FULL, HALF]), (["*.[02]"], [FULL, HALF, FULL]), ("layers", [FULL] * 3)],
)
def test_the_modules_run_in_fp32_in_every_stage(modules, expected):
    model, data = Staged(), loader(make_batches(1))
    keys, seen = list(model.state_dict()), []
    look = LambdaCallback(on_train_start=lambda trainer, module: seen.append(list(module.state_dict())))
    trainer = make_trainer(KeepInFloat32(modules=modules), look, precision="16-mixed", num_sanity_val_steps=1)
    trainer.fit(model, data, data)
    trainer.validate(model, data, verbose=False)
    trainer.test(model, data, verbose=False)
    trainer.predict(model, data)
    assert model.dtypes == [expected] * 6
    assert seen == [keys]
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("whole", [True, False])
def test_under_torch_compile(whole):
    class Loud(Model):
        def loss(self, batch):
            return F.mse_loss(self.net(batch[0] * 1e4).float(), batch[1])

    def faults(*callbacks):
        torch.compiler.reset()
        model = Loud()
        model.net[0].weight.data *= 100
        model.net[1] = nn.LayerNorm(8)
        if not whole:
            model.net = torch.compile(model.net, backend="aot_eager")
        model = torch.compile(model, backend="aot_eager") if whole else model
        return guarded(model, make_batches(3), *callbacks, precision="16-mixed").stats.faults

    assert (faults(), faults(KeepInFloat32(modules=["net.0"]))) == (3, 0)


def test_a_copy_of_the_model_uses_its_own_weights():
    def duplicate(trainer, module):
        twins.extend([copy.deepcopy(module.layers[0]), pickle.loads(pickle.dumps(module.layers[0]))])

    twins = []
    fit(Staged(), make_batches(1), KeepInFloat32(modules=["layers.0"]), LambdaCallback(on_train_start=duplicate))
    for twin in twins:
        nn.init.zeros_(twin.weight)
        assert_identical(twin(torch.ones(4)), twin.bias)


@pytest.mark.parametrize(("pattern", "hint"), [("layer.1", "'layers.1'"), ("4", "'net.4'")])
def test_a_pattern_that_matches_nothing_suggests_near_names(pattern, hint):
    with pytest.raises(ValueError, match=f"no module matches '{pattern}'. Did you mean {hint}"):
        fit(Staged(), make_batches(1), KeepInFloat32(modules=["gate", pattern]))


def test_half_weights_and_an_empty_list_are_refused():
    with pytest.raises(ValueError, match="Use '16-mixed'"):
        fit(Staged(), make_batches(1), KeepInFloat32(modules=["gate"]), precision="16-true")
    with pytest.raises(ValueError, match="one or more names"):
        KeepInFloat32(modules=[])


class Residual(Model):
    """Three blocks add to a residual stream. With dropout, the first overflows and the last comes close."""

    def __init__(self):
        super().__init__(lambda weights: sgd(weights, lr=0))
        self.blocks = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(3))
        for block, gain in zip(self.blocks, (6e4, 1, 2e4), strict=True):
            nn.init.constant_(block.weight, gain / 4)

    def training_step(self, batch, batch_idx):
        x = torch.ones_like(batch[0])
        stream = sum((block(F.dropout(x, 0.5)) for block in self.blocks), x)
        return F.layer_norm(stream * batch[0], (4,))[:, 0].mean()


def test_the_set_also_holds_modules_that_are_close_to_the_limit():
    (incident,) = reproduced(Residual(), make_batches(2), precision="16-mixed")
    assert incident.cause.module == "blocks.0"
    assert incident.cause.fp32_modules == replay(incident.path, Residual()).fp32_modules == ("blocks.0", "blocks.2")
    assert "under 4 sets of random draws; 67.0% of the parameters stay in fp16" in incident.cause.evidence
    assert "In bf16: it is finite too" in incident.cause.evidence
    fix = KeepInFloat32(modules=incident.cause.fp32_modules)
    assert guarded(Residual(), make_batches(30), fix, precision="16-mixed").stats.faults == 0


def test_where_no_set_helps_none_is_offered():
    class Inline(Model):
        def training_step(self, batch, batch_idx):
            return (self.net(batch[0]) @ torch.full((1, 1), 1e6)).float().mean()

    guard = NanGuardCallback()
    fit(Inline(), make_batches(1), guard, precision="16-mixed")
    cause = guard.incidents[0].cause
    assert cause.fp32_modules is None
    assert "1,000,000 against fp16's 65,504" in cause.evidence
    assert "no set of submodules" in cause.evidence
    assert "KeepInFloat32" not in str(cause)
