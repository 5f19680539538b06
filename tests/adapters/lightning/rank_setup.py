"""What the scenarios for two ranks share."""

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lightning_nanguard.adapters.lightning.loop import LightningState
from tests.helpers import (
    Model,
    fit,
    make_batches,
)


class CpuFsdp(FSDPStrategy):
    """Lightning refuses `FSDPStrategy` itself on a CPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

    # Lightning asks FSDP to move the gathered state to the CPU. If it is there already, torch reads freed memory.
    def lightning_module_state_dict(self):
        return self.model.state_dict()

    def optimizer_state(self, optimizer):
        state = FullyShardedDataParallel.optim_state_dict(self.model, optimizer)
        return state if self.is_global_zero else {}


class Syncing(Model):
    def configure_model(self):
        if self.device_mesh is not None and not hasattr(self.net, "reshard"):
            for part in (self.net[0], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss


class Gathering(Syncing):
    def loss(self, batch):
        x, y, gate = batch
        return super().loss((x - self.all_gather(x).mean(), y, gate))


class Rank:
    def __init__(self, strategy):
        self.strategy, self.rank = strategy, LightningEnvironment().local_rank()

    def batches(self, count, faults=None, on=1):
        return make_batches(count, faults if self.rank == on else None, seed=self.rank)

    def new_strategy(self, static_graph=False):
        return {
            "ddp": lambda: DDPStrategy(gradient_as_bucket_view=True, static_graph=static_graph),
            "fsdp": lambda: CpuFsdp(auto_wrap_policy={torch.nn.Linear}),
            "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        }[self.strategy]()

    def train(self, model, made, *callbacks, strategy=None, static_graph=False, **options):
        strategy, states = strategy or self.new_strategy(static_graph), []
        keep = LambdaCallback(on_train_end=lambda trainer, module: states.append(self.state(trainer)))
        fit(model, made, *callbacks, keep, strategy=strategy, devices=2, use_distributed_sampler=False, **options)
        return states[0]

    def state(self, trainer):
        tensors = [*LightningState(trainer).weights().values(), *trainer.lightning_module.buffers()]
        tensors += [value for entries in trainer.optimizers[0].state.values() for value in entries.values()]
        tensors += [trainer.callback_metrics.get("loss_epoch", torch.zeros(()))]
        return [getattr(tensor, "_local_tensor", tensor).detach().clone() for tensor in tensors]

    def assert_all_agree(self, value):
        values = [None, None]
        dist.all_gather_object(values, value)
        assert values[0] == values[1]


def unguarded(scenario):
    """Marks a scenario that expects the guard to warn of something that it could not do."""
    scenario.is_unguarded = True
    return scenario
