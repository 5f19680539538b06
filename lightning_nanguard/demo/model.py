"""A character-level transformer, and the text of Python's own manual to train it on."""

import math
from collections.abc import Collection, Mapping
from pydoc_data.topics import topics
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

VOCABULARY = 128
Batch = dict[str, Tensor]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.mlp_norm(x)))))


class MeanPerDocument(nn.Module):
    def forward(self, losses: Tensor, mask: Tensor) -> Tensor:
        per_document = (losses * mask).sum(1) / mask.sum(1)
        return per_document.mean()


class CharModel(pl.LightningModule):
    """`lr_glitches` multiplies the learning rate at some steps, which is how a ruinous update is staged."""

    def __init__(
        self,
        steps: int,
        *,
        width: int = 64,
        layers: int = 2,
        context: int = 32,
        lr: float = 4e-3,
        lr_glitches: Mapping[int, float] | None = None,
    ) -> None:
        super().__init__()
        self.steps, self.lr, self.lr_glitches = steps, lr, lr_glitches or {}
        self.embed = nn.Embedding(VOCABULARY, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.position = nn.Parameter(0.1 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)
        self.mean = MeanPerDocument()

    def forward(self, batch: Batch) -> Tensor:
        text = batch["text"]
        logits = self.head(self.norm(self.blocks(self.embed(text[:, :-1]) + self.position)))
        losses = F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten(), reduction="none")
        loss: Tensor = self.mean(losses.view_as(batch["mask"]), batch["mask"])
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss: Tensor = self(batch)
        self.log("loss", loss, prog_bar=True, batch_size=len(batch["text"]))
        return loss

    def lr_factor(self, step: int) -> float:
        annealed = min((step + 1) / 20, 0.5 + 0.5 * math.cos(math.pi * step / self.steps))
        return annealed * self.lr_glitches.get(step, 1)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self.lr_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def _text(held_out: bool) -> Tensor:
    names = [name for index, name in enumerate(sorted(topics)) if (index % 10 == 0) == held_out]
    text = " ".join(" ".join(topics[name] for name in names).split())
    return torch.tensor(list(text.encode("ascii", "replace")))


class Documents(Dataset[dict[str, Any]]):
    """Passages of the manual. Those in `empty` are all padding."""

    def __init__(self, count: int, seed: int, context: int = 32) -> None:
        self.codes, self.context = _text(held_out=False), context
        self.starts = torch.randint(len(self.codes) - context, (count,), generator=torch.Generator().manual_seed(seed))
        self.empty: set[int] = set()

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        text, mask = self.codes[self.starts[index] :][: self.context + 1], torch.ones(self.context)
        return {"text": text, "mask": mask * (index not in self.empty), "file": f"manual/{index:05d}.txt"}

    def shuffled(self, batch_size: int, seed: int) -> DataLoader[dict[str, Any]]:
        return DataLoader(self, batch_size, sampler=RandomSampler(self, generator=torch.Generator().manual_seed(seed)))


def text_batches(
    count: int, seed: int, *, context: int = 32, held_out: bool = False, empty_at: Collection[int] = ()
) -> DataLoader[Batch]:
    """Batches of eight passages. In those at `empty_at`, one passage is all padding, as an empty document would be."""
    codes = _text(held_out)
    starts = torch.randint(len(codes) - context, (count, 8, 1), generator=torch.Generator().manual_seed(seed))
    batches = [{"text": codes[start + torch.arange(context + 1)], "mask": torch.ones(8, context)} for start in starts]
    for index in empty_at:
        batches[index]["mask"][5] = 0
    return DataLoader(batches, batch_size=None)  # type: ignore[arg-type]


@torch.no_grad()
def held_out_loss(model: CharModel) -> float:
    losses = [model(batch) for batch in text_batches(100, seed=0, held_out=True)]
    return torch.stack(losses).mean().item()
