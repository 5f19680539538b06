import random

import numpy as np
import pytest
import torch

from lightning_nanguard.runtime.rngs import Rngs, has_cudnn_dropout


@pytest.fixture
def model():
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].generator = torch.Generator()
    return model


def draw(model):
    return random.gauss(), np.random.randn(), torch.rand(()), torch.rand((), generator=model[0].generator)


def test_every_generator_is_put_back(model):
    rngs = Rngs(model, torch.device("cpu"))
    for _ in range(40):
        state, drawn = rngs.get_for_step(), draw(model)
        rngs.set(state)
        assert draw(model) == drawn


def test_a_step_that_starts_to_draw_late_is_followed_within_32_steps(model):
    rngs = Rngs(model, torch.device("cpu"))
    for step in range(100 + 32):
        rngs.get_for_step()
        if step >= 100:
            draw(model)
    state, drawn = rngs.get_for_step(), draw(model)
    rngs.set(state)
    assert draw(model) == drawn


def test_another_seed_changes_only_torchs_draws(model):
    rngs = Rngs(model, torch.device("cpu"))
    state, drawn = rngs.get(), draw(model)
    rngs.set(state)
    rngs.seed(12345)
    assert [bool(now == then) for now, then in zip(draw(model), drawn, strict=True)] == [True, True, False, True]


def test_only_a_training_rnn_with_dropout_on_cuda_draws_from_cudnn(model):
    cuda = torch.device("cuda")
    assert not has_cudnn_dropout(model.append(torch.nn.GRU(2, 2, num_layers=2)), cuda)
    assert has_cudnn_dropout(model.append(torch.nn.LSTM(2, 2, num_layers=2, dropout=0.1)), cuda)
    assert not has_cudnn_dropout(model, torch.device("cpu"))
    assert not has_cudnn_dropout(model.eval(), cuda)
