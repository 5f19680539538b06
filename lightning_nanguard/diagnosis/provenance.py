"""Follows every non-finite value of a replay from its origin through the ops that pass it on."""

import bisect
import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_nanguard import batches, compat, precision, prose, state, tensors
from lightning_nanguard.diagnosis import values
from lightning_nanguard.diagnosis.origins import Origin, Source, Taint
from lightning_nanguard.diagnosis.sandbox import Holdings, storage_of
from lightning_nanguard.diagnosis.sites import Site, Sites
from lightning_nanguard.diagnosis.values import Contents
from lightning_nanguard.diagnosis.watchdog import Watchdog, is_collective, tensors_in

_HOPS_WITH_ROWS = 12
_FP16_LIMIT = torch.finfo(torch.float16).max
_UNWRITTEN = re.compile(r"(new_)?empty|resize|set_|record_stream|_resize|all_gather_copy_in")
_IGNORES_SELF = re.compile(r"copy_|fill_|zero_|new_|\w+_like|normal_|uniform_|bernoulli_")
_BOOKKEEPING = ("detach", "alias")

_FROM_OUTSIDE: tuple[Source, str | None] = ("constant", None)

_Input = tuple[Tensor, Contents, Taint]


def op_name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or op_name(op) in ("_to_copy", "mse_loss", "masked_fill")


class Tracer(Watchdog):
    """Keeps a `Taint` per storage, so that views and in-place ops need no care, and keeps no tensor alive."""

    def __init__(self, model: nn.Module, *args: Any) -> None:
        super().__init__(*args)
        self._model = model
        self._sites = Sites(model)
        self._taints: dict[int, tuple[Taint, object]] = {}
        self._known: dict[int, tuple[Source, str]] = {}
        self._references: list[object] = []
        self._node_numbers: list[int] = []
        self._node_calls: list[tuple[str, Site]] = []
        self._first_node = compat.newest_node_number()
        self._length: int | None = None
        self._order = 0
        self.sent: Taint | None = None
        """The first non-finite value that this rank handed to a collective."""
        self.drew_random_numbers = False
        self.near_limit: set[str] = set()
        """The modules in which an fp16 result rose to within 4 times of the limit."""

    def prepare(self, holdings: Holdings, batch: Any) -> None:
        super().prepare(holdings, batch)
        self._length = batches.length(batch)
        sources: list[tuple[Source, dict[str, Any]]] = [
            ("attribute", holdings.tensors),
            ("state", dict(self._model.named_parameters()) | state.buffers(self._model)),
            ("input", dict(batches.named_tensors(batch))),
        ]
        for source, named in sources:
            for name, tensor in named.items():
                if (storage := storage_of(tensor)) is not None:
                    self._known[storage] = (source, name)
                    self._references.append(_reference(tensor))

    def taint_of(self, tensor: Tensor) -> Taint | None:
        found = values.contents(tensor)
        return self._lookup(tensor, found) if found.bad else None

    def _lookup(self, tensor: Tensor, found: Contents) -> Taint:
        key = _key(tensor)
        if key in self._taints:
            return replace(self._taints[key][0], nan=found.nan)
        # What no op of the replay made is from the batch or the model, or else a global or a NumPy array.
        source, name = self._known.get(key, _FROM_OUTSIDE)
        if name is None and self.communicates and self._sites.here().line is None:
            source = "remote"  # The backend copies a collective's result out of a tensor of its own.
        taint = Taint(Origin(source, self._order, str(found), name=name), found.nan)
        return self._with_rows(taint, tensor)

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        name = op_name(op)
        self._order += 1
        node = compat.running_node()
        # With gradients enabled, an op within backward is a checkpoint's recomputed forward.
        node = None if torch.is_grad_enabled() else node
        if node is None and name not in _BOOKKEEPING:
            self._note_node(name)
        self.drew_random_numbers |= torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", 1) != 0
        if is_collective(op):
            return self._communicate(op, args, kwargs)
        read = {
            key: v for key, v in named.items() if key != "out" and not (key == "self" and _IGNORES_SELF.fullmatch(name))
        }
        inputs = [tensor for value in read.values() for tensor in tensors_in(value)]
        overwritten = [tensor for tensor in inputs if any(tensor is target for target in written)]
        bad_inputs = self._bad_among([t for t in overwritten if _key(t) in self._taints or _key(t) in self._known])

        result = op(*args, **kwargs)

        if (op.is_view and name != "lift_fresh") or _UNWRITTEN.match(name):
            return result
        outputs = list({id(tensor): tensor for tensor in (*tensors_in(result), *written)}.values())
        if "batch_norm" in name and named.get("training"):
            statistics = [named[key] for key in ("running_mean", "running_var") if named.get(key) is not None]
            outputs += statistics
            overwritten += statistics
        checked = False
        for output in outputs:
            found = values.contents(output)
            if not found.bad:
                if found.peak > _FP16_LIMIT / 4 and output.dtype is torch.float16 and node is None:
                    self._note_near_limit(found, inputs)
                continue
            if not checked:
                checked = True
                unchanged = [t for t in inputs if not any(t is target for target in overwritten)]
                bad_inputs += [] if name == "lift_fresh" else self._bad_among(unchanged)
            intact = {key: value for key, value in read.items() if not any(value is t for t in overwritten)}
            taint = self._trace(op, intact, bool(overwritten), output, found, bad_inputs, node)
            self._taints[_key(output)] = (self._with_rows(taint, output), _reference(output))
        return result

    def _bad_among(self, candidates: list[Tensor]) -> list[_Input]:
        found = ((tensor, values.contents(tensor)) for tensor in candidates)
        return [(tensor, held, self._lookup(tensor, held)) for tensor, held in found if held.bad]

    def _note_node(self, name: str) -> None:
        """Autograd makes an op's node just before the op gets here."""
        number = compat.newest_node_number()
        if not self._node_numbers or number > self._node_numbers[-1]:
            self._node_numbers.append(number)
            self._node_calls.append((name, self._sites.here()))

    def _note_near_limit(self, found: Contents, inputs: list[Tensor]) -> None:
        is_mask = found.peak > 0.99 * _FP16_LIMIT
        halves = [values.contents(tensor) for tensor in inputs if tensor.dtype is torch.float16]
        if not is_mask and all(half.peak <= _FP16_LIMIT / 4 for half in halves):
            self.near_limit.add(self._sites.here().module)

    def _communicate(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The result may still be on its way, so it is marked unseen, and looked at by the op that reads it."""
        given = list(tensors_in(args))
        bad = self._bad_among(
            [tensor for tensor in given if _key(tensor) in self._taints or _key(tensor) in self._known]
        )
        own = [taint for *_, taint in bad if not taint.is_passive and taint.origin.source != "remote"]
        self.sent = self.sent or next(iter(own), None)
        result = op(*args, **kwargs)
        taint = own[0] if own else Taint(Origin("remote", self._order, "NaN"), nan=True)
        for tensor in (*given, *tensors_in(result)):
            self._taints[_key(tensor)] = (taint, _reference(tensor))
        return result

    def _trace(
        self,
        op: Any,
        read: dict[str, Any],
        in_place: bool,
        output: Tensor,
        found: Contents,
        bad: list[_Input],
        node: Any,
    ) -> Taint:
        name = op_name(op)
        if not found.nan:
            bad = [entry for entry in bad if not entry[1].nan] or ([] if "fill" in name or name == "where" else bad)
        if not in_place and is_pointwise(op):
            bad = _reaching(name, read, output, bad)
        elif "mm" in name and found.plus_inf:  # A product overflowed beside an additive mask.
            bad = [entry for entry in bad if entry[1].plus_inf or not entry[2].is_passive]
        taints = sorted((taint for *_, taint in bad), key=lambda taint: (*taint.rank, taint.origin.order))

        if node is not None:
            flowing = [taint for taint in taints if taint.origin.source in ("backward", "remote")]
            if not flowing:
                return Taint(self._backward_origin(node, output, found, next(iter(taints), None)), found.nan)
            taints = sorted(flowing, key=lambda taint: (taint.origin.source == "remote", taint.origin.order))
        elif not taints or (taints[0].is_deliberate and found.nan) or _is_unexplained(taints[0]):
            earlier = next((taint for taint in taints if not _is_unexplained(taint)), None)
            return Taint(self._forward_origin(op, read, in_place, output, found, earlier), found.nan)

        taint = taints[0]
        turned = taint.turned
        if found.nan and not taint.nan:
            turned = (name, self._sites.here()) if node is None else self._forward_call(node)
        return replace(taint, nan=found.nan, turned=turned, hops=taint.hops + 1)

    def _forward_origin(
        self, op: Any, read: dict[str, Any], in_place: bool, output: Tensor, found: Contents, earlier: Taint | None
    ) -> Origin:
        name = op_name(op)
        written_out = any(isinstance(value, float) and not math.isfinite(value) for value in read.values())
        deliberate = not found.nan and (written_out or name == "lift_fresh")
        source: Source = "constant" if deliberate else "forward"
        origin = Origin(source, self._order, str(found), name, self._sites.here(), written_out=written_out)
        if deliberate:
            return origin
        inputs = values.describe_inputs(name, read, values.first_bad(output), is_pointwise(op) and not in_place)
        overflow = "" if in_place or earlier else _measure_overflow(op, read, output)
        return replace(origin, inputs=inputs, overflow=overflow, earlier=earlier)

    def _backward_origin(self, node: Any, output: Tensor, found: Contents, earlier: Taint | None) -> Origin:
        name, site = self._forward_call(node)
        return Origin(
            "backward",
            self._order,
            str(found),
            name,
            site,
            node=compat.node_number(node) - self._first_node,
            position=values.first_bad(output),
            backward_line=self._sites.here().line,
            earlier=earlier,
        )

    def _forward_call(self, node: Any) -> tuple[str, Site]:
        """The forward op that made an autograd node."""
        is_late = node.name().endswith("CopySlices")  # Made after the op, for an in-place edit of a view.
        index = bisect.bisect_left(self._node_numbers, compat.node_number(node)) - is_late
        name, site = self._node_calls[min(max(index, 0), len(self._node_calls) - 1)]
        if (function := compat.custom_function_name(node)) is not None:
            line = site.function_line or site.line
            return function, replace(site, line=line, user_line=line if site.user_line == site.line else site.user_line)
        if not is_late:
            camel = re.sub(r"^.*::|Backward\d*$", "", node.name())
            name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", camel).lower()
        return name, site

    def _with_rows(self, taint: Taint, tensor: Tensor) -> Taint:
        if not self._length or taint.is_deliberate or taint.hops > _HOPS_WITH_ROWS:
            return taint
        return replace(taint, rows=tuple(dict.fromkeys([*taint.rows, *values.row_guesses(tensor, self._length)])))


def _is_unexplained(taint: Taint) -> bool:
    """NaN that came from outside the dispatcher's sight. The first op that reads it is the best lead there is."""
    return taint.nan and taint.origin.source == "constant"


def _reaching(name: str, read: dict[str, Any], output: Tensor, bad: list[_Input]) -> list[_Input]:
    """Of an elementwise op's non-finite inputs, those that its non-finite results lie on."""
    mask = values.bad_mask(output)
    if mask is None or not bad or (len(bad) == 1 and not bad[0][2].is_passive and name != "where"):
        return bad
    if any(tensor.dim() > output.dim() or values.bad_mask(tensor) is None for tensor, *_ in bad):
        return bad  # A loss that also reduces, or a sparse input.
    reaching, explained = [], torch.zeros_like(mask)
    for entry in bad:
        overlap = mask & ~entry[0].isfinite()
        if name == "where":
            overlap &= read["condition"] if entry[0] is read["self"] else ~read["condition"]
        if overlap.any():
            reaching.append(entry)
            explained |= overlap
    is_fresh = all(taint.is_passive for *_, taint in reaching) and not torch.equal(explained, mask)
    return [] if is_fresh else reaching


def _measure_overflow(op: Any, read: dict[str, Any], output: Tensor) -> str:
    if output.dtype not in (torch.float16, torch.bfloat16) or torch.Tag.nondeterministic_seeded in op.tags:
        return ""
    try:
        if op_name(op) == "_to_copy":
            wide = read["self"]
        else:
            widened = batches.map_tensors(read, precision.to_float32)
            positional = [widened.pop("self")] if "self" in widened else []
            wide = next(tensors_in(op(*positional, **widened)))
    except (RuntimeError, TypeError, StopIteration):
        return ""
    peak, limit = values.peak(wide), torch.finfo(output.dtype).max
    dtype = tensors.DTYPE_NAMES[output.dtype]
    return f"{prose.number(peak)} against {dtype}'s {prose.number(limit)}" if peak > limit else ""


def _key(tensor: Tensor) -> int:
    return storage_of(tensor) or compat.tensor_id(tensor)


def _reference(tensor: Tensor) -> object:
    """Keeps a storage's identity from being reused, though not its memory. Sparse tensors are kept whole."""
    return tensor if storage_of(tensor) is None else StorageWeakRef(compat.local(tensor).untyped_storage())
