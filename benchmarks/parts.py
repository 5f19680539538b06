"""The gradient scan and a snapshot's copy, against the least that they could cost."""

import statistics

import torch
from torch import nn

from benchmarks import common
from lightning_nanguard.adapters.lightning.loop import loop_of
from lightning_nanguard.measure.gradients import Gradients
from lightning_nanguard.measure.scan import fetch
from lightning_nanguard.recovery.snapshot import size_in_bytes


def ratio(function, baseline):
    return statistics.median(common.fastest(function, 1) / common.fastest(baseline, 1) for _ in range(7))


def scanner(trainer, weights):
    """All that a step does with the gradients: find them, scan them and fetch the norms."""
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    loop = loop_of(trainer)
    gradients = Gradients(torch.optim.SGD(weights), dict(enumerate(weights)), loop.ranks, loop.console)
    return lambda: gradients.is_current() and fetch([gradients.scan()], later=False)()


def main():
    device = common.start(__doc__).device
    model, batches = common.gpt2(rows=1, tokens=8)
    trainer = common.make_trainer(device, max_steps=1)
    trainer.fit(model, iter(batches))
    weights = list(model.to(device).parameters())
    for entries in trainer.optimizers[0].state.values():
        entries.update({key: value.to(device) for key, value in entries.items() if value.dim()})

    flat = torch.randn(sum(weight.numel() for weight in weights), device=device)
    rows = [["gradient scan, 124M values", f"{ratio(scanner(trainer, weights), flat.sum):.2f} x one `sum()`"]]
    for count in (1000, 24_000):
        small = [nn.Parameter(torch.zeros((16, 16) if n % 2 else (256,), device=device)) for n in range(count)]
        each = common.fastest(scanner(trainer, small), 20) / count
        rows.append([f"gradient scan, {count:,} tensors of 256 values", f"{each * 1e6:.2f} µs a tensor"])

    state = (loop := loop_of(trainer)).state
    source = torch.randn(size_in_bytes(state, set())[0] // 4, device=device)
    target = torch.zeros(len(source))
    copying = ratio(common.snapshot_taker(loop), lambda: target.copy_(source))
    rows.append([f"a snapshot's copy, {len(source) * 4 / 1e9:.1f} GB", f"{copying:.2f} x one flat copy"])
    common.table(["work", "measured"], rows)


if __name__ == "__main__":
    main()
