"""One diagnosis on one rank: a traced replay, then the experiments."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.core.records import Cause, with_facts
from lightning_nanguard.diagnosis import advice, findings
from lightning_nanguard.diagnosis.debugging import Reached, StopAt, raise_at_culprit
from lightning_nanguard.diagnosis.experiments.fp32 import Fp32Search
from lightning_nanguard.diagnosis.experiments.rows import RowSearch, batch_with_rows
from lightning_nanguard.diagnosis.repairs.repairer import Repairer, Suspect
from lightning_nanguard.diagnosis.replay.mode import Interruption, Unrepeatable, reason
from lightning_nanguard.diagnosis.replay.replayer import Failure, Replayer
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.errors import tie, trace
from lightning_nanguard.diagnosis.trace.origins import Origin, Taint
from lightning_nanguard.diagnosis.trace.tracer import Tracer
from lightning_nanguard.runtime import batches, containers, internals, source, tensors
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.micro_batches import MicroBatch

NOT_UNDONE = "Not undone"


@dataclass
class Investigation:
    """Where all ranks replay together, there are no experiments, and only what began here counts.

    With weights that are lost, an overflow, or any fault after they have grown, is only where a divergence shows.
    Its cause then has that phase.
    """

    replayer: Replayer
    micro_batch: MicroBatch
    rank: int = 0
    repairer: Repairer | None = None
    weights_are_lost: bool = False
    _not_undone: str = ""
    _origin: Origin | None = None

    def run(
        self, growth: str = "", is_known: Callable[[Cause], object] = lambda cause: False, names_rank: bool = False
    ) -> Cause | None:
        """`growth` says how the weights have grown, if that was sudden. A known cause gets no experiments."""
        if why := self.micro_batch.why_not_replayable():
            raise Unrepeatable(why)
        found = self._find_origin() if self.replayer.vote is None else self._find_origin_together()
        if found is None:
            return None
        if self.replayer.vote is None and found[1].origin.may_be_overflow and found[1].origin.earlier is None:
            found = found[0], self._blame_batch(found[1])
        self._origin = found[1].origin
        if self.weights_are_lost and (growth or (found[1].origin.may_be_overflow and not self._is_cured_by_float32())):
            cause = with_facts(findings.traced(*found, found[1].origin.inputs, self.rank), ("Weights", growth))
            if self.replayer.vote is None and not is_known(cause) and not is_known(Cause(phase="divergence")):
                cause = self._repair(cause, "weights")  # A stable rewrite may show that the op is to blame after all.
            return cause if cause.patch or is_known(cause) else replace(cause, phase="divergence")
        experiment = self.replayer.vote is None and not is_known(findings.traced(*found, "", self.rank))
        rank = f"{self.rank}, replayed by all ranks together" if self.replayer.vote else str(self.rank)
        cause = self._explain(*found, experiment, growth)
        return with_facts(cause, (NOT_UNDONE, self._not_undone), ("Rank", rank if names_rank else None))

    def stop_at(self, cause: Cause) -> NoReturn:
        """Raise a `FloatingPointError` from the culprit line of the cause that `run` has given."""
        raise_at_culprit(cause, self._reach(self._origin) if self._origin else None)

    def _blame_batch(self, taint: Taint) -> Taint:
        """`nan_to_num` turns an Inf into the largest number there is, which overflows further on."""
        batch = self.micro_batch.batch
        for name, field in containers.named_tensors(batch).items():
            if tensors.is_plain(field) and (held := values.contents(field)).kinds[-1:] == [False]:
                zeroed = partial(_without_inf, field)
                if not self._fails(batch=containers.map_tensors(batch, zeroed)):
                    origin = Origin("input", 0, held.word(False), name=name, columns=samples.columns(field, 3))
                    return replace(taint, origin=origin)
        return taint

    def _trace(self, **change: Any) -> tuple[Failure | None, Tracer]:
        return trace(replace(self.replayer, **change), self.micro_batch)

    def _fails(self, batch: Any = None, dtype: torch.dtype | None = None) -> bool:
        return replace(self.replayer, dtype=dtype).fails(self.micro_batch, batch)

    def _is_cured_by_float32(self) -> bool:
        return self.replayer.vote is None and self._is_half() and not self._fails(dtype=torch.float32)

    def _is_half(self) -> bool:
        weights = (weight.dtype for weight in self.replayer.state.model.parameters())
        return (self.replayer.runner.autocast_dtype or next(weights, None)) in (torch.float16, torch.bfloat16)

    def _find_origin(self) -> tuple[Failure, Taint] | None:
        try:
            failure, tracer = self._trace()
        except Exception as error:
            if isinstance(error, torch.linalg.LinAlgError):
                self.replayer.errors.add(source.signature(error))
            elif tie(self.replayer, self.micro_batch, error) is None:
                raise
            failure, tracer = self._trace()
        if failure is not None and tracer.culprit is None:  # A distribution may have refused a finite value.
            with internals.distributions_unchecked():
                failure, tracer = self._trace()
        contents = tracer.module_contents
        assert contents is not None
        undone = self.replayer.undone
        written = [name for name in contents.written_weights() if undone is not None and name not in undone]
        left = [f"the step writes to the weight `{name}`" for name in written]
        left += [f"the attribute `{name}` holds NaN" for name in contents.attributes_with_nan()]
        self._not_undone = wording.listing(left) if self.replayer.runner.stage == "train" else ""
        # The faulty step itself may have left the NaN there, as in a recurrent network's carried state.
        if failure and contents.with_nan() and (beneath := self._trace(clean_attributes=True))[0]:
            self.replayer = replace(self.replayer, clean_attributes=True)
            failure, tracer = beneath
        return None if failure is None or tracer.culprit is None else (failure, tracer.culprit)

    def _find_origin_together(self) -> tuple[Failure, Taint] | None:
        failure, tracer = self._trace()
        if failure is not None and tracer.culprit is not None and tracer.culprit.origin.source != "remote":
            return failure, tracer.culprit
        if tracer.sent is None:
            return None
        name = failure.name if failure else "another rank's shard"
        return Failure("gradient" if tracer.sent.origin.source == "backward" else "loss", name), tracer.sent

    def _explain(self, failure: Failure, taint: Taint, experiment: bool, growth: str) -> Cause:
        origin = taint.origin
        self.replayer = replace(self.replayer, forward_only=failure.part in ("loss", "buffer"))
        inputs = origin.inputs
        if experiment and origin.source == "backward" and (reached := self._reach(origin)):
            inputs, reached.__traceback__ = reached.inputs, None  # Its frames hold the step's activations.
        cause = findings.traced(failure, taint, inputs, self.rank)
        if cause.phase == "state":
            return cause
        guesses = taint.row_guesses
        if (batch := batch_with_rows(self.micro_batch)) is not None and origin.source == "input":
            holders = tuple(sorted(batches.nonfinite_rows(batch, batches.nonfinite_fields(batch))))  # In any field.
            if 0 < len(holders) < (batches.length(batch) or 0):
                guesses = (*guesses[:1], (True, holders), *guesses[1:])
        rows = RowSearch(batch, guesses)
        cut_short = None
        if experiment:
            try:
                rows.run(self._fails)
            except (Exception, Interruption) as error:
                cut_short = f"the search for the rows: {reason(error)}"
        if batch is not None and (experiment or rows.rows):
            cause = with_facts(replace(cause, rows=rows.rows), ("Rows", str(rows)), ("Cut short", cut_short))
        if cause.op is None:
            return cause
        cause = with_facts(cause, ("Weights", growth))
        if growth and not rows.are_few:
            return self._repair(cause, "weights") if experiment else cause
        if not experiment:
            return cause
        facts: findings.Facts = []
        cause = self._try_precisions(cause, bool(origin.overflow), facts)
        return self._repair(with_facts(cause, *facts), "rows" if rows.are_few else None)

    def _repair(self, cause: Cause, suspect: Suspect | None) -> Cause:
        return self.repairer.repair(cause, self.replayer, self.micro_batch, suspect) if self.repairer else cause

    def _reach(self, origin: Origin) -> Reached | None:
        with suppress(Exception, Interruption):
            try:
                self.replayer.run(self.micro_batch, StopAt(origin))
            except Reached as reached:
                return reached
        return None

    def _try_precisions(self, cause: Cause, overflowed: bool, facts: findings.Facts) -> Cause:
        replayer = self.replayer
        if not self._is_half():
            return cause
        search = Fp32Search(replayer, self.micro_batch)
        try:
            if self._fails(dtype=torch.float32):
                facts.append(("In fp32", "the step fails too, so the precision is not to blame"))
                return cause
            facts.append(("In fp32", "the step is finite, so the precision is to blame"))
            if overflowed:
                cause = replace(cause, advice=advice.OVERFLOW)
            if replayer.runner.autocast_dtype is not torch.float16:
                return cause
            finite = not self._fails(dtype=torch.bfloat16)
            facts.append(("In bf16", 'it is finite too: `precision="bf16-mixed"` would do' if finite else "it fails"))
            search.run(cause.module or "")
            if search.found is None:
                facts.append(("No fix", "no set of submodules, kept in fp32, made the step finite"))
        except (Exception, Interruption) as error:
            facts.append(("Cut short", f"the replay in other precisions: {reason(error)}"))
        if (found := search.found) is None:
            return cause
        facts += found.facts()
        fix = advice.FP32_MODULES if overflowed else f"{cause.advice} Or use the tested fix above."
        return replace(cause, fp32_modules=found.modules, advice=fix)


def _without_inf(field: Tensor, tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(math.nan, 0, 0) if tensor is field else tensor
