"""A scan of a module that has no `training_step`."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_nanguard.adapters.plain import internals
from lightning_nanguard.adapters.plain.guard import NanGuard
from lightning_nanguard.adapters.plain.runner import checked
from lightning_nanguard.core.policy import ScanPolicy
from lightning_nanguard.core.samples import SampleId
from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.runtime.micro_batches import MicroBatch


class PlainScan(NanGuard):
    """Its optimizer never steps. Since the backward pass is its own, it can take a step again with other samples."""

    _policy_type = ScanPolicy

    def __init__(self, model: nn.Module, folder: str, sample_id: SampleId | None) -> None:
        optimizer = torch.optim.SGD(model.parameters())
        super().__init__(model, optimizer, sample_id=sample_id, dirpath=folder, **ScanPolicy.keywords)

    def run(self, data: Iterable[Any], loss_fn: Callable[[Any], Any]) -> None:
        with ExitStack() as stack:
            internals.allow_backward(stack)
            self._model.train()
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self)
            engine = self._running("scan")
            for batch in self.follow(data):
                self._judge(engine, self.loss(loss_fn, batch))
                engine.samples.retry(partial(self._run_again, engine, loss_fn), None)
                self._end_step(engine)

    def _run_again(self, engine: Engine, loss_fn: Callable[[Any], Any], each: MicroBatch, others: object) -> None:
        batch = engine.record((each.batch, *each.arguments), each.source)[0]
        engine.before_backward(checked(output := engine.errors.run(loss_fn, batch)))
        self._judge(engine, output)

    def _judge(self, engine: Engine, output: Any) -> None:
        with torch.autocast(self._loop.state.device.type, enabled=False):
            checked(output).backward()
        torch.clear_autocast_cache()
        engine.updates.run(self._optimizer, lambda closure: engine.updates.judge(self._optimizer))
