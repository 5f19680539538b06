"""What a callback remembers about a run, and carries through a checkpoint."""

import operator
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_nanguard.core.records import Cause, Incident, Stats, incident_from_dict, incident_to_dict

VERSION = 1
_KEEP_FIRST, _KEEP_LATEST = 10, 90


@dataclass
class Ledger:
    steps: int = 0
    faults: int = 0
    overflows: int = 0
    skipped_steps: int = 0
    rollbacks: int = 0
    applied: int = 0
    incidents: list[Incident] = field(default_factory=list)
    reproductions: int = 0
    recent_skips: list[bool] = field(default_factory=list)
    """Whether each of the latest steps was skipped."""
    nonfinite_tags: list[str] = field(default_factory=list)
    explained: list[str] = field(default_factory=list)
    """The topics that are explained only once in a run."""
    lineage: list[str] = field(default_factory=list)
    """The ids of the fits that make up the run, by which the tab joins them."""

    @property
    def stats(self) -> Stats:
        return Stats(self.steps, self.faults, self.overflows, self.skipped_steps, self.rollbacks)

    def is_news(self, topic: str) -> bool:
        if topic in self.explained:
            return False
        self.explained.append(topic)
        return True

    def find(self, cause: Cause) -> Incident | None:
        """The incident into which `cause` folds."""
        key = operator.attrgetter("phase", "op", "file", "line")
        return next((incident for incident in self.incidents if key(incident.cause) == key(cause)), None)

    def add(self, incident: Incident) -> Incident | None:
        """Keep an incident, and return the one that has to go for it."""
        self.incidents.append(incident)
        return self.incidents.pop(_KEEP_FIRST) if len(self.incidents) > _KEEP_FIRST + _KEEP_LATEST else None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self) | {"version": VERSION, "incidents": list(map(incident_to_dict, self.incidents))}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Ledger":
        if state["version"] > VERSION:
            raise ValueError(
                f"The checkpoint holds NanGuard state of format version {state['version']}."
                " Upgrade lightning-nanguard to resume from it."
            )
        values = {name: state[name] for name in cls.__dataclass_fields__}
        values["incidents"] = list(map(incident_from_dict, state["incidents"]))
        return cls(**values)
