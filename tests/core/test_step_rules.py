"""The first table, row by row."""

import math
from dataclasses import dataclass, field

import pytest

from lightning_nanguard.core import step_rules
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.run_state import RunState
from lightning_nanguard.core.trouble import Gradient, Reading

BAD_GRADIENT = {"grad_norm": math.nan, "gradients": {"weight": 1.0}}
SPIKES = {"rollback_on_spike": True}
BAD_LOSS = {"loss": math.nan, "micro_batch": 0, "ranks": (0,)}


def reading(**fields):
    return Reading(**{"loss": 1.0, "grad_norm": 1.0} | fields)


@dataclass
class Probes:
    """`fails` is what a replay at a small scale gives, and `after_clipping` the norm that clipping leaves."""

    norm: float
    fails: bool | None = None
    after_clipping: float | None = None
    optimizer_limit: float = 1e20
    scaler_can_skip: bool = True
    replays: list = field(default_factory=list)

    def clipped(self):
        norm = self.norm if self.after_clipping is None else self.after_clipping
        return Gradient(norm, "Adam" if norm > self.optimizer_limit else "")

    def fails_at(self, scale):
        self.replays.append(scale)
        return self.fails


def rules_of(has_rolled_back=False, **keywords):
    return Config(**keywords), RunState(has_rolled_back=has_rolled_back)


def judge(rules, step, top_norm=1.0, **probes):
    probes = Probes(step.grad_norm, **probes)
    config, state = rules
    state.levels.top_norm = top_norm
    step_rules.observe(state, step, plan := step_rules.judge(config, state, step, probes))
    return plan, probes.replays


@pytest.mark.parametrize(
    ("fields", "probes", "keywords", "verdict", "skips"),
    [
        ({}, {}, {}, "HEALTHY", False),
        ({"is_idle": True, "grad_norm": 0.0}, {}, {}, "IDLE", False),
        (BAD_LOSS, {}, {}, "HARMLESS", False),
        (BAD_LOSS | {"grad_norm": 0.0}, {}, {"action": "halt"}, "HARMLESS", False),
        (BAD_GRADIENT, {}, {}, "FAULT", True),
        (BAD_GRADIENT, {}, {"action": "warn"}, "FAULT", False),
        (BAD_GRADIENT, {"after_clipping": 3.0}, {}, "HEALTHY", False),
        (BAD_GRADIENT | BAD_LOSS, {"after_clipping": 3.0}, {}, "HARMLESS", False),
        ({"buffers": ("running_var",)}, {}, {}, "FAULT", True),
        (BAD_LOSS | {"raised": True}, {}, {}, "FAULT", True),
        (BAD_GRADIENT | {"scale": 1024.0}, {"fails": True}, {}, "OVERFLOW", False),
        (BAD_GRADIENT | {"scale": 1024.0}, {"scaler_can_skip": False}, {}, "OVERFLOW", True),
        (BAD_GRADIENT | BAD_LOSS | {"scale": 1024.0}, {"fails": True}, {}, "FAULT", True),
        (BAD_GRADIENT | BAD_LOSS | {"scale": 1024.0}, {"fails": None}, {}, "FAULT", True),
        (BAD_GRADIENT | BAD_LOSS | {"scale": 1024.0}, {"fails": False}, {}, "OVERFLOW", False),
        (BAD_GRADIENT | {"scale": 1.0}, {"fails": True}, {}, "FAULT", True),
        (BAD_GRADIENT | {"scale": 0.5}, {"fails": False}, {}, "OVERFLOW", False),
        (BAD_GRADIENT | {"scale": 0.5}, {"fails": None}, {}, "OVERFLOW", False),
        (BAD_GRADIENT | {"scale": 1.0}, {"fails": False}, {"min_loss_scale": 1}, "FAULT", True),
        ({"grad_norm": 1e19}, {}, {}, "HEALTHY", False),
        ({"grad_norm": 100.0}, {}, SPIKES, "HEALTHY", False),
        ({"grad_norm": 101.0}, {}, SPIKES, "FAULT", True),
        ({"grad_norm": 101.0} | BAD_LOSS, {}, {"has_rolled_back": True}, "FAULT", True),
        ({"grad_norm": 1e9}, {"after_clipping": 1.0}, SPIKES, "HEALTHY", False),
        ({"grad_norm": 1e9}, {}, {"rollback_on_spike": False, "has_rolled_back": True}, "HEALTHY", False),
        ({"grad_norm": 1e9}, {}, {"action": "warn"} | SPIKES, "HEALTHY", False),
        ({"grad_norm": 1e21}, {}, {"rollback_on_spike": False}, "FAULT", True),
    ],
    ids=str,
)
def test_one_step(fields, probes, keywords, verdict, skips):
    plan, _ = judge(rules_of(**keywords), reading(**fields), **probes)
    assert (plan.verdict.name, plan.skip) == (verdict, skips)


def test_no_gradient_is_outsized_before_there_is_a_typical_one():
    assert not judge(rules_of(**SPIKES), reading(grad_norm=1e9), top_norm=0)[0].skip


def test_outsized_gradients_are_skipped_patience_times_in_a_row_at_most():
    rules = rules_of(patience=2, **SPIKES)
    skips = [judge(rules, reading(grad_norm=norm))[0].skip for norm in (1e3, 1e3, 1e3, 1e3, 1, 1e3)]
    assert skips == [True, True, False, False, False, True]


def scaled(script, fails, scale=1024.0):
    """`.` is a finite step and `o` an overflow. In the result, `r` is a replay that passed and `R` one that failed."""
    rules, letters = rules_of(), ""
    for letter in script:
        plan, replays = judge(rules, reading(scale=scale, **BAD_GRADIENT if letter == "o" else {}), fails=fails)
        letters += "R" if plan.undo else "r" if replays else letter
        scale = plan.set_scale or (scale / 2 if letter == "o" else scale)
    return letters, scale


@pytest.mark.parametrize(
    ("script", "fails", "expected"),
    [
        ("ooooooooo.", True, ("ooooooooo.", 2)),
        ("oooooooooooo", True, ("ooooooooooRR", 1024)),
        (".o.o.o.o.o.o.o.o", True, (".o.o.o.o.o.o.R.R", 1024)),
        (".ooooooo.o", False, (".oooooor.o", 4)),
        ("oooooooooooo.", False, ("oooooooooorr.", 0.25)),
    ],
)
def test_an_overflow_is_replayed_only_once_the_scale_has_sunk(script, fails, expected):
    assert scaled(script, fails) == expected


def test_a_reading_is_frozen():
    with pytest.raises(AttributeError):
        reading().loss = 0
