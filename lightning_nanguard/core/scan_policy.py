"""The policy of a scan, which applies no update and so has no run to decide about."""

from collections.abc import Callable
from dataclasses import replace

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.policy import Decision, Policy
from lightning_nanguard.core.restore_points import Answer
from lightning_nanguard.core.step_rules import Probes, StepRules
from lightning_nanguard.core.trouble import Plan, Reading, Trouble


class _ScanRules(StepRules):
    def judge(self, reading: Reading, top_norm: float, probes: Probes) -> Plan:
        self._replays_overflows, self._outsized_in_a_row = True, 0  # No batch may go unexamined.
        return replace(super().judge(reading, top_norm, probes), skip=True, hold_schedulers=True)


class ScanPolicy(Policy):
    trains = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.steps = _ScanRules(config)

    def observe(self, step: int, reading: Reading, plan: Plan, replaced: float = 0.0) -> None:
        if plan.is_applied:
            self.levels.add_norm(reading.grad_norm)

    def decide(self, trouble: Trouble, ask: Callable[[], Answer], has_rivals: bool = False) -> Decision | None:
        if trouble.state is not None:
            return Decision("halt", "the model is not finite")
        return Decision("warn") if trouble.reading is not None else None
