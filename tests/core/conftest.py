import pytest

from keras_attention.core import attend
from tests.support import compile_quickly  # noqa: F401


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of four tokens, so that tiny inputs have many."""
    monkeypatch.setattr(attend, "TILE_SIZE", 4)
