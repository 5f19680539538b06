"""A graph convolution scales by the weighted degree to the power -0.5, and zeroes the Inf of isolated nodes. Edge weights
are correlations, and in two graphs a node has a negative sum, which gives NaN, not Inf. Graphs are joined into one big
graph per batch. The cure is to take the weights as magnitudes."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

TRUTH = {
    "healthy": False,
    "phase": "forward",
    "module": "conv",
    "ops": ["pow"],
    "first_bad_batch": 11,
    "rows": None,
    "persistent": False,
    "samples": [61, 190],
}


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 16)

    def forward(self, x, edges, weight):
        source, target = edges
        degree = x.new_zeros(len(x)).index_add(0, target, weight)
        scale = degree.pow(-0.5)  # culprit
        scale = scale.masked_fill(scale == torch.inf, 0)
        messages = self.mix(x)[source] * (scale[source] * weight * scale[target])[:, None]
        return x.new_zeros(len(x), 16).index_add(0, target, messages)


class Model(pl.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.conv, self.head = fixed, Conv(), nn.Linear(16, 1)

    def training_step(self, batch, batch_idx):
        weight = batch["weight"].abs() if self.fixed else batch["weight"]
        nodes = self.conv(batch["x"], batch["edges"], weight).tanh()
        pooled = nodes.new_zeros(len(batch["y"]), 16).index_add(0, batch["graph"], nodes)
        return F.mse_loss(self.head(pooled).squeeze(1), batch["y"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def join(graphs):
    sizes = torch.tensor([len(each["x"]) for each in graphs])
    starts = sizes.cumsum(0) - sizes
    return {
        "x": torch.cat([each["x"] for each in graphs]),
        "edges": torch.cat([each["edges"] + start for each, start in zip(graphs, starts, strict=True)], 1),
        "weight": torch.cat([each["weight"] for each in graphs]),
        "graph": torch.arange(len(graphs)).repeat_interleave(sizes),
        "y": torch.stack([each["y"] for each in graphs]),
    }


def build(fixed=False):
    torch.manual_seed(0)
    graphs = []
    for index in range(240):
        size = 5 + index % 4
        ring = torch.arange(size - 1)  # the last node has no edges
        edges = torch.cat([torch.stack([ring, ring.roll(1)]), torch.stack([ring.roll(1), ring])], 1)
        x, weight = torch.randn(size, 4), 0.2 + 0.5 * torch.rand(size - 1)
        if index in (61, 190):
            weight[1] = -0.9  # root cause
        graphs.append({"x": x, "edges": edges, "weight": weight.repeat(2), "y": x[:-1, 0].sum()})
    order = torch.Generator().manual_seed(0)
    return Model(fixed), DataLoader(graphs, batch_size=8, shuffle=True, generator=order, collate_fn=join), {"max_epochs": 3}
