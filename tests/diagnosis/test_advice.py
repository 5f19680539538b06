import torch
from torch.nn.utils.parametrizations import weight_norm

from tests.helpers import Model, guarded, make_batches


def test_a_row_of_zeros_under_weight_norm_is_no_matter_of_eigenvalues():
    model = Model()
    with torch.no_grad():
        weight_norm(model.net[0]).parametrizations.weight.original1[0] = 0
    assert "rows of zeros" in guarded(model, make_batches(1)).incidents[0].cause.advice
