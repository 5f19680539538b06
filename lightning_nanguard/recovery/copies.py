"""Copies of single tensors in host memory."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_nanguard.runtime import containers, internals, tensors
from lightning_nanguard.runtime.state import TrainingState

_SAMPLED = 2**14


class HostCopy(containers.Opaque):
    """The values of one tensor. `spare` is a copy that is no longer needed, whose memory is reused if it fits.

    The memory is not pinned. Pinning gigabytes stalls a run for longer than it saves on copies this rare.
    """

    def __init__(self, tensor: Tensor, spare: "HostCopy | None" = None) -> None:
        sources = tensors.parts(tensor)
        storage = spare.parts if spare is not None and spare.fits(tensor) else [None] * len(sources)
        self.parts: list[Tensor] = [
            tensors.copy_to_host(*pair, pinned=False) for pair in zip(sources, storage, strict=True)
        ]

    def fits(self, tensor: Tensor) -> bool:
        return [(p.shape, p.layout) for p in self.parts] == [(p.shape, p.layout) for p in tensors.parts(tensor)]

    def restore(self, tensor: Tensor) -> None:
        for target, saved in zip(tensors.parts(tensor), self.parts, strict=True):
            tensors.overwrite(target, saved)

    def exchange(self, tensor: Tensor) -> None:
        for target, saved in zip(tensors.parts(tensor), self.parts, strict=True):
            present = target.detach().to("cpu", copy=True)
            tensors.overwrite(target, saved)
            saved.copy_(present)


class StateCopy(HostCopy):
    """Of a tensor that is no weight or buffer. It goes back into the same tensor, if that still exists."""

    def __init__(self, tensor: Tensor, spare: HostCopy | None) -> None:
        super().__init__(tensor, spare)
        self._device, self._source = tensor.device, weakref.ref(tensor)
        self._subclass = None if type(tensor) is Tensor else tensor  # It cannot be rebuilt from its parts.

    def revive(self) -> Tensor:
        if (tensor := self._source()) is None or not self.fits(tensor):
            return self._rebuilt()
        self.restore(tensor)
        return tensor

    def lend(self, stack: ExitStack) -> Tensor:
        """As `revive`, until `stack` is closed."""
        if (tensor := self._source()) is None or not self.fits(tensor):
            return self._rebuilt()
        self.exchange(tensor)
        stack.callback(self.exchange, tensor)
        return tensor

    def fresh(self) -> Tensor:
        """For one that others may hold too, as a batch's tensor that a module has kept."""
        return self.revive() if self._subclass is not None else self._rebuilt()

    def _rebuilt(self) -> Tensor:
        return self.parts[0].to(self._device, copy=True)


class OnRankZero(StateCopy):
    """Stands for a copy that rank 0 keeps for all. The values come from there afterwards."""

    def __init__(self, tensor: Tensor) -> None:
        self.parts = [torch.empty_like(tensor, device="meta")]
        self._device, self._source = tensor.device, weakref.ref(tensor)

    def restore(self, tensor: Tensor) -> None:
        pass

    exchange = restore

    def _rebuilt(self) -> Tensor:
        return torch.empty_like(self.parts[0], device=self._device)


def _signatures(weights: list[Tensor]) -> Iterator[object]:
    """A write through `.data` leaves no mark on a tensor, so a sample of a large one's values is summed too."""

    def sample(weight: Tensor) -> Tensor:
        if type(weight.data) is not Tensor or weight.layout is not torch.strided or not weight.is_contiguous():
            return weight
        return weight.detach().view(-1)[:: weight.numel() // _SAMPLED | 1]

    return zip(map(internals.version, weights), tensors.checksums(list(map(sample, weights))), strict=True)


class FrozenWeights:
    """One copy of each weight that is not trained, for all snapshots to share. One that changes anyway is left out."""

    def __init__(self) -> None:
        self._checksums: dict[int, object] = {}
        self._copies: dict[int, HostCopy] = {}

    def find(self, state: TrainingState) -> set[int]:
        """The ids of the weights that can be shared."""
        frozen = [w for w in state.weights().values() if not w.requires_grad and tensors.parts(w) and not w.is_meta]
        now = dict(zip(map(id, frozen), _signatures(frozen), strict=True))
        self._checksums = {
            key: total if self._checksums.get(key, total) == total else None for key, total in now.items()
        }
        unchanged = {key for key, total in self._checksums.items() if total is not None}
        self._copies = {key: copy for key, copy in self._copies.items() if key in unchanged}
        return unchanged

    def forget(self, weights: Collection[int]) -> None:
        self._copies = {key: copy for key, copy in self._copies.items() if key not in weights}

    def copy_of(self, tensor: Tensor) -> HostCopy | None:
        if self._checksums.get(id(tensor)) is None:
            return None
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = HostCopy(tensor)
        return self._copies[id(tensor)]
