"""Searches for a small set of modules that, kept in fp32, makes an fp16 step finite."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import nn

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.diagnosis.trace.errors import trace
from lightning_nanguard.runtime import state
from lightning_nanguard.runtime.micro_batches import MicroBatch

_OTHER_DRAWS = 3


@dataclass(frozen=True)
class Fp32Set:
    modules: tuple[str, ...]
    draws: int
    """Under how many sets of random draws the step was finite with exactly these modules."""
    fp16_share: float
    """The share of the parameters that stay outside them."""

    def facts(self) -> list[tuple[str, str]]:
        draws = f" under {self.draws} sets of random draws" if self.draws > 1 else ""
        tested = f"with {wording.count(len(self.modules), 'module')} in fp32 the step is finite{draws}"
        return [
            ("Tested fix", f"{tested}; {self.fp16_share:.1%} of the parameters stay in fp16"),
            ("Paste", f"KeepInFloat32(modules={json.dumps(self.modules, ensure_ascii=False)})"),
        ]


def _covers(outer: str, inner: str) -> bool:
    return inner == outer or inner.startswith(outer + ".")


class Fp32Search:
    """Adds the module that overflows, or else its parent, until nothing does. `found` is always checked by replay."""

    def __init__(self, replayer: Replayer, micro_batch: MicroBatch) -> None:
        self._replayer, self._micro_batch = replayer, micro_batch
        self._modules = dict(state.named_modules(replayer.state.model))
        self._is_random = False
        self.found: Fp32Set | None = None

    def run(self, culprit: str) -> None:
        chosen = self._widened((), culprit)
        if chosen is None or (chosen := self._settle(chosen, None)) is None:
            return
        self._accept(chosen, draws=1)
        if not self._is_random:
            return
        # With dropout the culprit moves, so try other draws until the same set has passed them all.
        seeds: list[int | None] = [*range(_OTHER_DRAWS), None]
        passed = 1
        while passed < len(seeds):
            seeds.append(seed := seeds.pop(0))
            if (wider := self._settle(chosen, seed)) is None:
                return
            passed = passed + 1 if wider == chosen else 1
            chosen = wider
        self._accept(chosen, draws=passed)

    def _settle(self, chosen: tuple[str, ...], seed: int | None) -> tuple[str, ...] | None:
        """Grow the set until the step is finite and no other module comes close to the limit."""
        finite = None
        while True:
            failure, tracer = trace(replace(self._replayer, fp32_modules=chosen, seed=seed), self._micro_batch)
            self._is_random |= tracer.drew_random_numbers
            if failure is None:
                finite = chosen
                if (chosen := self._with(chosen, filter(None, tracer.near_limit))) == finite:
                    return finite
                continue
            site = tracer.culprit.origin.site if tracer.culprit else None
            if site is None or (wider := self._widened(chosen, site.module)) is None:
                return finite
            chosen = wider

    def _widened(self, chosen: tuple[str, ...], culprit: str) -> tuple[str, ...] | None:
        name = next((outer.rpartition(".")[0] for outer in chosen if _covers(outer, culprit)), culprit)
        while name and type(self._modules[name]).forward is nn.Module.forward:  # A mere container is never called.
            name = name.rpartition(".")[0]
        return self._with(chosen, [name]) if name else None

    def _with(self, chosen: tuple[str, ...], more: Iterable[str]) -> tuple[str, ...]:
        names = {*chosen, *more}
        outermost = {name for name in names if not any(_covers(other, name) for other in names - {name})}
        return tuple(name for name in self._modules if name in outermost)

    def _accept(self, chosen: tuple[str, ...], draws: int) -> None:
        wide = {id(weight): weight.numel() for name in chosen for weight in self._modules[name].parameters()}
        total = sum(weight.numel() for weight in self._replayer.state.model.parameters())
        self.found = Fp32Set(chosen, draws, 1 - sum(wide.values()) / max(total, 1))
