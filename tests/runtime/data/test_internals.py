"""Pins each private name of torch's `DataLoader`."""

import pytest
from torch.utils.data import DataLoader

from lightning_nanguard.runtime.data import internals


@pytest.mark.parametrize(("workers", "ahead"), [(0, 0), (1, 2)])
def test_a_loaders_iterator(workers, ahead):
    loader = DataLoader(range(20), 2, num_workers=workers)
    iterator = getattr(loader, internals.MAKE_ITERATOR)()
    assert internals.is_torchs(iterator)
    assert not internals.is_torchs(iter([]))
    assert getattr(iterator, internals.SAMPLER) is loader.batch_sampler
    assert getattr(iterator, internals.NEXT_BATCH)().tolist() == [0, 1]
    assert internals.batches_ahead(iterator) == ahead


def test_a_persistent_iterator():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    assert internals.persistent_iterator(loader) is None
    assert iter(loader) is internals.persistent_iterator(loader)
