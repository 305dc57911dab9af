import pytest

from keras_attention.core.paths import tiled


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of four tokens, so that tiny inputs have many."""
    monkeypatch.setattr(tiled, "TILE_SIZE", 4)
    monkeypatch.setattr(tiled, "ACCELERATOR_TILE_SIZE", 4)
