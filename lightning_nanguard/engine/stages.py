"""The stages of one fit, wired together."""

from collections.abc import Callable

from lightning_nanguard.core import files
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.records import Incident
from lightning_nanguard.diagnosis.diagnoser import Diagnoser
from lightning_nanguard.engine.monitor import Monitor
from lightning_nanguard.engine.step import Phase, Step
from lightning_nanguard.measure.buffers import BufferCheck
from lightning_nanguard.measure.meter import Meter
from lightning_nanguard.measure.state_check import StateCheck
from lightning_nanguard.recovery.actions import Recovery
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.reporting.incidents import Incidents
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.micro_batches import Recorder
from lightning_nanguard.runtime.optimizers import has_one_falling_loss
from lightning_nanguard.runtime.step_state import StepState


class Stages:
    """What the parts of the engine share. All ranks make it together."""

    def __init__(self, loop: Loop, history: RunHistory, policy: Policy, notify: Callable[[Incident], None]) -> None:
        self.loop, self.history, self.policy = loop, history, policy
        self.config = config = policy.config
        self.step = Step()
        """The one that is under way."""
        self.before_step = StepState(loop.state, loop.console)
        self.buffers = BufferCheck(self.before_step, loop.ranks.device)
        self.meter = Meter(loop, self.buffers)
        self.monitor = Monitor(loop, history, self.meter, policy)
        self.state_check = StateCheck(loop.state, loop.ranks, loop.console)
        self.recorder = Recorder(loop.state, loop.console, config.diagnose or config.save_reproductions != 0)
        self.snapshots = Snapshots(config, loop, self.before_step.attributes)
        self.recovery = Recovery(loop, history, policy, self.snapshots, self.state_check.find)

        self.incidents = Incidents(
            loop, history, config.folder, self.monitor.fit_id, self.monitor.timeline, notify, policy.trains
        )
        folder = loop.checkpoints.folder if policy.trains else None
        beside_checkpoints = folder and files.join(folder, "reproductions")
        for_reproductions = beside_checkpoints if config.save_reproductions is None else self.incidents.dirpath
        self.diagnoser = Diagnoser(
            policy, loop, history, self.before_step, self.recorder, for_reproductions, self.snapshots.at_newest
        )
        self.known_weights: object = None

    def refresh(self) -> None:
        """Take note of the modules, parameters and buffers that have come or gone."""
        if self.step.phase is Phase.CLOSED:
            self.meter.refresh()
        self.known_weights = self.meter.weights
        self.policy.follows_loss = has_one_falling_loss(self.loop.state.optimizers)
        self.before_step.mark_stale()
        self.recorder.refresh()
        self.snapshots.adopt_new_tensors()
