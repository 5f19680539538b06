"""Folds faults into incidents, and tells the console, the loggers and the disk about them."""

import logging
import posixpath
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from lightning_nanguard.core import files, tags, wording
from lightning_nanguard.core.formats import incidents
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import (
    ACTIONS,
    Cause,
    Diagnosis,
    Incident,
    Occurrence,
    Outcome,
    affected,
    blames_the_code,
    finding_of,
    with_facts,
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
        folder: str | None,
        run_id: str,
        timeline: Timeline | None,
        notify: Callable[[Incident], None],
        acts: bool = True,
    ) -> None:
        """`folder` is the user's, if they have given one. A scan does not act, and prints its incidents at its end."""
        self.dirpath = loop.ranks.broadcast(folder or files.join(loop.log_dir(run_id), "nanguard"))
        self._ranks, self._console, self._loggers = loop.ranks, loop.console, loop.loggers
        self._history, self.timeline, self._notify, self._acts = history, timeline, notify, acts
        self._unsaved: dict[str, Incident] = {}
        self._opened = 0
        self.samples = SampleList(loop, history, self.dirpath)
        for incident in history.incidents if loop.ranks.rank == 0 else ():
            _read_back(incident)

    def report(self, diagnosis: Diagnosis, trouble: Trouble, outcome: Outcome, step: int) -> Incident:
        """Open an incident, or fold the diagnosis into one with the same cause. A rollback or a halt never folds."""
        outcome = outcome if self._acts else Outcome("warn", "")
        cause, is_drastic = diagnosis.cause, outcome.action in ("rollback", "halt")
        occurrence = Occurrence(
            step=step,
            position=diagnosis.position,
            action=outcome.action,
            outcome=outcome.text,
            rows=(cause.rows or ())[:_LISTED],
            samples=tuple(sample.index for sample in diagnosis.samples[:_LISTED] if sample.index is not None),
            parameters=affected(trouble.parameters),
            module=cause.module,
            rank=cause.rank if self._ranks.size > 1 else None,
            is_presumed=diagnosis.is_presumed,
        )
        known = self._history.find(cause, diagnosis.stage)
        is_another = not diagnosis.is_repeated or trouble.reading is not None
        if known is not None and not is_drastic:
            incident = known
            incident.count += is_another
            if trouble.is_harmless and incident.action == "skip" and _ALSO_APPLIED not in incident._outcome:
                incident._outcome += _ALSO_APPLIED
        else:
            incident = Incident(
                **diagnosis.position._asdict(),
                action=outcome.action,
                parameters=trouble.parameters,
                stage=diagnosis.stage,
                cause=cause,
                _outcome=outcome.text,
                _id=self._ranks.broadcast(uuid.uuid4().hex[:6]),
                _step=step,
            )
            if known is not None and (cause.phase in ("input", "forward", "backward") or diagnosis.is_repeated):
                _take_over(incident, known, is_another)
        _add_occurrence(incident, occurrence)
        self.samples.add(incident, diagnosis.samples)
        if incident is not known:
            self._history.explained += [f"{incident._id} {outcome.topic}"] * bool(outcome.topic)
            self._open(incident, diagnosis.reproduction)
        if incident is not known or self._repeat(incident, outcome, step):
            with self._console.attempt("run `on_incident`"):
                self._notify(incident)
        self._mark(incident, occurrence)
        if diagnosis.other is not None and not is_drastic:
            self.report(diagnosis.other, trouble, outcome, step)
        return incident

    def revise(self, cause: Cause) -> None:
        """A later look at an incident's first fault has found out more."""
        if (incident := self._history.find(cause)) is not None:
            incident.cause = replace(cause, rows=cause.rows or incident.cause.rows)
            self._unsaved[incident._id] = incident
            self.save()
            if cause.patch:
                self._say(
                    incident, f"NanGuard: now that healthy batches have run, there is a tested patch.\n{incident}"
                )

    def _mark(self, incident: Incident, occurrence: Occurrence) -> None:
        health, headline = self._history.health, finding_of(incident.cause).headline
        health.note_first_trouble(occurrence.step, headline)
        if occurrence.action in ("rollback", "halt"):
            health.note_restore(occurrence.step, headline)
        if self.timeline:
            self.timeline.add_event(incident, occurrence)

    def _open(self, incident: Incident, reproduction: str | None) -> None:
        """Keep and report a new incident. The file `reproduction` gets its real name, in the folder where it is."""
        self._opened += 1
        dropped = self._history.add(incident)
        path = None
        if self._ranks.rank == 0:
            with self._console.attempt(f"write to {self.dirpath}"):
                incident.path = files.join(self.dirpath, incidents.name(incident))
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
        if file == files.join(self.dirpath, posixpath.basename(file)):
            files.rename(file, files.join(own_folder, incidents.REPRODUCTION))
        else:
            incident._reproduction = files.join(posixpath.dirname(file), f"{incidents.name(incident)}.pt")
            files.rename(file, incident._reproduction)

    def _discard(self, incident: Incident) -> None:
        self._unsaved.pop(incident._id, None)
        with self._console.attempt("remove an old incident"):
            # A folder from before a resume, or one with a reproduction, is not this fit's to remove.
            ours = incident.path == files.join(self.dirpath, incidents.name(incident))
            ours = ours and incident._reproduction is None
            if incident.path and ours and not files.exists(files.join(incident.path, incidents.REPRODUCTION)):
                files.remove(incident.path)

    def _repeat(self, incident: Incident, outcome: Outcome, step: int) -> bool:
        """Return whether the repeat is news, as one is that leads to a stronger action than before."""
        action = outcome.action
        stronger = ACTIONS.index(action) > ACTIONS.index(incident.action)
        news = stronger or outcome.is_news
        says_more = outcome.is_notable and self._history.is_first_mention(f"{incident._id} {outcome.topic or action}")
        if stronger or (action == incident.action and outcome.is_notable):
            incident.action, incident._outcome = action, outcome.text
        self._unsaved[incident._id] = incident
        if news or says_more:
            self._say(incident, f"NanGuard: step {step:,}: {outcome.text}")
        elif (note := blames_the_code(incident)) and self._history.is_first_mention(f"{incident._id} code"):
            self._say(incident, f"NanGuard: {note}")
        elif str(incident.count).rstrip("0") == "1":
            self._say(incident, f"NanGuard: {incident.count:,} times so far: {finding_of(incident.cause).headline}")
        else:
            return False
        self.save()
        return news

    def _say(self, incident: Incident, text: str) -> None:
        if self._acts and incident.action != "halt":  # The exception carries the report.
            self._console.say(wording.printable(text), logging.WARNING)

    def _show(self, incident: Incident) -> None:
        step = incident._latest.step if incident._latest else incident._step
        text = wording.printable(str(without_private_data(incident)))
        self._loggers.text(tags.INCIDENT_TEXT + incidents.name(incident), text, step)
        if self.timeline:
            self.timeline.add_incident(incident)

    def save(self) -> None:
        """Bring the counts and actions that have changed to the disk and to the loggers."""
        for incident in self._unsaved.values():
            self._show(incident)
            if self._ranks.rank == 0 and incident.path is not None:
                with self._console.attempt(f"write to {self.dirpath}"):
                    incidents.write(incident.path, incident)
        self._unsaved.clear()
        self.samples.save()


def _add_occurrence(incident: Incident, occurrence: Occurrence) -> None:
    incident._latest = occurrence
    incident._presumed += occurrence.is_presumed
    if occurrence.module and occurrence.module not in incident._modules and len(incident._modules) < 100:
        incident._modules.append(occurrence.module)
    if occurrence.rank is not None and occurrence.rank not in incident._ranks:
        incident._ranks.append(occurrence.rank)


def _take_over(incident: Incident, known: Incident, is_another: bool) -> None:
    """Only the first fault of a cause gets experiments, so a rollback or a halt for that cause shows their results."""
    since = f"{wording.count(known.count, 'time')}. The above was measured at the first, at step {known._step:,}"
    incident.cause, incident.samples = with_facts(known.cause, ("Earlier", since)), known.samples
    incident._blame = replace(known._blame, shown=known._blame.shown.copy())
    incident.count = known.count + is_another
    beside_it = known.path and files.join(known.path, incidents.REPRODUCTION)
    with suppress(Exception):
        incident._reproduction = known._reproduction or (beside_it if beside_it and files.exists(beside_it) else None)


def _read_back(incident: Incident) -> None:
    """A checkpoint holds no private data. The incident's folder does, and must not lose it when it is rewritten."""
    with suppress(Exception):
        if incident.path is not None and (saved := incidents.read(incident.path))._id == incident._id:
            incident.cause, incident._blame.shown = saved.cause, saved._blame.shown[: incident._blame.samples]
