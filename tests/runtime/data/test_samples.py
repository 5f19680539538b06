from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_nanguard.runtime.data import samples

X = torch.zeros(3)


@pytest.mark.parametrize(
    ("sample", "ids"),
    [
        ({"x": X, "image_id": torch.tensor([7]), "uid": np.int64(3), "label": 2}, {"image_id": 7, "uid": 3}),
        ({"input_ids": [5], "class_id": 1, "text": "Two words", "tokens": ["a", "b"], "grid": 3}, {}),
        ({"meta": {"filename": Path("my clips/a")}, "__key__": b"k1"}, {"filename": "my clips/a", "__key__": "k1"}),
        ((X, 3, "scans/page 1.png"), {}),
        ({"patient_name": "Roe", "email": "a@b.example", "api_key": "k", "settings": {"key": "k", "id": 1}}, {}),
        ((X, {"image_id": 4}), {"image_id": 4}),
        ({"path": "caf\udce9.png"}, {"path": "caf\\udce9.png"}),
    ],
)
def test_what_counts_as_an_id(sample, ids):
    assert samples.ids_of(sample) == ids
