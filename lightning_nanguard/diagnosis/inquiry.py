"""One fault's diagnosis across its micro-batches and ranks."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_nanguard.core import wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import Ledger
from lightning_nanguard.core.records import Cause, Reading
from lightning_nanguard.diagnosis import findings
from lightning_nanguard.diagnosis.investigation import Investigation, reason
from lightning_nanguard.diagnosis.replay.mode import Interruption, NeedsCollective
from lightning_nanguard.diagnosis.replay.replayer import Failure, Replayer
from lightning_nanguard.runtime.capture import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks

_EDITED = "the step edited its batch in place, so the replay saw the edited one; batches are copied from now on"
_UNSEEN = "the gradients did not come from `self.manual_backward`, which is what a replay watches"
_FINITE = "the replay was finite; the fault may come from a hook, or from state that the step itself changed"


@dataclass(frozen=True)
class _Result:
    """What one rank's replay gave."""

    cause: Cause | None = None
    obstacle: str = ""
    needs_collective: bool = False


@dataclass(frozen=True)
class Inquiry:
    """All ranks run it together, and get the same cause."""

    reading: Reading
    fields: list[str]
    """The fields of the batch that hold non-finite values."""
    growth: str
    """How the weights have grown, if that was sudden."""
    make_replayer: Callable[[], Replayer]
    ranks: Ranks
    console: Console
    ledger: Ledger

    def run(self, micro_batches: Sequence[MicroBatch], timeout: float) -> tuple[Cause, MicroBatch | None]:
        """Replay the micro-batches in the given order, until one fails."""
        deadline = time.monotonic() + timeout
        for micro_batch in micro_batches:
            results = self._replay_everywhere(micro_batch, deadline)
            if causes := [result.cause for result in results if result.cause is not None]:
                return min(causes, key=lambda cause: cause.phase == "backward"), micro_batch
            if obstacles := [result.obstacle for result in results if result.obstacle]:
                return self.unknown(min(obstacles, key=lambda why: "other ranks" in why)), None
        saw_no_loss = math.isnan(self.reading.loss) and self.reading.gradients and not self.reading.bad_loss
        return self.unknown(_UNSEEN if saw_no_loss else _FINITE), None

    def unknown(self, why: str) -> Cause:
        reading = self.reading
        if reading.bad_loss:
            what = f"the loss is {wording.number(reading.loss)}"
        else:
            what = f"buffer `{reading.buffers[0]}` is not finite" if reading.buffers else "a gradient is not finite"
        facts = [
            ("Batch", f"non-finite values in {wording.listing(self.fields)}" if self.fields else ""),
            ("Weights", self.growth),
            ("Rank", wording.listing(reading.ranks, 8) if self.ranks.size > 1 else ""),
        ]
        return findings.unknown(what, why, facts, next(iter(reading.ranks), 0 if self.ranks.size == 1 else None))

    def _replay_everywhere(self, micro_batch: MicroBatch, deadline: float) -> list[_Result]:
        ranks = self.ranks
        if not ranks.sharded:
            innocent = self.reading.ranks and ranks.rank not in self.reading.ranks
            results = ranks.gather(_Result() if innocent else self._investigate(micro_batch, deadline, together=False))
            if any(result.cause for result in results) or not any(result.needs_collective for result in results):
                return results
        return ranks.gather(self._investigate(micro_batch, deadline, together=True))

    def _investigate(self, micro_batch: MicroBatch, deadline: float, together: bool) -> _Result:
        try:
            if together:
                with self.ranks.in_lockstep() as may_communicate:
                    investigation = Investigation(self.make_replayer(), micro_batch, deadline, self.ranks.rank)
                    failure = investigation.trace_together(may_communicate)
            else:
                investigation = Investigation(self.make_replayer(), micro_batch, deadline, self.ranks.rank)
                failure = investigation.trace()
            return self._conclude(investigation, failure, micro_batch, together)
        except NeedsCollective:
            return _Result(needs_collective=True)
        except (Exception, Interruption) as error:
            why = f"the replay did not finish: {reason(error)}"
            if isinstance(error, Exception):
                self.console.warn_once("replay", f"{why}. Training goes on.")
            return _Result(obstacle=why)

    def _conclude(
        self, investigation: Investigation, failure: Failure | None, micro_batch: MicroBatch, together: bool
    ) -> _Result:
        taint = None if failure is None else failure.taint
        if micro_batch.edited and (taint is None or taint.origin.source == "input"):
            return _Result(obstacle=_EDITED)
        if failure is None:
            return _Result()
        notes = [("Caution", _EDITED)] if micro_batch.edited else []
        if self.ranks.size > 1:
            notes.append(("Rank", str(self.ranks.rank) + (", replayed by all ranks together" if together else "")))
        is_new = self.ledger.find(findings.traced(failure, "", 0)[0]) is None
        return _Result(investigation.explain(failure, is_new and not together, self.growth, notes))
