import math

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GIN, global_mean_pool

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, is_finite, show
from lightning_nanguard import NanGuardCallback

GRAPHS, BAD_GRAPH = 64, 37


def graphs():
    generator, made = torch.Generator().manual_seed(0), []
    for index in range(GRAPHS):
        nodes = 4 + index % 5
        x, edges = torch.randn(nodes, 3, generator=generator), torch.randint(nodes, (2, 2 * nodes), generator=generator)
        made.append(Data(x=x, edge_index=edges, y=x.mean().view(1)))
    return made


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.gnn = GIN(3, 16, num_layers=2, out_channels=1, dropout=0.1, norm="batch_norm")

    def training_step(self, data, batch_idx):
        return F.mse_loss(global_mean_pool(self.gnn(data.x, data.edge_index), data.batch).view(-1), data.y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def train(made, *callbacks):
    """`LightningDataset` shuffles."""
    pl.seed_everything(0)
    model, trainer = Regressor(), pl.Trainer(callbacks=list(callbacks), max_epochs=3, **QUIET)
    trainer.fit(model, LightningDataset(made, batch_size=8))
    return model, trainer.checkpoint_callback.best_model_path


def test_healthy(guard_warnings):
    model, path = train(graphs(), guard := NanGuardCallback())
    assert_same_weights(model, train(graphs())[0])
    assert_healthy(guard, 24, guard_warnings)
    assert_same_weights(Regressor.load_from_checkpoint(path), model)


def test_one_graph_with_a_missing_feature():
    made = graphs()
    made[BAD_GRAPH].x[2, 1] = math.nan
    assert not is_finite(train(made)[0])
    model, path = train(made, guard := NanGuardCallback())
    show(guard)
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.action, incident.count) == ("input", "skip", 3)
    assert incident.samples == (BAD_GRAPH,)
    assert "batch['x']" in incident.cause.evidence
    assert is_finite(model)
    assert is_finite(Regressor.load_from_checkpoint(path))
