"""`fit`, `validate`, `scan` and `explain` on two models that nothing was tuned on."""

import math
from functools import partial

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import common
from lightning_nanguard import NanGuardCallback, explain, scan


class Classifier(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def training_step(self, batch):
        self.log("loss", loss := self.loss(*batch))
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def small():
    layers = [nn.Conv1d(4, 16, 5), nn.BatchNorm1d(16), nn.GELU(), nn.Conv1d(16, 16, 5), nn.Flatten(), nn.Linear(896, 5)]
    return nn.Sequential(*layers), torch.randn(16_000, 4, 64), 32


def large():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)
    return nn.Sequential(nn.Linear(48, 512), encoder, nn.Flatten(), nn.Linear(512 * 32, 5)), torch.randn(160, 32, 48), 8


def column(make, device):
    net, x, size = make()
    model, y = Classifier(net), torch.randint(5, (len(x),))
    loader = DataLoader(TensorDataset(x, y), size)

    def run(method, *callbacks):
        quiet = {"verbose": False} if method == "validate" else {}
        return lambda: getattr(common.make_trainer(device, *callbacks), method)(model, loader, **quiet)

    seconds = partial(common.fastest, repeats=3)
    epoch, options = seconds(run("fit")), {"accelerator": device, "enable_progress_bar": False}
    ratios = [
        seconds(run("fit", NanGuardCallback())) / epoch,
        seconds(run("validate", NanGuardCallback())) / seconds(run("validate")),
        seconds(lambda: scan(model, loader, default_root_dir=common.SCRATCH.name, **options)) / epoch,
    ]
    (bad := x[:size].to(device, copy=True))[3, 0, 0] = math.nan
    steps = seconds(partial(explain, model.to(device).loss, model, bad, y[:size].to(device))) / epoch * len(loader)
    return [f"{epoch / len(loader) * 1e3:.1f} ms", *(f"{ratio:.2f}" for ratio in ratios), f"{steps:.1f}"]


if __name__ == "__main__":
    where = common.start(__doc__).device
    names = ["unguarded step", "a whole `fit`", "`validate`", "`scan`, against a `fit`", "`explain`, in steps"]
    columns = [column(make, where) for make in (small, large)]
    common.table(["", "small CNN", "25M transformer"], zip(names, *columns, strict=True))
