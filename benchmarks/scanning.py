"""What a scan costs against an unguarded epoch, in time and in memory. Each figure comes from a process of its own."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lightning_nanguard
from benchmarks import common

BATCH_SIZE = 64


class Rows(Dataset):
    """It holds nothing, so that any growth of memory is the scan's."""

    def __init__(self, size, share):
        self.size, self.share = size, share

    def __len__(self):
        return self.size

    def is_bad(self, index):
        return index * 2654435761 % 2**32 < self.share * 2**32

    def __getitem__(self, index):
        return torch.full((32,), torch.nan if self.is_bad(index) else index % 7 / 7), index % 10


def measure(device, width, size, share):
    """Seconds and the peak of resident memory in MB. With no `share`, of an unguarded epoch."""
    common.quiet()
    torch.set_num_threads(1)
    model, loader = common.TinyMlp(), DataLoader(data := Rows(size, share or 0), BATCH_SIZE)
    model.net = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    began = time.perf_counter()
    if share is None:
        common.make_trainer(device).fit(model, loader)
    else:
        options = {"accelerator": device, "default_root_dir": common.SCRATCH.name, "enable_progress_bar": False}
        found = lightning_nanguard.scan(model, loader, **options)
    seconds = time.perf_counter() - began
    if share is not None:
        assert sum(each._blame.samples for each in found) == sum(map(data.is_bad, range(size)))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def rows(device):
    for width, size in ((64, 100_000), (64, 1_000_000), (1024, 100_000)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            plain, *scans = (pool.submit(measure, device, width, size, share).result() for share in (None, 0, 0.01))
        cells = [f"{seconds / plain[0]:.2f}x, {peak - plain[1]:+.0f} MB" for seconds, peak in scans]
        yield [f"{width:,}", f"{size:,}", f"{plain[0]:.1f} s", *cells]


if __name__ == "__main__":
    headings = ["MLP width", "samples", "unguarded epoch", "scan of clean data", "scan with 1% NaN"]
    common.table(headings, rows(common.start(__doc__).device))
