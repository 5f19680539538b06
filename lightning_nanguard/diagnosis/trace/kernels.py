"""Kernels that the dispatcher does not see, such as Triton's. They write to a tensor through its pointer."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_nanguard.diagnosis.replay.sandbox import storage_of
from lightning_nanguard.diagnosis.trace.nodes import Nodes
from lightning_nanguard.diagnosis.trace.origins import Origin, Taint
from lightning_nanguard.diagnosis.trace.sites import Sites
from lightning_nanguard.runtime import internals, tensors

_ALLOCATES = re.compile(r"(new_)?(empty|zeros|full)(_like|_strided)?")
_UNSEEN = "no op of torch wrote these values, so a custom kernel did, or they were never initialized"


@dataclass(frozen=True, slots=True)
class Target:
    """A tensor that a kernel may write to, in case it turns out to hold values that no op put there."""

    origin: Origin
    """The code that asked for it, or was given it."""
    inputs: list[Taint]
    """Of that code's arguments."""
    reference: object = None
    """Keeps the tensor's key from being reused."""

    def taint(self, value: str, nan: bool) -> Taint:
        """What went into the kernel not finite is taken to have come out of it so."""
        suspects = [taint for taint in self.inputs if not taint.is_passive and (nan or not taint.nan)]
        if self.origin.source == "backward":
            suspects = [taint for taint in suspects if taint.origin.source in ("backward", "remote")]
        if not suspects:
            return Taint(replace(self.origin, value=value), nan)
        taint = min(suspects, key=lambda taint: taint.rank)
        return replace(taint, nan=nan, hops=taint.hops + 1)


class Kernels:
    """A kernel fills a fresh tensor or, within a custom autograd Function, overwrites an argument or a copy of one."""

    def __init__(self, sites: Sites, nodes: Nodes) -> None:
        self._sites, self._nodes = sites, nodes
        self.targets: dict[int, Target] = {}
        """By their storage."""
        self._call: object = None
        self._function: Target | None = None

    def note(
        self, op: str, results: list[Tensor], node: Any, order: int, taints_among: Callable[[list[Tensor]], list[Taint]]
    ) -> None:
        """Call this after every op. `node` is the one that backward is running."""
        if node is not None and internals.custom_function_name(node) is None:
            return
        if not torch.is_grad_enabled():
            call = internals.newest_node_number(), None if node is None else internals.node_number(node)
            if call != self._call:  # Each call of a Function makes a node, so the stack is read only at its first op.
                self._call, (function, given) = call, self._sites.caller()
                self._function = Target(self._origin(function, node, order), taints_among(given)) if function else None
                self._add([each for each in given if each.requires_grad or node is not None], self._function)
            self._add(results, self._function)
        if _ALLOCATES.fullmatch(op) and any(map(tensors.is_float, results)):
            function, given = self._sites.caller()
            self._add(results, Target(self._origin(function or op, node, order), taints_among(given)))

    def _origin(self, name: str, node: Any, order: int) -> Origin:
        here = self._sites.here()
        if node is None:
            return Origin("forward", order, "", name, here, inputs=_UNSEEN)
        op, site = self._nodes.forward_call(node)
        return Origin("backward", order, "", op, site, node=self._nodes.position(node), backward_line=here.line)

    def _add(self, given: list[Tensor], target: Target | None) -> None:
        for tensor in given:
            if target is not None and (key := storage_of(tensor)) is not None and tensors.is_float(tensor):
                self.targets[key] = replace(target, reference=StorageWeakRef(internals.local(tensor).untyped_storage()))
