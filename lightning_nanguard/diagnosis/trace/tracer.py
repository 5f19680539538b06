"""Follows every non-finite value of a replay from its origin through the ops that pass it on."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_nanguard.diagnosis.replay.mode import ReplayMode, is_collective
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents, storage_of
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.calls import BadInput, Call, op_name
from lightning_nanguard.diagnosis.trace.kernels import Kernels
from lightning_nanguard.diagnosis.trace.nodes import Nodes
from lightning_nanguard.diagnosis.trace.origins import Origin, Source, Taint
from lightning_nanguard.diagnosis.trace.sites import Sites
from lightning_nanguard.diagnosis.trace.values import Contents
from lightning_nanguard.runtime import batches, containers, internals, state
from lightning_nanguard.runtime.containers import tensors_in
from lightning_nanguard.runtime.data import samples

_HOPS_WITH_ROWS = 12
_FP16_LIMIT = torch.finfo(torch.float16).max
_UNWRITTEN = re.compile(r"(new_)?empty|resize|set_|record_stream|_resize|all_gather_copy_in")
_IGNORES_SELF = re.compile(r"copy_|fill_|zero_|new_|\w+_like|normal_|uniform_|bernoulli_")
_FROM_OUTSIDE: tuple[Source, str | None] = ("constant", None)


class Tracer(ReplayMode):
    """Keeps a `Taint` for each storage's NaNs and one for its Infs, so that views and in-place ops need no care.

    It keeps no dense tensor alive but those of the batch.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._sites = Sites(model)
        self._nodes = Nodes(self._sites)
        self._taints: dict[tuple[int, bool], Taint] = {}
        self._known: dict[int, tuple[Source, str]] = {}
        self._references: dict[int, object] = {}
        self._kernels = Kernels(self._sites, self._nodes)
        self._as_numbers: dict[str, Taint] = {}
        self._length: int | None = None
        self._fields: dict[str, Tensor] = {}
        self._order = 0
        self.sent: Taint | None = None
        """The first non-finite value that this rank handed to a collective."""
        self.culprit: Taint | None = None
        """That of the result which was blamed."""
        self.near_limit: set[str] = set()
        """The modules in which an fp16 result rose to within 4 times of the limit."""

    def prepare(self, module_contents: ModuleContents, batch: Any) -> None:
        super().prepare(module_contents, batch)
        self._length, self._fields = batches.length(batch), containers.named_tensors(batch)
        sources: list[tuple[Source, dict[str, Any]]] = [
            ("attribute", module_contents.tensors),
            ("state", dict(self._model.named_parameters()) | state.named_buffers(self._model)),
            ("input", self._fields),
        ]
        for source, named in sources:
            for name, tensor in named.items():
                self._known[self._pin(tensor)] = (source, name)

    def _pin(self, tensor: Tensor) -> int:
        """Return a tensor's key, and keep it from being reused. That holds on to no memory, but a sparse tensor's."""
        if (key := _key(tensor)) not in self._references:
            has_storage = storage_of(tensor) is not None
            self._references[key] = StorageWeakRef(internals.local(tensor).untyped_storage()) if has_storage else tensor
        return key

    def blame(self, bad: dict[str, Tensor]) -> str:
        """The result whose origin was computed first."""
        taints = {name: self._taint_of(tensor) for name, tensor in bad.items()}
        order = {name: (t.origin.source in ("remote", "constant"), t.origin.order) for name, t in taints.items()}
        name = min(order, key=order.__getitem__)
        self.culprit = taints[name]
        return name

    def _taint_of(self, tensor: Tensor) -> Taint:
        return self._bad_among([tensor])[0].taint

    def _bad_among(self, candidates: list[Tensor]) -> list[BadInput]:
        looked_at = [(tensor, values.contents(tensor)) for tensor in candidates]
        return [BadInput(t, found, self._lookup(t, found, nan)) for t, found in looked_at for nan in found.kinds]

    def _lookup(self, tensor: Tensor, found: Contents, nan: bool) -> Taint:
        if (known := self._taints.get((_key(tensor), nan))) is not None:
            return known
        if (target := self._kernels.targets.get(_key(tensor))) is not None and _key(tensor) not in self._known:
            return self._with_rows(target.taint(found.word(nan), nan), tensor)
        # What no op of the replay made is from the batch or the model, or else a global or a NumPy array.
        source, name = self._known.get(_key(tensor), _FROM_OUTSIDE)
        if name is None and self.vote is not None and self._sites.here().line is None:
            source = "remote"  # The backend copies a collective's result out of a tensor of its own.
        columns = samples.columns(self._fields[name], most_dims=3) if source == "input" and name else ""
        origin = Origin(source, self._order, found.word(nan), name=name, columns=columns)
        return self._with_rows(Taint(origin, nan), tensor)

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        name = op_name(op)
        self._order += 1
        node = self._nodes.running()
        if node is None or torch.is_grad_enabled():
            self._nodes.note(name, node)
        if is_collective(op):
            return self._communicate(op, args, kwargs)
        unread: tuple[str, ...] = ("out", "self") if _IGNORES_SELF.fullmatch(name) else ("out",)
        is_attention = "attention" in name  # Its log-sum-exp is padded with Inf, which its backward never reads.
        if is_attention:
            unread += ("logsumexp",)
        read = {key: value for key, value in named.items() if key not in unread}
        if "batch_norm" in name and named.get("training"):  # Its schema does not say that it writes to these.
            written = [*written, *tensors_in([named.get("running_mean"), named.get("running_var")])]
        inputs = tensors_in(read)
        overwritten = [tensor for tensor in inputs if _is_among(tensor, written)]
        bad_before = self._bad_among([tensor for tensor in overwritten if self._has_seen(tensor)])

        result = op(*args, **kwargs)

        if name == "_local_scalar_dense" and isinstance(result, float) and not math.isfinite(result):
            self._as_numbers[str(result)] = self._taint_of(args[0])
        self._kernels.note(name, [] if op.is_view else tensors_in(result), node, self._order, self._taints_among)
        # Under inference mode `to`, `reshape` and the like arrive whole, and count as views even where they copy.
        is_view = op.is_view and all(_key(view) == _key(inputs[0]) for view in tensors_in(result))
        if (is_view and name != "lift_fresh") or _UNWRITTEN.match(name):
            return result
        call = None
        for output in {id(tensor): tensor for tensor in (*tensors_in(result), *written)}.values():
            found = values.contents(output)
            if is_attention and node is None and _is_among(output, tensors_in(result)[1:]):
                found = Contents(nan=found.nan)
            if found.kinds and call is None:
                intact = [] if name == "lift_fresh" else [t for t in inputs if not _is_among(t, overwritten)]
                arguments = {key: value for key, value in read.items() if not _is_among(value, overwritten)}
                call = Call(op, arguments, bool(overwritten), bad_before + self._bad_among(intact), node)
            for nan in found.kinds:
                assert call is not None
                self._store(output, self._with_rows(self._trace(call, output, found, nan), output))
            if found.peak > _FP16_LIMIT / 4 and output.dtype is torch.float16 and node is None:
                self._note_near_limit(found, inputs)
        return result

    def _has_seen(self, tensor: Tensor) -> bool:
        return _key(tensor) in self._references or _key(tensor) in self._kernels.targets

    def _taints_among(self, given: list[Tensor]) -> list[Taint]:
        return [entry.taint for entry in self._bad_among([each for each in given if self._has_seen(each)])]

    def _store(self, output: Tensor, taint: Taint) -> None:
        key = (self._pin(output), taint.nan)
        if (other := self._taints.get(key)) is not None and other.origin.order != taint.origin.order:
            is_part = storage_of(output) and output.numel() * output.element_size() < output.untyped_storage().nbytes()
            if is_part and other.rank <= taint.rank:
                return  # The rest of the storage still holds what was there.
        self._taints[key] = taint

    def _note_near_limit(self, found: Contents, inputs: list[Tensor]) -> None:
        is_mask = found.peak > 0.99 * _FP16_LIMIT
        halves = [values.contents(tensor) for tensor in inputs if tensor.dtype is torch.float16]
        if not is_mask and all(half.peak <= _FP16_LIMIT / 4 for half in halves):
            self.near_limit.add(self._sites.here().module)

    def _communicate(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The result may still be on its way, so it is marked unseen, and looked at by the op that reads it."""
        given = tensors_in(args)
        bad = [entry.taint for entry in self._bad_among([t for t in given if _key(t) in self._references])]
        own = next((taint for taint in bad if not taint.is_passive and taint.origin.source != "remote"), None)
        self.sent = self.sent or own
        result = op(*args, **kwargs)
        taint = own or Taint(Origin("remote", self._order, "NaN"), nan=True)
        for tensor in (*given, *tensors_in(result)):
            self._taints |= {(self._pin(tensor), nan): replace(taint, nan=nan) for nan in (False, True)}
        return result

    def _trace(self, call: Call, output: Tensor, found: Contents, nan: bool) -> Taint:
        name, suspects = op_name(call.op), call.suspects(output, found, nan)
        literals = [str(v) for v in call.arguments.values() if isinstance(v, float) and not math.isfinite(v)]
        if call.node is not None:
            flowing = [taint for taint in suspects if taint.origin.source in ("backward", "remote")]
            if not flowing:
                return Taint(self._backward_origin(call, output, found, nan, next(iter(suspects), None)), nan)
            taint = min(flowing, key=lambda taint: (taint.origin.source == "remote", taint.origin.order))
        else:
            suspects += [self._as_numbers[text] for text in literals if text in self._as_numbers]
            best = next((taint for taint in suspects if not taint.is_unexplained), None)
            if best is None or (best.is_deliberate and nan) or best is not suspects[0]:
                return Taint(self._forward_origin(call, output, found, nan, best, bool(literals)), nan)
            taint = best
        if taint.origin.op == "lift_fresh":  # A literal became a tensor, and this op put it to use.
            taint = replace(taint, origin=replace(taint.origin, op=name, site=self._sites.here()))
        turned = taint.turned
        if nan and not taint.nan:
            turned = (name, self._sites.here()) if call.node is None else self._nodes.forward_call(call.node)
        return replace(taint, nan=nan, turned=turned, hops=taint.hops + 1)

    def _forward_origin(
        self, call: Call, output: Tensor, found: Contents, nan: bool, earlier: Taint | None, written_out: bool
    ) -> Origin:
        name = op_name(call.op)
        written_out |= name == "lift_fresh"
        origin = Origin("constant", self._order, found.word(nan), name, self._sites.here(), written_out=written_out)
        if written_out and not nan:
            return origin
        overflow = "" if earlier else call.measure_overflow(output)
        return replace(
            origin, source="forward", inputs=call.describe_inputs(output, nan), overflow=overflow, earlier=earlier
        )

    def _backward_origin(self, call: Call, output: Tensor, found: Contents, nan: bool, earlier: Taint | None) -> Origin:
        return Origin(
            "backward",
            self._order,
            found.word(nan),
            *self._nodes.forward_call(call.node),
            node=self._nodes.position(call.node),
            position=values.first_bad(output, nan),
            backward_line=self._sites.here().line,
            earlier=earlier,
        )

    def _with_rows(self, taint: Taint, tensor: Tensor) -> Taint:
        if not self._length or taint.is_deliberate or taint.hops > _HOPS_WITH_ROWS:
            return taint
        # Both kinds may be one op's doing, or one of them may be harmless. The experiments try the fewer rows first.
        guesses = [guess for nan in (taint.nan, None) for guess in values.row_guesses(tensor, self._length, nan)]
        return replace(taint, rows=tuple(dict.fromkeys([*taint.rows, *guesses])))


def _is_among(value: object, candidates: list[Tensor]) -> bool:
    return any(value is candidate for candidate in candidates)


def _key(tensor: Tensor) -> int:
    return storage_of(tensor) or internals.tensor_id(tensor)
