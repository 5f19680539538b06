"""Every private name of torch's `DataLoader` that this package touches.

`tests/runtime/data/test_internals.py` pins each.
"""

from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

MAKE_ITERATOR = "_get_iterator"
"""A loader's method. It hands the sampler to a new iterator, whose workers begin to fetch at once."""
NEXT_BATCH = "_next_data"
"""That iterator's method."""
SAMPLER = "_index_sampler"
"""The attribute in which it keeps the batch sampler or, where there is none, the sampler."""


def is_torchs(iterator: object) -> bool:
    """Whether a loader's iterator is one of torch's own, or derives from one."""
    return isinstance(iterator, _BaseDataLoaderIter) and (not iterator._num_workers or hasattr(iterator, "_send_idx"))


def persistent_iterator(loader: DataLoader[Any]) -> Any:
    return loader._iterator if loader.persistent_workers and is_torchs(loader._iterator) else None


def batches_ahead(iterator: Any) -> int:
    """How many batches the workers have been asked for, and the iterator has not yet handed out."""
    return int(iterator._send_idx - iterator._rcvd_idx) if iterator._num_workers else 0


def become_worker(dataset: Any, workers: int) -> None:
    """Have `get_worker_info` say that this process is the first of a loader's workers."""
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=workers, seed=torch.initial_seed(), dataset=dataset)
