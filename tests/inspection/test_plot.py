"""What `plot_attention` puts in its figure."""

import io
import sys

import keras
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import keras_attention as ka

REAL = np.random.default_rng(0).dirichlet(np.ones(3), size=(5, 2)).astype("float32")  # [5, 2, 3]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def drawn(figure):
    """The heatmaps, the row labels and the column labels."""
    panels = [panel for panel in figure.axes if panel.images]
    labels = panels[-1].get_yticklabels(), panels[-1].get_xticklabels()
    images = np.stack([panel.images[0].get_array() for panel in panels])
    return images, *([label.get_text() for label in side] for side in labels)


@pytest.mark.parametrize(
    ("padding", "source", "target"),
    [((0, 2), "AB", "xyz"), ((2, 0), "AB", "xyz"), ((0, 2), "AB__", "xyz__")]
    + [((1, 1), "_AB_", "_xyz_")],
)
def test_each_head_is_drawn_without_its_padding(padding, source, target):
    padded = np.pad(REAL, ((0, 0), padding, padding))
    images, rows, columns = drawn(ka.plot_attention(padded, source, target))
    np.testing.assert_array_equal(images, REAL)
    assert (rows, columns) == (["A", "B"], ["x", "y", "z"])


def test_a_labelled_token_that_gets_no_weight_stays():
    _, _, columns = drawn(ka.plot_attention([[0.5, 0, 0.5, 0, 0]], ["A"], "wxyz"))
    assert columns == ["w", "x", "y", "z"]


def test_masks_choose_the_tokens_and_labels_default_to_indices():
    weights = keras.ops.convert_to_tensor(REAL[None, :1])
    figure = ka.plot_attention(weights, source_mask=[0, 1], target_mask=[True, False, True])
    images, rows, columns = drawn(figure)
    np.testing.assert_array_equal(images, REAL[:1, 1:, ::2])
    assert (rows, columns) == (["1"], ["0", "2"])


def test_labels_are_plain_text():
    labels = ["$5 or $6", r"$\nonsense{$", "a\nb"]
    figure = ka.plot_attention(REAL[0], [b"caf\xc3\xa9", 7], labels, title="$x^$")
    picture = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, format="svg")
    for text in (*labels[:2], r"a\nb", "café", "7", "$x^$"):
        assert f">{text}</text>" in picture.getvalue()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.stack([REAL, REAL]),), {}, r"pass weights\[0\]"),
        (({"attention": REAL},), {}, "one layer's"),
        ((REAL - 1,), {}, "between 0 and 1"),
        ((REAL * np.nan,), {}, "between 0 and 1"),
        ((REAL * 0,), {}, "nothing to draw"),
        ((REAL, "xyz", "AB"), {}, "source_labels .* Received 3"),
        ((REAL, "AB", "xy"), {}, "target_labels .* Received 2"),
        (([[0, 0.5, 0.5, 0, 0]], "A", "wxyz"), {}, "target_mask can say"),  # Padded on which side?
        ((REAL,), {"target_mask": [1, 1]}, "target_mask must have shape"),
        ((REAL,), {"column_count": 0}, "column_count"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ka.plot_attention(*arguments, **options)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        ka.plot_attention(REAL)
