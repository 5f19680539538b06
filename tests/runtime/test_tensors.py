import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_nanguard.runtime import tensors

shapes = st.sampled_from([(), (0,), (0, 9), (5,), (23,), (9, 2), (2, 9), (3, 4, 5), (1, 1, 30)])
floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK", 7)


def other_layout(tensor):
    """The same values with the strides reversed, and at an odd offset."""
    order = list(range(tensor.dim()))[::-1]
    flat = torch.cat([tensor.new_zeros(1), tensor.permute(order).reshape(-1)])
    return flat[1:].view(tensor.shape[::-1]).permute(order)


@given(shapes, st.booleans())
def test_chunks_are_small_views_that_cover_a_tensor_in_order(shape, permuted):
    tensor = torch.rand(shape)
    tensor = other_layout(tensor) if permuted else tensor
    chunks = list(tensors.chunks(tensor))
    assert max(chunk.numel() for chunk in chunks) <= 7
    assert {chunk.untyped_storage().data_ptr() for chunk in chunks} == {tensor.untyped_storage().data_ptr()}
    assert torch.equal(torch.cat([chunk.reshape(-1) for chunk in chunks]), tensor.reshape(-1))


@given(st.lists(st.tuples(shapes, st.sampled_from(floats), st.sampled_from([6e4, math.nan, -math.inf])), max_size=5))
def test_counting_and_finding_what_is_not_finite(specs):
    made = [torch.ones(shape, dtype=dtype).masked_fill(torch.rand(shape) < 0.3, value) for shape, dtype, value in specs]
    expected = [(int((~tensor.isfinite()).sum()), tensor.numel()) for tensor in made]
    assert tensors.count_nonfinite(made) == expected
    assert tensors.find_nonfinite(dict(enumerate(made))) == [index for index, (bad, _) in enumerate(expected) if bad]


def test_a_tensor_whose_squares_overflow_is_finite():
    assert tensors.find_nonfinite({"huge": torch.full((3,), 1e30), "whole": torch.arange(3)}) == []


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.cfloat,
        torch.nn.Parameter,
        lambda tensor: tensor.to(torch.float8_e5m2),
        lambda tensor: torch.nested.nested_tensor([tensor[0], tensor[1, :1]], layout=torch.jagged),
    ],
    ids=["sparse", "complex", "parameter", "fp8", "nested"],
)
def test_a_nan_in_any_kind_of_tensor(convert):
    good, bad = convert(torch.ones(2, 2)), convert(torch.tensor([[1, math.nan], [1, 1]]))
    assert tensors.find_nonfinite({"good": good, "bad": bad}) == ["bad"]
    assert tensors.count_nonfinite([bad])[0][0] == 1
    assert tensors.checksums([good]) != tensors.checksums([bad])


@given(shapes, st.sampled_from([*floats, torch.int8, torch.bool]))
def test_a_checksum_follows_the_values_and_not_the_layout(shape, dtype):
    tensor = (torch.rand(shape) * 100).to(dtype)
    changed = tensor.clone()
    changed.view(-1)[-1:] = changed.view(-1)[-1:] == 0
    first, same, other = tensors.checksums([tensor, other_layout(tensor), changed])
    assert (first == same, first == other) == (True, not tensor.numel())


def test_the_checksums_of_constant_tensors_differ():
    """In 32 bits, 512 ones would add up to 0."""
    assert len(set(tensors.checksums([torch.full((512,), value) for value in (0.0, 1.0, 2.0)]))) == 3


def test_overwriting_an_expanded_and_a_resized_tensor():
    expanded, resized = torch.zeros(1, 2).expand(3, 2), torch.zeros(5)
    for tensor in (expanded, resized):
        tensors.overwrite(tensor, torch.ones(3, 2))
        assert torch.equal(tensor, torch.ones(3, 2))
