"""Incident folders: their layout, and reading them back."""

import json
import posixpath

from fsspec.core import url_to_fs
from pydantic import TypeAdapter

from lightning_nanguard.core import files, wording
from lightning_nanguard.core.records import Incident, incident_from_dict, incident_to_dict

FORMAT = "nanguard-incident"
VERSION = 1
REPORT = "report.md"
RECORD = "incident.json"
REPRODUCTION = "reproduction.pt"
_MAX_RECORD_BYTES = 20_000_000


def name(incident: Incident) -> str:
    return f"incident-{incident.total_batch_idx:07d}-{incident.cause.phase}-{incident._id}"


def write(folder: str, incident: Incident) -> None:
    record = {"format": FORMAT, "version": VERSION, "incident": incident_to_dict(incident)}
    files.write(files.join(folder, REPORT), wording.markdown(incident))
    files.write(files.join(folder, RECORD), json.dumps(record, indent=2) + "\n")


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
        incident = incident_from_dict(record["incident"])
        TypeAdapter(Incident).validate_python(vars(incident) | {"cause": vars(incident.cause)})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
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
