import pytest

pytest.importorskip("tensorflow_text")
