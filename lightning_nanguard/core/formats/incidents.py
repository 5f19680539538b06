"""Incidents as they are stored: in `incident.json`, in their folders and in a callback's state."""

import json
import posixpath
from typing import Any

from fsspec.core import url_to_fs
from pydantic import BaseModel

from lightning_nanguard.core import files, wording
from lightning_nanguard.core.finding import Finding
from lightning_nanguard.core.records import Action, Cause, Incident, Occurrence, Stage, finding_of
from lightning_nanguard.core.samples import Blame

FORMAT = "nanguard-incident"
VERSION = 4
REPORT = "report.md"
RECORD = "incident.json"
REPRODUCTION = "reproduction.pt"
PATCH = "fix.patch"
_MAX_RECORD_BYTES = 20_000_000


class _StoredCause(BaseModel):
    phase: str
    module: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    rows: tuple[int, ...] | None = None
    rank: int | None = None
    fp32_modules: tuple[str, ...] | None = None
    patch: str | None = None
    evidence: str | None = None
    advice: str | None = None
    field: str | None = None
    headline: str | None = None
    facts: tuple[tuple[str, str], ...] = ()

    def finding(self) -> Finding | None:
        if self.headline is not None:
            return Finding(self.headline, self.facts)
        if self.evidence is None:
            return None
        headline, *lines = self.evidence.split("\n")  # Version 1 kept only this text.
        return Finding(headline, tuple(line.partition(": ")[::2] for line in lines))


class _StoredIncident(BaseModel):
    total_batch_idx: int
    batch_idx: int
    epoch: int
    global_step: int
    action: Action
    count: int = 1
    parameters: tuple[str, ...] = ()
    stage: Stage = "train"
    samples: tuple[int, ...] = ()
    blame: Blame = Blame()
    cause: _StoredCause
    path: str | None = None
    outcome: str = ""
    id: str = ""
    step: int = 0
    reproduction: str | None = None
    latest: Occurrence | None = None
    actions: list[Occurrence] = []
    modules: list[str] = []
    ranks: list[int] = []
    presumed: int = 0


def to_dict(incident: Incident) -> dict[str, Any]:
    """Reduce an incident to what JSON and `torch.load(weights_only=True)` accept."""
    cause = vars(incident.cause) | vars(finding_of(incident.cause)) | {"field": incident.cause._field}
    values = {key.lstrip("_"): value for key, value in vars(incident).items()} | {"cause": cause}
    stored: dict[str, Any] = _StoredIncident.model_validate(values).model_dump()
    for occurrence in filter(None, (stored["latest"], *stored["actions"])):
        occurrence["position"] = tuple(occurrence["position"])
    return stored


def from_dict(values: Any) -> Incident:
    """Raises a `ValueError` if a key is missing or holds the wrong thing."""
    stored = _StoredIncident.model_validate(values)
    public = stored.cause.model_dump(exclude={"field", "headline", "facts"})
    cause = Cause(**public, _finding=stored.cause.finding(), _field=stored.cause.field)
    private = {name[1:]: getattr(stored, name[1:]) for name in Incident.__annotations__ if name.startswith("_")}
    public = stored.model_dump(exclude={"cause", *private})
    return Incident(**public, cause=cause, **{f"_{key}": value for key, value in private.items()})


def name(incident: Incident) -> str:
    return f"incident-{incident.total_batch_idx:07d}-{incident.cause.phase}-{incident._id}"


def write(folder: str, incident: Incident) -> None:
    record = {"format": FORMAT, "version": VERSION, "incident": to_dict(incident)}
    files.write(files.join(folder, REPORT), wording.fenced(str(incident)))
    files.write(files.join(folder, RECORD), json.dumps(record, indent=2) + "\n")
    if incident.cause.patch is not None:
        files.write(files.join(folder, PATCH), incident.cause.patch)


def read(folder: str) -> Incident:
    """Load the incident in `folder`, or raise a `ValueError` that says what is wrong with it."""
    path = files.join(folder, RECORD)
    try:
        record = json.loads(files.read(path, _MAX_RECORD_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not an incident folder: it has no {RECORD}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or cut short ({wording.error_summary(error)})") from None
    check_format(record, FORMAT, VERSION, path)
    try:
        incident = from_dict(record.get("incident"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({wording.error_summary(error)})") from None
    incident.path = folder
    return incident


def check_format(record: object, expected: str, newest: int, path: str) -> None:
    if not isinstance(record, dict) or record.get("format") != expected or type(record.get("version")) is not int:
        raise ValueError(f"{path} was not written by NanGuard")
    if record["version"] > newest:
        raise ValueError(f"{path} has format version {record['version']}; upgrade lightning-nanguard to read it")


def find(root: str) -> list[str]:
    """The incident folders in or under `root`, each run's oldest first."""
    filesystem, inner = url_to_fs(root)
    if not filesystem.isdir(inner):
        raise ValueError(f"{root} is not a folder")
    found = {posixpath.dirname(path) for path in filesystem.find(inner) if posixpath.basename(path) in (RECORD, REPORT)}
    ours = (folder for folder in found if posixpath.basename(folder).startswith("incident-") or folder == inner)
    return [
        posixpath.normpath(folder) if "://" not in root else filesystem.unstrip_protocol(folder)
        for folder in sorted(ours)
    ]
