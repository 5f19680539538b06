import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_nanguard.measure.scan import Scan, to_host

CPU = torch.device("cpu")
shapes = st.sampled_from([(), (0,), (1,), (3, 5), (2, 3, 4, 4), (8192,), (90, 100), (4, 8, 32, 16)])
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64])
contents = st.sampled_from([None, 1.0, 1.0, math.nan, math.inf, -math.inf])


@pytest.mark.parametrize("is_whole", [True, False])
@given(st.lists(st.tuples(shapes, dtypes, contents, st.booleans()), max_size=40), st.booleans())
def test_both_ways_give_each_tensors_squared_norm(is_whole, specs, are_alike):
    torch.manual_seed(0)
    like, items = [], []
    for shape, dtype, last, transposed in specs:
        tensor = torch.randn(shape).to(torch.float32 if are_alike else dtype)
        if last is not None and tensor.numel():
            tensor.view(-1)[-1] = last
        like.append(tensor.mT if transposed and tensor.dim() > 1 else tensor)
        items.append(None if last is None else like[-1])
    scan = Scan(like, CPU, is_whole)
    scan(like)  # Nothing of one scan may leak into the next.
    expected = [0 if item is None else item.double().square().sum().item() for item in items]
    np.testing.assert_allclose(to_host([scan(items)])[0], expected, rtol=1e-4)


def test_a_sparse_gradients_duplicates_are_added_up_first():
    sparse = torch.sparse_coo_tensor([[0, 0]], [4e4, 4e4], (3,), dtype=torch.float16, check_invariants=True)
    assert to_host([Scan([torch.zeros(3)], CPU)([sparse])]) == [[math.inf]]


@pytest.mark.parametrize("size", [1, 5])
def test_a_tensor_that_changes_its_shape(size):
    count = 3
    scan = Scan([torch.zeros(3)] * count, CPU)
    for _ in range(2):
        found = to_host([scan([torch.ones(size), *[torch.ones(3)] * (count - 1)])])[0]
        assert found == pytest.approx([size, *[3] * (count - 1)])
