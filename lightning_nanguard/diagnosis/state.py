"""Explains weights, buffers or optimizer state that have turned non-finite."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from torch.optim import Optimizer

from lightning_nanguard.core.records import Cause
from lightning_nanguard.core.trouble import NonFiniteState, Trouble
from lightning_nanguard.diagnosis import findings
from lightning_nanguard.diagnosis.replay.mode import Interruption
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.diagnosis.trace.tracer import Tracer
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.micro_batches import DEVICE_BYTES, MicroBatch
from lightning_nanguard.runtime.optimizers import learning_rates, parameters_of

Rewind = Callable[[], AbstractContextManager[None]]


class StateExplainer:
    """Within `at_snapshot` the model holds its newest snapshot. Without it nothing is replayed."""

    def __init__(self, loop: Loop, at_snapshot: Rewind | None) -> None:
        self._loop, self._at_snapshot = loop, at_snapshot
        self.updater: Optimizer | None = None
        """The optimizer that made the last update."""
        self.bad_rate: tuple[Optimizer, float] | None = None
        self._updated_by: MicroBatch | None = None

    def note_update(self, optimizer: Optimizer, micro_batches: Sequence[MicroBatch]) -> None:
        """The damage shows a step later, when the batch is gone and a schedule may have moved on."""
        self.updater, self._updated_by = optimizer, None
        for group in optimizer.param_groups:
            if isinstance(rate := group.get("lr"), float) and not math.isfinite(rate):
                self.bad_rate = (optimizer, rate)
        is_torchs = type(optimizer).__module__.startswith("torch.")  # It has no line to name.
        if not is_torchs and micro_batches and micro_batches[-1].bytes() <= DEVICE_BYTES:
            self._updated_by = micro_batches[-1]

    def forget_updates(self) -> None:
        self.updater = self.bad_rate = self._updated_by = None

    def explain(
        self, trouble: Trouble, state: NonFiniteState, batches: Sequence[MicroBatch], replayer: Replayer
    ) -> Cause:
        """All ranks call this together. `batches` are those of the step that is under way."""
        ranks = self._loop.ranks
        if trouble.at_start:
            return findings.bad_start(state, ranks.size > 1)
        traced = None
        if state.weights and not self.bad_rate and not ranks.sharded and ranks.rank == 0:
            replayer = replace(replayer, writes=state.weights)
            traced = self._trace(replayer, batches[-1]) if batches else None
            if traced is None and self._updated_by is not None:
                traced = self._trace(replace(replayer, update=self.updater), self._updated_by)
        return ranks.broadcast(traced or self._untraced(trouble, state))

    def _trace(self, replayer: Replayer, micro_batch: MicroBatch) -> Cause | None:
        """Take the step again from the snapshot's weights, and follow what it writes into them."""
        if self._at_snapshot is None or micro_batch.why_not_replayable():
            return None
        with suppress(Exception, Interruption), self._at_snapshot():
            failure = replayer.run(micro_batch, tracer := Tracer(replayer.state.model)).failure
            if failure and (taint := tracer.culprit) and taint.origin.site and taint.origin.site.line:
                cause = findings.traced(failure, taint, taint.origin.inputs, self._loop.ranks.rank)
                is_in_update = replayer.update is not None and taint.origin.source == "forward"
                return findings.in_update(cause, replayer.update) if is_in_update else cause
        return None

    def _untraced(self, trouble: Trouble, state: NonFiniteState) -> Cause:
        several_ranks, weights = self._loop.ranks.size > 1, self._loop.state.weights()
        bad = {id(weights[name]) for name in state.weights if name in weights and weights[name].requires_grad}
        owner = next((opt for opt in self._loop.state.optimizers if bad & set(map(id, parameters_of(opt)))), None)
        if self.updater is None or (owner is None and not state.optimizer and state.weights + state.buffers):
            return findings.changed_outside_step(state, trouble.bad_fields, several_ranks)
        optimizer = self.bad_rate[0] if self.bad_rate else owner or self.updater
        rates = [self.bad_rate[1]] if self.bad_rate else learning_rates(optimizer)
        return findings.bad_update(state, weights, optimizer, rates, several_ranks)
