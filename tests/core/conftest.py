import pytest

from keras_attention.core import attend


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of four tokens, so that tiny inputs have many."""
    monkeypatch.setattr(attend, "TILE_SIZE", 4)
