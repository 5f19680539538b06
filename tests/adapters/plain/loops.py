"""A plain loop with the guard, and the same without it."""

import torch
from torch import nn

from lightning_nanguard import NanGuard
from tests.helpers import Gate, adam, decaying


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.gate = Gate()

    def forward(self, x, gate):
        return self.gate(self.net(x), gate)


class Run:
    """`wrap` gets the model ahead of the optimizer."""

    def __init__(self, amp=False, max_norm=None, every=1, wrap=lambda net: net, optimizer=adam):
        self.net, self.max_norm, self.every = Net(), max_norm, every
        self.model = wrap(self.net)
        self.optimizer = optimizer(self.model.parameters())
        self.scheduler = decaying(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=amp)

    def loss(self, x, y, gate):
        return (self.model(x, gate).float() - y).square().mean()

    def _backward(self, call, *inputs):
        with torch.autocast("cpu", torch.float16, enabled=self.scaler.is_enabled()):
            loss = call(*inputs)
        self.scaler.scale(loss / self.every).backward()

    def unguarded(self, made):
        for count, batch in enumerate(made, 1):
            self._backward(self.loss, *batch)
            if count % self.every == 0:
                if self.max_norm:
                    self.scaler.unscale_(self.optimizer)
                    nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self.state()

    def guard(self, **keywords):
        parts = {"scaler": self.scaler, "scheduler": self.scheduler, "max_norm": self.max_norm}
        return NanGuard(self.model, self.optimizer, **parts | keywords)

    def train(self, guard, made, ruin_at=None, step_alone=False):
        """Return whether each step was applied."""
        applied = []
        for count, batch in enumerate(guard.follow(made), 1):
            self._backward(*(self.loss,) if step_alone else (guard.loss, self.loss), *batch)
            if count % self.every == 0:
                applied.append(guard.step())
            if count - 1 == ruin_at:
                local(self.net.net[0].weight).data.fill_(torch.nan)
        return applied

    def guarded(self, made, ruin_at=None, step_alone=False, **keywords):
        with self.guard(**keywords) as guard:
            self.applied = self.train(guard, made, ruin_at, step_alone)
        return guard

    def state(self):
        moments = [value for entries in self.optimizer.state.values() for value in entries.values()]
        tensors = [local(each).detach().clone() for each in (*self.net.state_dict().values(), *moments)]
        return [*tensors, self.scheduler.last_epoch, self.scaler.get_scale()]


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)
