"""Leads from an autograd node back to the forward call that made it."""

import bisect
import functools
import re
from dataclasses import replace
from typing import Any

import torch
import torch.utils.checkpoint

from lightning_nanguard.diagnosis.trace.sites import Site, Sites
from lightning_nanguard.runtime import internals, source

_ENGINE, _CHECKPOINT = torch.autograd.graph.__file__, torch.utils.checkpoint.__file__


class Nodes:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._numbers: list[int] = []
        self._calls: list[tuple[str, Site]] = []
        self._derived: dict[int, int] = {}
        """For the calls that are part of a derivative, the position of the node that it is of."""
        self._first = internals.newest_node_number()

    def running(self) -> Any:
        """The node whose derivative is being computed. A checkpoint's recomputed forward is no part of that."""
        node = internals.running_node()
        if node is None or not torch.is_grad_enabled():
            return node
        files = (frame.f_code.co_filename for frame in source.frames())
        innermost = next((file for file in files if file in (_ENGINE, _CHECKPOINT)), _ENGINE)
        return None if innermost == _CHECKPOINT or internals.custom_function_name(node) else node

    def note(self, op: str, running: Any = None) -> None:
        """Call this for every op that may make a node. Autograd makes that just before the op is dispatched.

        Under `create_graph`, the ops of a derivative make nodes too. Those lead to the call that is `running`.
        """
        number = internals.newest_node_number()
        if op not in ("detach", "alias") and (not self._numbers or number > self._numbers[-1]):
            self._calls.append((op, self._sites.here()) if running is None else self.forward_call(running))
            self._numbers.append(number)
            if running is not None:
                self._derived[len(self._calls) - 1] = self.position(running)

    def position(self, node: Any) -> int:
        """A number that the node has in every replay."""
        number = internals.node_number(node)
        return self._derived.get(bisect.bisect_left(self._numbers, number), number - self._first)

    def forward_call(self, node: Any) -> tuple[str, Site]:
        is_late = node.name().endswith("CopySlices")  # Made after the op, for an in-place edit of a view.
        index = bisect.bisect_left(self._numbers, internals.node_number(node)) - is_late
        op, site = self._calls[min(max(index, 0), len(self._calls) - 1)]
        if index in self._derived:
            return op, site
        if (function := internals.custom_function_name(node)) is not None:
            if function.startswith("GeneratedBackwardFor"):  # An op from `torch.library`.
                return op, site
            line = site.function_line or site.line
            return function, replace(site, line=line, user_line=line if site.user_line == site.line else site.user_line)
        if node.name().endswith("AccumulateGrad"):  # No op made it.
            return "accumulate_grad", site
        return (op if is_late else op_of_node(node.name()) or op), site


@functools.cache
def _ops_by_letters() -> dict[str, str]:
    return {name.replace("_", "").lower(): name.strip("_") for name in sorted(internals.aten_op_names())}


def op_of_node(name: str) -> str | None:
    """`log1p` for `Log1PBackward0`. The capitals do not show where the op's name has its underscores."""
    return _ops_by_letters().get(re.sub(r"^.*::|Backward(Autograd[A-Za-z]+|s)?\d*$", "", name).lower())
