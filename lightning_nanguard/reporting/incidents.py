"""Folds faults into incidents, and tells the console, TensorBoard and the disk about them."""

import logging
import os
import time

from lightning.pytorch import Trainer

from lightning_nanguard.core import files, tags, wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.formats import incidents
from lightning_nanguard.core.history import Ledger
from lightning_nanguard.core.records import ACTIONS, Action, Incident
from lightning_nanguard.integration.loggers import Loggers
from lightning_nanguard.reporting.timeline import Timeline
from lightning_nanguard.runtime import compat
from lightning_nanguard.runtime.ranks import Ranks

_FULL_REPORTS = 10


def default_dirpath(trainer: Trainer, fit_id: str) -> str:
    """`nanguard/` in the logger's folder for this run or, where it has none, in a new folder."""
    for logger in trainer.loggers:
        if compat.is_a(logger, "TensorBoardLogger") or compat.is_a(logger, "CSVLogger"):
            return files.join(os.fspath(logger.log_dir or ""), "nanguard")
    run = f"{time.strftime('%Y%m%d-%H%M%S')}-{fit_id[:6]}"
    return files.join(os.fspath(trainer.default_root_dir), f"nanguard_runs/{run}/nanguard")


class Incidents:
    """Every rank keeps the same incidents; rank 0 alone writes them."""

    def __init__(
        self, ledger: Ledger, dirpath: str, ranks: Ranks, console: Console, loggers: Loggers, timeline: Timeline | None
    ) -> None:
        self._ledger, self._ranks = ledger, ranks
        self._console, self._loggers, self._timeline = console, loggers, timeline
        self.dirpath = dirpath
        self._unsaved: dict[str, Incident] = {}
        self._opened = 0

    def open(self, incident: Incident, reproduction: str | None) -> None:
        """Keep and report a new incident. The file `reproduction` is moved into its folder."""
        self._opened += 1
        dropped = self._ledger.add(incident)
        path = None
        if self._ranks.rank == 0:
            with self._console.attempt(f"write to {self.dirpath}"):
                incident.path = files.join(self.dirpath, incidents.name(incident))
                with files.whole(incident.path) as partial:
                    if reproduction is not None:
                        files.rename(reproduction, files.join(partial, incidents.REPRODUCTION))
                    incidents.write(partial, incident)
                path = incident.path
            if dropped is not None:
                self._discard(dropped)
        incident.path = self._ranks.broadcast(path)
        self._show(incident, incident._step)
        if self._opened <= _FULL_REPORTS or incident.action == "rollback":
            self._say(incident, str(incident))
        else:
            self._say(incident, f"NanGuard: {wording.headline(incident.cause)} See {incident.path}")

    def _discard(self, incident: Incident) -> None:
        self._unsaved.pop(incident._id, None)
        with self._console.attempt("remove an old incident"):
            # A folder from before a resume, or one with a reproduction, is not this fit's to remove.
            ours = incident.path == files.join(self.dirpath, incidents.name(incident))
            if incident.path and ours and not files.exists(files.join(incident.path, incidents.REPRODUCTION)):
                files.remove(incident.path)

    def repeat(self, incident: Incident, action: Action, outcome: str, step: int) -> bool:
        """Fold a repeat into its incident. Return whether it was a stronger action than before, or a rollback."""
        incident.count += 1
        stronger = ACTIONS.index(action) > ACTIONS.index(incident.action)
        news = stronger or action in ("rollback", "halt")
        if stronger or action == incident.action:
            incident.action, incident._outcome = action, outcome
        self._unsaved[incident._id] = incident
        if news:
            self._say(incident, f"NanGuard: step {step:,}: {outcome}", action)
        elif str(incident.count).rstrip("0") == "1":
            self._say(incident, f"NanGuard: {incident.count:,} times so far: {wording.headline(incident.cause)}")
        else:
            if self._timeline:
                self._timeline.add_incident(incident)
            return False
        self.save(step)
        return news

    def _say(self, incident: Incident, text: str, action: Action | None = None) -> None:
        if (action or incident.action) != "halt":  # The exception carries the report.
            self._console.say(wording.printable(text), logging.WARNING)

    def _show(self, incident: Incident, step: int) -> None:
        self._loggers.text(tags.INCIDENT_TEXT + incidents.name(incident), wording.markdown(incident), step)
        if self._timeline:
            self._timeline.add_incident(incident)

    def save(self, step: int) -> None:
        """Bring the counts and actions that have changed to the disk and to TensorBoard."""
        for incident in self._unsaved.values():
            self._show(incident, step)
            if self._ranks.rank == 0 and incident.path is not None:
                with self._console.attempt(f"write to {self.dirpath}"):
                    incidents.write(incident.path, incident)
        self._unsaved.clear()
