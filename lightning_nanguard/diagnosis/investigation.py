"""One diagnosis on one rank: a traced replay, then the experiments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.core.records import Cause
from lightning_nanguard.diagnosis import advice, findings
from lightning_nanguard.diagnosis.experiments.fp32 import Fp32Search
from lightning_nanguard.diagnosis.experiments.rows import RowSearch
from lightning_nanguard.diagnosis.replay.mode import Interruption, OutOfTime, Watchdog
from lightning_nanguard.diagnosis.replay.replayer import Failure, Replayer, Variation
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.calls import is_pointwise, op_name
from lightning_nanguard.diagnosis.trace.origins import Origin
from lightning_nanguard.diagnosis.trace.tracer import Tracer
from lightning_nanguard.runtime import compat
from lightning_nanguard.runtime.capture import MicroBatch


def reason(error: BaseException) -> str:
    if isinstance(error, OutOfTime):
        return "it ran past `diagnosis_timeout`"
    if isinstance(error, Interruption):
        return "it needs the other ranks"
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "it ran out of memory"
    return f"it raised {wording.error_summary(error)}"


class _Seen(Interruption):
    pass


class _InputReader(Watchdog):
    """Stops at the forward op that makes a given autograd node, and reads what goes into it."""

    def __init__(self, deadline: float, origin: Origin) -> None:
        super().__init__(deadline)
        self._origin = origin
        self._first_node = compat.newest_node_number()
        self.inputs = ""

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        name = op_name(op)
        if compat.newest_node_number() - self._first_node >= (self._origin.node or 0) and name != "detach":
            is_itself = name.strip("_") == self._origin.op
            self.inputs = values.describe_inputs(name, named, self._origin.position, is_itself and is_pointwise(op))
            raise _Seen
        return op(*args, **kwargs)


class Investigation:
    def __init__(self, replayer: Replayer, micro_batch: MicroBatch, deadline: float, rank: int) -> None:
        self._replayer, self._micro_batch, self._rank = replayer, micro_batch, rank
        self._deadline = deadline
        self._usual = Variation()

    def _trace(
        self, change: Variation, may_communicate: Callable[[], bool] | None = None
    ) -> tuple[Failure | None, Tracer]:
        tracer = Tracer(self._replayer.model, self._deadline, may_communicate)
        return self._replayer.run(self._micro_batch, tracer, change), tracer

    def _fails(self, **change: Any) -> bool:
        variation = replace(self._usual, **change)
        return self._replayer.run(self._micro_batch, Watchdog(self._deadline), variation) is not None

    def trace(self) -> Failure | None:
        failure, tracer = self._trace(self._usual)
        if failure is not None and tracer.holdings is not None and tracer.holdings.with_nan():
            # The faulty step itself may have left the NaN there, as in a recurrent network's carried state.
            cleaned = Variation(clean_attributes=True)
            if (beneath := self._trace(cleaned)[0]) is not None:
                self._usual, failure = cleaned, beneath
        return failure

    def trace_together(self, may_communicate: Callable[[], bool]) -> Failure | None:
        """Replay along with the other ranks. Only what began on this one counts."""
        failure, tracer = self._trace(self._usual, may_communicate)
        if failure is not None and failure.taint is not None and failure.taint.origin.source != "remote":
            return failure
        if tracer.sent is None:
            return None
        name = failure.name if failure else "another rank's shard"
        return Failure("gradient" if tracer.sent.origin.source == "backward" else "loss", name, tracer.sent)

    def explain(self, failure: Failure, experiment: bool, growth: str, notes: findings.Facts) -> Cause:
        """Put a traced failure into words. `growth` says how the weights have grown, if that was sudden."""
        assert failure.taint is not None
        origin = failure.taint.origin
        self._usual = replace(self._usual, forward_only=failure.part != "gradient")
        guesses = failure.taint.rows + (origin.earlier.rows if origin.earlier else ())
        rows = RowSearch(None if self._micro_batch.iterated else self._micro_batch.batch, guesses)
        inputs = self._read_inputs(origin) if experiment and origin.source == "backward" else origin.inputs
        cause, headline, facts = findings.traced(failure, inputs, self._rank)
        more: findings.Facts = []
        if experiment and cause.phase != "state":
            try:
                rows.run(lambda batch: self._fails(batch=batch))
            except (Exception, Interruption) as error:
                more.append(("Cut short", f"the search for the rows: {reason(error)}"))
        if cause.op is not None and growth:
            more.append(("Weights", growth))
        if cause.op is not None and growth and not rows.are_few:
            headline = f"an update wrecked the weights, and then {headline}"
            cause = replace(cause, advice=advice.WRECKED)
        elif cause.op is not None and experiment:
            cause = self._try_precisions(cause, bool(origin.overflow), more)
        if cause.phase != "state" and (experiment or rows.rows):
            cause = replace(cause, rows=rows.rows)
            facts.append(("Rows", str(rows)))
        return replace(cause, evidence=wording.evidence(headline, [*facts, *more, *notes]))

    def _read_inputs(self, origin: Origin) -> str:
        reader = _InputReader(self._deadline, origin)
        try:
            self._replayer.run(self._micro_batch, reader, self._usual)
        except (Exception, Interruption):
            return reader.inputs
        return ""

    def _try_precisions(self, cause: Cause, overflowed: bool, facts: findings.Facts) -> Cause:
        replayer = self._replayer
        half = replayer.autocast_dtype or next((weight.dtype for weight in replayer.model.parameters()), None)
        if half not in (torch.float16, torch.bfloat16):
            return cause

        def trace(modules: tuple[str, ...], seed: int | None) -> tuple[Failure | None, Tracer]:
            return self._trace(replace(self._usual, fp32_modules=modules, seed=seed))

        search = Fp32Search(replayer.model, trace)
        try:
            if self._fails(dtype=torch.float32):
                facts.append(("In fp32", "the step fails too, so the precision is not to blame"))
                return cause
            facts.append(("In fp32", "the step is finite, so the precision is to blame"))
            if overflowed:
                cause = replace(cause, advice=advice.OVERFLOW)
            if replayer.autocast_dtype is not torch.float16:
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
