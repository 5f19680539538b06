"""What the user gets to see: totals, incidents and their causes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from lightning_nanguard.core import wording
from lightning_nanguard.core.finding import Finding
from lightning_nanguard.core.samples import BadSample, Blame
from lightning_nanguard.core.trouble import Position

Action = Literal["warn", "skip", "rollback", "halt"]
ACTIONS: tuple[Action, ...] = ("warn", "skip", "rollback", "halt")
"""From the weakest to the strongest."""
Stage = Literal["train", "validate", "test", "predict"]
MAX_SAMPLES_LISTED = 1000
_MANY_SAMPLES = 20
_BATCH_OF = {"train": "batch", "validate": "validation batch", "test": "test batch", "predict": "predict batch"}


@dataclass(frozen=True)
class Stats:
    """Running totals, which continue across a resume."""

    steps: int = 0
    faults: int = 0
    overflows: int = 0
    skipped_steps: int = 0
    rollbacks: int = 0
    evaluation_faults: int = 0
    replaced_samples: int = 0
    left_out_samples: int = 0
    rolled_back_steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Cause:
    """Where a non-finite value came from. What is not known is `None`.

    Attributes:
        phase: `input`, `state`, `forward`, `backward`, `optimizer`, `divergence`, `outlier` or `unknown`. More may
            be added.
        module: As in `named_modules()`; `""` is the model itself.
        op: The ATen op or autograd Function. For `backward`, the forward call whose derivative was not finite. For
            `input`, the op of the dataset or the collate function that made the value.
        file: The innermost frame outside torch, Lightning and this package.
        line: The line in `file`.
        rows: Indices into the batch. In a batch of graphs or packed sequences they count the samples.
        rank: The global rank on which it began.
        fp32_modules: Modules that, run in fp32, made the step finite.
        patch: A unified diff of your source that made the step finite and left healthy batches as they were. It
            takes no part in comparisons.
        evidence: What was measured, in prose that may change. It takes no part in them either.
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
    patch: str | None = field(default=None, compare=False, repr=False)
    evidence: str | None = field(default=None, compare=False)
    advice: str | None = field(default=None, compare=False)
    _finding: Finding | None = field(default=None, compare=False, repr=False)
    _field: str | None = field(default=None, compare=False, repr=False)  # The batch's that is not finite.

    def __post_init__(self) -> None:
        if self._finding is not None:
            object.__setattr__(self, "evidence", self._finding.as_evidence())

    def __str__(self) -> str:
        return finding_of(self).adding(("Fix", self.advice)).as_report()


RISE_ADVICE = (
    "If that is meant, as with a new task or pruning, ignore this. If not, train on from the best weights at a lower"
    " learning rate (a full resume restores the old one), or set `rollback_on_spike=True` to have the guard do so."
)
"""For a finite run that looks lost. No fault folds into that notice."""


def finding_of(cause: Cause) -> Finding:
    return cause._finding or Finding(cause.evidence or cause.phase)


def fold_key(cause: Cause) -> tuple[object, ...]:
    """A non-finite field is one incident however it was made, since only a search for its samples shows that."""
    place = () if cause.phase == "input" else (cause.op, cause.file, cause.line)
    return (cause.phase, cause._field, cause.advice == RISE_ADVICE, *place)


def is_same(one: Cause, other: Cause) -> bool:
    """Whether their faults fold into one incident."""
    return fold_key(one) == fold_key(other)


def with_facts(cause: Cause, *facts: tuple[str, str | None]) -> Cause:
    return replace(cause, _finding=finding_of(cause).adding(*facts))


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    position: Position
    reproduction: str | None = None
    """A file that waits to be moved into the incident's folder."""
    skip_undoes_all: bool = False
    """Whether a replay showed the step to change nothing that a skip does not put back."""
    stage: Stage = "train"
    failing_samples: int = 0
    samples: tuple[BadSample, ...] = ()
    """Those of them that have an index or ids."""
    is_repaired: bool = False
    """Whether every micro-batch that holds one has a stand-in, on every rank."""
    is_repeated: bool = False
    """Whether it only gives the last cause again."""
    is_presumed: bool = False
    """Whether the fault only looks like others of that cause, and was not replayed."""
    has_other_cause: bool = False
    """Whether other samples of the step fail for another reason."""
    other: "Diagnosis | None" = None


@dataclass(frozen=True)
class Outcome:
    """What was done about some trouble."""

    action: Action
    text: str
    is_notable: bool = False
    """Whether it is more than the usual skip."""
    is_news: bool = False
    """Whether it is told every time."""
    worth_saving: bool = True
    """Whether the model now holds a state from which training could go on."""
    weights_are_lost: bool = False
    reason: str = ""
    left_out: int = 0
    """How many samples it kept out of a validation's means."""
    topic: str = ""
    """What is notable is told once for each incident and topic. By default that is the action."""


@dataclass(frozen=True, kw_only=True)
class Occurrence:
    """One time that an incident came up, and what was done then. It holds nothing from a sample but its index."""

    step: int
    """On the loggers' axis."""
    position: Position
    action: Action
    outcome: str
    rows: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()
    parameters: str = ""
    module: str | None = None
    rank: int | None = None
    """On several ranks."""
    is_presumed: bool = False

    def describe(self, stage: Stage) -> str:
        rows, samples = (wording.listing(each, 10) for each in (self.rows, self.samples))
        parts = [
            _when(stage, self.position),
            self.module and wording.module_name(self.module),
            "" if self.rank is None else f"rank {self.rank}",
            rows and f"rows {rows}",
            samples and f"samples {samples}",
            self.parameters,
            "presumed, with no replay" * self.is_presumed,
        ]
        return "; ".join(filter(None, parts))


def _when(stage: Stage, at: "Position | Incident") -> str:
    return f"{_BATCH_OF[stage]} {at.batch_idx:,} of epoch {at.epoch:,}, global step {at.global_step:,}"


def affected(parameters: Sequence[str]) -> str:
    return f"{wording.count(len(parameters), 'parameter')}: {wording.listing(parameters)}" if parameters else ""


@dataclass(kw_only=True)
class Incident:
    """A fault and its repeats, or one rollback or halt. `str(incident)` is the report. The cause is the first fault's.

    Attributes:
        total_batch_idx: The first batch that failed, counted from 0 over the whole run.
        batch_idx: The same batch, counted within its epoch.
        epoch: Its epoch.
        global_step: The trainer's step count when that batch began.
        action: The strongest action taken: `warn`, `skip`, `rollback` or `halt`.
        count: How often the same phase, op, line and batch field were at fault.
        parameters: The parameters with non-finite gradients or values.
        stage: `train`, `validate`, `test` or `predict`. Outside training, `batch_idx` counts that stage's batches.
        samples: The bad samples of every repeat and rank, as indices into the loader's dataset; the first 1,000.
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
    stage: Stage = "train"
    samples: tuple[int, ...] = ()
    cause: Cause
    path: str | None = None
    _blame: Blame = field(default_factory=Blame, repr=False)
    _outcome: str = field(default="", repr=False)
    _id: str = field(default="", repr=False)
    _step: int = field(default=0, repr=False)  # On the loggers' axis.
    _latest: Occurrence | None = field(default=None, repr=False)
    _actions: list[Occurrence] = field(default_factory=list, repr=False)  # Rollbacks and halts, up to format version 3.
    _modules: list[str] = field(default_factory=list, repr=False)  # Those of its faults, up to a few.
    _ranks: list[int] = field(default_factory=list, repr=False)
    _presumed: int = field(default=0, repr=False)
    _reproduction: str | None = field(default=None, repr=False)  # Its path, if it is not in the incident's folder.

    def __str__(self) -> str:
        when, last = _when(self.stage, self), self._latest
        has_repeats = self.count > 1 and (self.action in ("warn", "skip") or last is None or last.step != self._step)
        samples = ("Samples", self._blame.describe(self.count))
        finding = finding_of(self.cause).inserting(samples, before=("In fp32", "Patch", "Upstream", "No patch"))
        finding = finding.adding(
            ("Note", blames_the_code(self)),
            ("Affected", affected(self.parameters)),
            ("When", f"{self.count:,} times. The above is of the first: {when}" if has_repeats else when),
            (
                "Presumed",
                f"{self._presumed:,} of them only look the same, and were not replayed" * bool(self._presumed),
            ),
            ("Modules", wording.listing(self._modules, 5) if len(self._modules) > 1 else None),
            ("Ranks", wording.listing(sorted(self._ranks), 8) if len(self._ranks) > 1 else None),
            ("Latest", last.describe(self.stage) if last and has_repeats else None),
            *(("Guard", f"Step {each.step:,}: {each.outcome}") for each in self._actions if len(self._actions) > 1),
            ("Guard", self._outcome if len(self._actions) <= 1 else None),
            ("Fix", self.cause.advice),
            ("Saved in", self.path),
            ("Batch in", self._reproduction),
        )
        return finding.as_report("NanGuard: ")


def blames_the_code(incident: Incident) -> str:
    """Empty unless many samples with finite values have set the same line off."""
    cause, count = incident.cause, incident._blame.samples
    if count < _MANY_SAMPLES or cause.phase not in ("forward", "backward"):
        return ""
    where = f" at {cause.file}:{cause.line}" if cause.file else ""
    return f"{count:,} samples have set off `{cause.op}`{where}. With so many, mend that code, and do not drop them."


def without_private_data(incident: Incident) -> Incident:
    """For loggers and checkpoints, which get nothing from a sample but its index.

    An op's inputs, or what lies upstream, may be a sample's values. An exception's message may quote anything.
    """
    finding = finding_of(incident.cause).without("Inputs").without("Upstream")
    facts = tuple((label, _without_message(label, text)) for label, text in finding.facts)
    shown = [f"dataset[{index}]" for index in incident.samples[: len(incident._blame.shown)]]
    cause = replace(incident.cause, _finding=replace(finding, facts=facts))
    return replace(incident, cause=cause, _blame=replace(incident._blame, shown=shown))


def _without_message(label: str, text: str) -> str:
    return text.partition(": ")[0] if label == "Raised" else re.sub(r"(it raised \w+): .*", r"\1", text)


class TrainingHaltedError(RuntimeError):
    """Raised on every rank when the guard ends a run.

    Attributes:
        incident: What ended it.
        checkpoint_path: A checkpoint to resume from, if there is one whose weights are not known to fail.
    """

    def __init__(self, incident: Incident, checkpoint_path: str | None, how_to_resume: str = "") -> None:
        super().__init__(incident, checkpoint_path, how_to_resume)
        self.incident = incident
        self.checkpoint_path = checkpoint_path

    def __str__(self) -> str:
        if self.checkpoint_path is None:
            way_on = f"The guard offers no checkpoint to resume from. {self.args[2]}"
        else:
            way_on = "Fix the cause, then go on with " + (self.args[2] or "{path!r}").format(path=self.checkpoint_path)
            if self.incident.cause.phase == "divergence":
                way_on += "\nIts optimizer has the old learning rate. To set another, load only the weights."
        return f"Training halted.\n\n{self.incident}\n\n{way_on}"
