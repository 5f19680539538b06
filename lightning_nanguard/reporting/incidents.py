"""Folds faults into incidents, and tells the console, the loggers and the disk about them."""

import logging
import posixpath
import uuid
from collections.abc import Callable
from contextlib import suppress

from lightning_nanguard.core import files, tags, wording
from lightning_nanguard.core.formats import incidents
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import (
    ACTIONS,
    Action,
    Diagnosis,
    Incident,
    Occurrence,
    Outcome,
    affected,
    blames_the_code,
    finding_of,
    without_private_data,
)
from lightning_nanguard.core.trouble import Trouble
from lightning_nanguard.reporting.samples import SampleList
from lightning_nanguard.reporting.timeline import Timeline
from lightning_nanguard.runtime.loop import Loop

_ALSO_APPLIED = " Some repeats were applied, with finite gradients."
_FULL_REPORTS = _LISTED = 10


class Incidents:
    """Every rank keeps the same incidents; rank 0 alone writes them."""

    def __init__(
        self,
        loop: Loop,
        history: RunHistory,
        dirpath: str,
        timeline: Timeline | None,
        notify: Callable[[Incident], None],
        acts: bool = True,
    ) -> None:
        """A scan does not act on its incidents, and prints them at its end."""
        self._acts = acts
        self._ranks, self._console, self._loggers = loop.ranks, loop.console, loop.loggers
        self._history, self._dirpath, self._timeline, self._notify = history, dirpath, timeline, notify
        self._unsaved: dict[str, Incident] = {}
        self._opened = 0
        self.samples = SampleList(loop, history, dirpath)
        for incident in history.incidents if loop.ranks.rank == 0 else ():
            _read_back(incident)

    def report(self, diagnosis: Diagnosis, trouble: Trouble, outcome: Outcome, step: int) -> Incident:
        """Open an incident, or fold the diagnosis into one with the same cause."""
        outcome = outcome if self._acts else Outcome("warn", "")
        action = outcome.action
        occurrence = Occurrence(
            step=step,
            position=diagnosis.position,
            action=action,
            outcome=outcome.text,
            rows=(diagnosis.cause.rows or ())[:_LISTED],
            samples=tuple(sample.index for sample in diagnosis.samples[:_LISTED] if sample.index is not None),
            parameters=affected(trouble.parameters),
        )
        actions = [occurrence] if action in ("rollback", "halt") else []
        if (incident := self._history.find(diagnosis.cause, diagnosis.stage)) is not None:
            incident._latest, incident._actions = occurrence, [*incident._actions, *actions][-_LISTED:]
            incident.count += not diagnosis.is_repeated or trouble.reading is not None
            self.samples.add(incident, diagnosis.samples)
            if trouble.is_harmless and incident.action == "skip" and _ALSO_APPLIED not in incident._outcome:
                incident._outcome += _ALSO_APPLIED
            is_news = self._repeat(incident, outcome, step)
        else:
            is_news, name = True, self._ranks.broadcast(uuid.uuid4().hex[:6])
            incident = Incident(
                **diagnosis.position._asdict(),
                action=action,
                parameters=trouble.parameters,
                stage=diagnosis.stage,
                cause=diagnosis.cause,
                _outcome=outcome.text,
                _id=name,
                _step=step,
                _latest=occurrence,
                _actions=actions,
            )
            self.samples.add(incident, diagnosis.samples)
            if outcome.topic:
                self._history.explained.append(f"{name} {outcome.topic}")
            self._open(incident, diagnosis.reproduction)
        if is_news:
            with self._console.attempt("run `on_incident`"):
                self._notify(incident)
        self._mark(incident, occurrence)
        return incident

    def _mark(self, incident: Incident, occurrence: Occurrence) -> None:
        health, headline = self._history.health, finding_of(incident.cause).headline
        health.note_first_trouble(occurrence.step, headline)
        if occurrence.action in ("rollback", "halt"):
            health.note_restore(occurrence.step, headline)
        if self._timeline:
            self._timeline.add_event(incident, occurrence)

    def _open(self, incident: Incident, reproduction: str | None) -> None:
        """Keep and report a new incident. The file `reproduction` gets its real name, in the folder where it is."""
        self._opened += 1
        dropped = self._history.add(incident)
        path = None
        if self._ranks.rank == 0:
            with self._console.attempt(f"write to {self._dirpath}"):
                incident.path = files.join(self._dirpath, incidents.name(incident))
                with files.whole(incident.path) as partial:
                    if reproduction is not None:
                        self._keep_reproduction(incident, reproduction, partial)
                    incidents.write(partial, incident)
                path = incident.path
            if dropped is not None:
                self._discard(dropped)
        incident.path, incident._reproduction = self._ranks.broadcast((path, incident._reproduction))
        self._show(incident)
        if self._opened <= _FULL_REPORTS or incident.action == "rollback":
            self._say(incident, str(incident))
        else:
            self._say(incident, f"NanGuard: {finding_of(incident.cause).headline} See {incident.path}")

    def _keep_reproduction(self, incident: Incident, file: str, own_folder: str) -> None:
        if file == files.join(self._dirpath, posixpath.basename(file)):
            files.rename(file, files.join(own_folder, incidents.REPRODUCTION))
        else:
            incident._reproduction = files.join(posixpath.dirname(file), f"{incidents.name(incident)}.pt")
            files.rename(file, incident._reproduction)

    def _discard(self, incident: Incident) -> None:
        self._unsaved.pop(incident._id, None)
        with self._console.attempt("remove an old incident"):
            # A folder from before a resume, or one with a reproduction, is not this fit's to remove.
            ours = incident.path == files.join(self._dirpath, incidents.name(incident))
            ours = ours and incident._reproduction is None
            if incident.path and ours and not files.exists(files.join(incident.path, incidents.REPRODUCTION)):
                files.remove(incident.path)

    def _repeat(self, incident: Incident, outcome: Outcome, step: int) -> bool:
        """Return whether the repeat led to a stronger action than before, or to a rollback."""
        action = outcome.action
        stronger = ACTIONS.index(action) > ACTIONS.index(incident.action)
        news = stronger or outcome.is_news or action in ("rollback", "halt")
        says_more = outcome.is_notable and self._history.is_first_mention(f"{incident._id} {outcome.topic or action}")
        if stronger or (action == incident.action and outcome.is_notable):
            incident.action, incident._outcome = action, outcome.text
        self._unsaved[incident._id] = incident
        if news or says_more:
            self._say(incident, f"NanGuard: step {step:,}: {outcome.text}", action)
        elif (note := blames_the_code(incident)) and self._history.is_first_mention(f"{incident._id} code"):
            self._say(incident, f"NanGuard: {note}")
        elif str(incident.count).rstrip("0") == "1":
            self._say(incident, f"NanGuard: {incident.count:,} times so far: {finding_of(incident.cause).headline}")
        else:
            return False
        self.save()
        return news

    def _say(self, incident: Incident, text: str, action: Action | None = None) -> None:
        if self._acts and (action or incident.action) != "halt":  # The exception carries the report.
            self._console.say(wording.printable(text), logging.WARNING)

    def _show(self, incident: Incident) -> None:
        step = incident._latest.step if incident._latest else incident._step
        text = wording.printable(str(without_private_data(incident)))
        self._loggers.text(tags.INCIDENT_TEXT + incidents.name(incident), text, step)
        if self._timeline:
            self._timeline.add_incident(incident)

    def save(self) -> None:
        """Bring the counts and actions that have changed to the disk and to the loggers."""
        for incident in self._unsaved.values():
            self._show(incident)
            if self._ranks.rank == 0 and incident.path is not None:
                with self._console.attempt(f"write to {self._dirpath}"):
                    incidents.write(incident.path, incident)
        self._unsaved.clear()
        self.samples.save()


def _read_back(incident: Incident) -> None:
    """A checkpoint holds no private data. The incident's folder does, and must not lose it when it is rewritten."""
    with suppress(Exception):
        if incident.path is not None and (saved := incidents.read(incident.path))._id == incident._id:
            incident.cause, incident._blame.shown = saved.cause, saved._blame.shown[: incident._blame.samples]
