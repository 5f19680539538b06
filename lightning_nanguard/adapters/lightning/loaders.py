"""Follows each batch from its loader's sampler to the step, so that its samples are known."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_nanguard.adapters.lightning import data_internals
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.samples import BadSamples, SampleId
from lightning_nanguard.diagnosis.replay.sandbox import is_replaying
from lightning_nanguard.runtime import containers
from lightning_nanguard.runtime.data import samples
from lightning_nanguard.runtime.data.loaders import Source
from lightning_nanguard.runtime.data.tracking import UNNAMED, Draw, Tracker
from lightning_nanguard.runtime.internals import version
from lightning_nanguard.runtime.patching import Wrapper, patch

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class LoaderTracker(Tracker):
    """Lives from `setup` to `teardown`."""

    def __init__(
        self, trainer: Trainer, config: Config, avoid: Callable[[], BadSamples | None], sample_id: SampleId | None
    ) -> None:
        super().__init__(config, avoid, sample_id)
        self._trainer, self._has_new_loaders = trainer, False
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        has_hook = datamodule is not None and any(
            not getattr(datamodule, hook).__qualname__.startswith("DataHooks.") for hook in _TRANSFER_HOOKS
        )
        self._datamodule = datamodule if has_hook else None
        self._active: dict[int, tuple[list[Any], Any]] = {}
        """Each stage's loaders and their layout, by the id of its enum member, which is slow to hash or compare."""
        self._source: Source | None = None
        self._transferred: list[tuple[Any, int]] | None = None
        self._patches = ExitStack()
        patch(self._patches, trainer.strategy, self._process_dataloader, "process_dataloader")
        patch(self._patches, trainer.precision_plugin, self._convert_input, "convert_input")

    def close(self) -> None:
        self._patches.close()
        self._source, self._active = None, {}
        super().close()

    def source_of(self, batch: Any) -> Source | None:
        """Where the batch that the step is about to get came from."""
        if self._source is not None and self._transferred is not None:
            transferred, self._transferred = self._transferred, None
            self._source.was_edited = _marks(batch) != transferred
        return self._source

    def follow_transfer(self) -> None:
        """From now on, notice a hook that edits a batch. Such a batch cannot be made anew."""
        patch(self._patches, self._trainer.strategy, self._batch_to_device, "batch_to_device")

    def hand_out_again(self, source: Source | None) -> None:
        self._source, self._transferred = source, None

    # From the sampler to the loader's batch

    def _process_dataloader(self, original: Wrapper, dataloader: Any) -> Any:
        loader = original(dataloader)
        self._has_new_loaders = True
        self._follow(loader, partial(self._begin_pass, loader))
        return loader

    def _begin_pass(self, loader: DataLoader[Any]) -> Draw:
        loaders = list(map(id, data_internals.active_loaders(self._trainer)[0])) if self._trainer.training else []
        if id(loader) not in loaders:
            return lambda part: part
        return partial(self._swap_out, loaders.index(id(loader)) if len(loaders) > 1 else None)

    # From there to the step

    def _convert_input(self, original: Wrapper, batch: Any) -> Any:
        if not is_replaying():
            self._source = self._transferred = None
            try:
                self._source = self._claim(batch)
            except Exception as error:
                self._console.failed("follow a batch", error, UNNAMED)
        return original(batch)

    def _batch_to_device(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        batch = original(*args, **kwargs)
        if not is_replaying():
            self._transferred = _marks(batch)
        return batch

    def _claim(self, batch: Any) -> Source | None:
        if self._has_new_loaders:
            self._has_new_loaders, self._active = False, {}
            self._release(but=map(id, data_internals.all_loaders(self._trainer)))
        if (active := self._active.get(stage := id(self._trainer.state.stage))) is None:
            active = self._active[stage] = data_internals.active_loaders(self._trainer)
        loaders, layout = active
        given = [batch] * len(loaders) if layout is None else layout.flatten_up_to(batch)
        parts, others = [], {}
        for place, (loader, each) in enumerate(zip(loaders, given, strict=True)):
            tracked = self._tracked.get(id(loader))
            if (part := None if tracked is None else tracked.claim(each)) is not None:
                parts.append(part._replace(number=place) if len(loaders) > 1 else part)
            if layout is not None and (part is None or part.keys is None):
                others[place] = each
        if not parts:
            return None
        dataloader_idx = (parts[0].number or 0) if layout is None else 0
        return Source(parts, partial(self._assemble, layout, others, dataloader_idx), self._datamodule)

    def _assemble(self, layout: Any, others: dict[int, Any], dataloader_idx: int, collated: Sequence[Any]) -> Any:
        """`others` are the parts of a combined batch that cannot be made anew, by their places."""
        batches = list(collated)
        for place, each in others.items():
            batches.insert(place, samples.copy(each))
        batch = batches[0] if layout is None else layout.unflatten(batches)
        return data_internals.transfer_batch(self._trainer, batch, dataloader_idx)


def source_of(loaders: LoaderTracker | None, arguments: tuple[Any, ...]) -> Source | None:
    """For a step that is about to be called with `arguments`."""
    return None if loaders is None else loaders.source_of(arguments[0])


def _marks(batch: Any) -> list[tuple[Any, int]]:
    """They change when a tensor of the batch is edited, replaced, added or removed."""
    return [(id(tensor), version(tensor)) for tensor in containers.tensors_in(batch)]
