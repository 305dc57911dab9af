import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.core.dropout import dropout
from tests.helpers import to_numpy

SIDE = 512


def kept(rate, seed):
    return to_numpy(dropout(keras.ops.ones((SIDE, SIDE)), rate, seed)) > 0


def standardized(mask, rate):
    return (mask - (1 - rate)) / np.sqrt(rate * (1 - rate))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_in_each_row_and_column(rate):
    z = standardized(kept(rate, seed=1), rate)
    assert abs(z.mean()) * SIDE < 4  # in standard errors
    for axis in (0, 1):
        assert 0.85 < np.std(z.mean(axis) * np.sqrt(SIDE)) < 1.15


@pytest.mark.every_backend
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_neighbours_rows_and_columns_are_independent(rate):
    z = standardized(kept(rate, seed=2), rate)
    for shift in [(0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (0, 256), (256, 0)]:
        assert abs(np.mean(z * np.roll(z, shift, (0, 1)))) * SIDE < 5
    corners = z * np.roll(z, 1, 0) * np.roll(z, 1, 1) * np.roll(z, (1, 1), (0, 1))
    assert abs(corners.mean()) * SIDE < 5
    for lines in (z, z.T):
        correlations = (lines @ lines.T)[np.triu_indices(SIDE, 1)] / np.sqrt(SIDE)
        assert 0.97 < correlations.std() < 1.03
        assert np.abs(correlations).max() < 7


@pytest.mark.every_backend
def test_steps_and_seeds_are_independent():
    first, second = keras.random.SeedGenerator(0), keras.random.SeedGenerator(1)
    masks = np.stack([standardized(kept(0.5, g), 0.5).ravel() for g in (first, second) * 3])
    correlations = (masks @ masks.T)[np.triu_indices(6, 1)] / SIDE
    assert np.abs(correlations).max() < 4


def test_attention_drops_its_share_of_weights_and_keeps_the_mean():
    query, one_hot = np.zeros((2, 64, 3, 64), "float32"), np.eye(64, dtype="float32")
    value = np.broadcast_to(one_hot[None, :, None], query.shape).copy()
    weights = to_numpy(ka.attend(query, query, value, dropout=0.25, seed=3))  # [B, F, N, T]
    np.testing.assert_allclose(weights[weights > 0], 1 / 64 / 0.75, rtol=1e-6)
    assert abs((weights == 0).mean() - 0.25) < 0.012
    assert len({head.tobytes() for row in weights for head in row.swapaxes(0, 1)}) == 6


def test_the_layers_of_a_seeded_stack_drop_different_weights():
    encoder = ka.TransformerEncoder(8, 2, 3, dropout=0.5, seed=0)
    x = np.ones((1, 9, 8), "float32")
    masks = [to_numpy(b.attention.attention_weights(x, training=True)) > 0 for b in encoder.blocks]
    assert len({mask.tobytes() for mask in masks}) == 3
