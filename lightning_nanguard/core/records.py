"""What the stages hand to one another, and to the user."""

from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, Literal

from lightning_nanguard.core import wording

Action = Literal["warn", "skip", "rollback", "halt"]
ACTIONS: tuple[Action, ...] = ("warn", "skip", "rollback", "halt")
"""From the weakest to the strongest."""


class Verdict(IntEnum):
    """How a step went. A batch with several optimizer steps takes the highest of theirs."""

    IDLE = 0  # There was no backward pass.
    HEALTHY = 1
    OVERFLOW = 2
    FAULT = 3


@dataclass(slots=True)
class Reading:
    """What was measured ahead of an optimizer step. All but the lists is the same on every rank."""

    verdict: Verdict
    loss: float
    """Unscaled, and averaged over the ranks."""
    scale: float | None
    grad_norm: float
    squares: list[float]
    """Each parameter's squared gradient norm, in model order."""
    unit: float = 1.0
    """The loss scale, if those gradients were still scaled."""
    weight_squares: list[float] | None = None
    """Each weight's squared norm, on some steps."""
    gradients: dict[str, float] = field(default_factory=dict)
    """The non-finite fraction of each gradient that has one."""
    buffers: tuple[str, ...] = ()
    """The buffers that this step turned non-finite."""
    micro_batch: int | None = None
    """The `total_batch_idx` of the first loss that was not finite."""
    ranks: tuple[int, ...] = ()
    """The ranks whose own loss or buffers were not finite."""

    @property
    def bad_loss(self) -> bool:
        return self.micro_batch is not None

    @property
    def skipped_by_scaler(self) -> bool:
        return self.scale is not None and bool(self.gradients)


@dataclass(frozen=True)
class Ruin:
    """The tensors of the training state that are not finite, on any rank."""

    weights: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    optimizer: tuple[str, ...] = ()
    averages: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.weights + self.buffers + self.optimizer + self.averages


@dataclass(frozen=True)
class Stats:
    """Running totals, which continue across a resume."""

    steps: int = 0
    faults: int = 0
    overflows: int = 0
    skipped_steps: int = 0
    rollbacks: int = 0


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Where a non-finite value came from. What is not known is `None`.

    Attributes:
        phase: `input`, `state`, `forward`, `backward`, `optimizer`, `divergence` or `unknown`. More may be added.
        module: As in `named_modules()`; `""` is the LightningModule.
        op: The ATen op or autograd Function. For `backward`, the forward call whose derivative was not finite.
        file: The innermost frame outside torch, Lightning and this package.
        line: The line in `file`.
        rows: Indices into the batch.
        rank: The global rank on which it began.
        fp32_modules: Modules that, run in fp32, made the step finite.
        evidence: What was measured, in prose that may change. It takes no part in comparisons.
        advice: What to try, likewise.
    """

    phase: str
    module: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    rows: tuple[int, ...] | None = None
    rank: int | None = None
    fp32_modules: tuple[str, ...] | None = None
    evidence: str | None = field(default=None, compare=False)
    advice: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return wording.cause_report(self)


@dataclass(kw_only=True)
class Incident:
    """A fault and its repeats. `str(incident)` is the report.

    Attributes:
        total_batch_idx: The first guilty batch, counted from 0 over the whole run.
        batch_idx: The same batch, counted within its epoch.
        epoch: Its epoch.
        global_step: `trainer.global_step` when that batch began.
        action: The strongest action taken: `warn`, `skip`, `rollback` or `halt`.
        count: How often the same phase, op and line were at fault.
        parameters: The parameters with non-finite gradients or values.
        cause: What the diagnosis found.
        path: The incident's folder, or `None` if it could not be written.
    """

    total_batch_idx: int
    batch_idx: int
    epoch: int
    global_step: int
    action: Action
    count: int = 1
    parameters: tuple[str, ...] = ()
    cause: Cause
    path: str | None = None
    _outcome: str = field(default="", repr=False)
    _id: str = field(default="", repr=False)
    _step: int = field(default=0, repr=False)  # On the loggers' axis.

    def __str__(self) -> str:
        return wording.incident_report(self)


def incident_to_dict(incident: Incident) -> dict[str, Any]:
    """Reduce an incident to what JSON and `torch.load(weights_only=True)` accept."""
    return {key.lstrip("_"): value for key, value in asdict(incident).items()}


def incident_from_dict(values: dict[str, Any]) -> Incident:
    def with_tuples(mapping: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in mapping.items()}

    values = with_tuples(values)
    private = {f"_{key}": values.pop(key) for key in ("outcome", "id", "step")}
    return Incident(cause=Cause(**with_tuples(values.pop("cause"))), **values, **private)


class TrainingHaltedError(RuntimeError):
    """Raised on every rank when the guard ends a run.

    Attributes:
        incident: What ended it.
        checkpoint_path: A checkpoint with finite weights that `fit(ckpt_path=...)` resumes, if there is one.
    """

    def __init__(self, incident: Incident, checkpoint_path: str | None) -> None:
        super().__init__(incident, checkpoint_path)
        self.incident = incident
        self.checkpoint_path = checkpoint_path

    def __str__(self) -> str:
        if self.checkpoint_path is None:
            way_on = "There is no checkpoint with finite weights. Mend the cause and start again."
        else:
            way_on = f"Mend the cause, then go on with trainer.fit(..., ckpt_path={self.checkpoint_path!r})"
        return f"Training halted.\n\n{self.incident}\n\n{way_on}"
