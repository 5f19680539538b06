"""What a callback remembers about a run, and carries through a checkpoint."""

from dataclasses import dataclass, field, fields

from lightning_nanguard.core.health import Health
from lightning_nanguard.core.records import Cause, Incident, Stage, Stats, is_same
from lightning_nanguard.core.samples import BadSamples
from lightning_nanguard.core.trouble import Verdict

RECENT_STEPS = 100
_KEEP_FIRST, _KEEP_LATEST = 10, 90


@dataclass
class PlainHistory:
    """Checkpoints store the fields under these names."""

    steps: int = 0
    faults: int = 0
    overflows: int = 0
    skipped_steps: int = 0
    rollbacks: int = 0
    applied: int = 0
    evaluation_faults: int = 0
    samples: int = 0
    """How many were drawn for training, as far as the loaders show it."""
    replaced_samples: int = 0
    left_out_samples: int = 0
    """Of validation, counted at each pass."""
    retried_steps: int = 0
    rolled_back_steps: int = 0
    min_lr_factor: float = 1.0
    """The deepest cut of the learning rate."""
    reproductions: int = 0
    recent_skips: list[bool] = field(default_factory=list)
    """Whether each of the latest steps was skipped."""
    nonfinite_tags: list[str] = field(default_factory=list)
    explained: list[str] = field(default_factory=list)
    """The topics that are explained only once in a run."""
    lineage: list[str] = field(default_factory=list)
    """The ids of the fits that make up the run, by which the tab joins them."""
    health: Health = field(default_factory=Health)


@dataclass
class RunHistory(PlainHistory):
    incidents: list[Incident] = field(default_factory=list)
    bad_samples: BadSamples = field(default_factory=BadSamples)

    @property
    def stats(self) -> Stats:
        return Stats(**{each.name: getattr(self, each.name) for each in fields(Stats)})

    @property
    def totals(self) -> dict[str, int]:
        return vars(self.stats) | {"applied": self.applied}

    @property
    def healthy_steps(self) -> int:
        """Those that were applied, and had a finite loss."""
        return self.applied - self.health.harmless

    def count(self, step: int, verdict: Verdict, skipped: bool) -> None:
        self.health.note_step(step, verdict)
        self.steps += 1
        self.faults += verdict is Verdict.FAULT or verdict is Verdict.HARMLESS
        self.overflows += verdict is Verdict.OVERFLOW
        self.skipped_steps += skipped
        self.applied += not skipped and verdict is not Verdict.IDLE
        self.recent_skips.append(skipped)
        del self.recent_skips[:-RECENT_STEPS]

    def is_first_mention(self, topic: str) -> bool:
        if topic in self.explained:
            return False
        self.explained.append(topic)
        return True

    def find(self, cause: Cause, stage: Stage = "train") -> Incident | None:
        """The incident into which `cause` folds."""
        faults = (each for each in self.incidents if each.stage == stage and each.action in ("warn", "skip"))
        return next((each for each in faults if is_same(each.cause, cause)), None)

    def add(self, incident: Incident) -> Incident | None:
        """Keep an incident, and return the one that has to go for it."""
        self.incidents.append(incident)
        return self.incidents.pop(_KEEP_FIRST) if len(self.incidents) > _KEEP_FIRST + _KEEP_LATEST else None
