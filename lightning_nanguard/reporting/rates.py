"""Rates, as torchmetrics."""

import torch
from torch import Tensor
from torchmetrics import Metric


class RecentRate(Metric):
    """The share of the last `window` steps on which something happened. Every rank sees the same steps."""

    full_state_update = True
    higher_is_better = False
    recent: Tensor

    def __init__(self, window: int) -> None:
        super().__init__(sync_on_compute=False)
        self.window = window
        self.add_state("recent", torch.zeros(0, dtype=torch.bool, device="cpu"))

    def update(self, happened: Tensor) -> None:
        """Add one flag per step, oldest first."""
        self.recent = torch.cat([self.recent, happened])[-self.window :]

    def compute(self) -> Tensor:
        return self.recent.double().mean()
