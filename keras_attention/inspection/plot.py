"""Heatmaps of attention weights."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

from keras_attention.backend.types import Tensor
from keras_attention.support import checks
from keras_attention.support.extras import import_extra

_CELL_INCHES, _LARGEST_PANEL_INCHES, _FONT_POINTS = 0.26, 10.0, 9.0
_PLAIN_TEXT = {"parse_math": False, "usetex": False}


def plot_attention(
    weights: Tensor,
    source_labels: Iterable[Any] | None = None,
    target_labels: Iterable[Any] | None = None,
    *,
    source_mask: Tensor | None = None,
    target_mask: Tensor | None = None,
    title: str | None = None,
    column_count: int = 4,
) -> Any:
    """Draw one example's weights as a heatmap for each head. Needs the `plot` extra.

    Args:
        weights: `[N,F,T]`, `[F,T]`, or a batch of one, `[1,N,F,T]`.
        source_labels, target_labels: plain text for the rows (the tokens that attend) and the
            columns, with or without labels for the padding. By default, the indices.
        source_mask, target_mask: `[F]` and `[T]`, True at the tokens to draw. By default the
            padding is left out: the rows and columns whose weights are all zero.
        title: plain text above the figure.
        column_count: the most heads side by side.

    Returns:
        A matplotlib figure, for `figure.savefig(path)` or `pyplot.show()`.

    Example:
        >>> weights = np.array([[0.9, 0.1, 0.0], [0.3, 0.7, 0.0]])  # The last key is padding.
        >>> figure = ka.plot_attention(weights, ["G", "OW"], ["g", "o"])
        >>> figure.savefig("alignment.png")
    """
    heads = _heads(weights)
    rows, row_labels = _shown("source", heads.any(axis=(0, 2)), source_labels, source_mask)
    columns, column_labels = _shown("target", heads.any(axis=(0, 1)), target_labels, target_mask)
    heads = heads[:, rows][:, :, columns]

    across = min(checks.count("column_count", column_count), len(heads))
    down = math.ceil(len(heads) / across)
    cell = min(_CELL_INCHES, _LARGEST_PANEL_INCHES / max(heads.shape[1:]))
    font = {"fontsize": _FONT_POINTS * cell / _CELL_INCHES, **_PLAIN_TEXT}
    row_letters, column_letters = (max(map(len, labels)) for labels in (row_labels, column_labels))
    upright = column_letters <= 2
    # Room for the cells, the labels beside them, and a head's title.
    width = cell * (len(columns) + 0.3 * row_letters) + 0.3
    height = cell * (len(rows) + (1 if upright else 0.3 * column_letters)) + 0.5

    pyplot = import_extra("matplotlib.pyplot", "plot")
    size = max(across * width, 2) + 1, max(down * height, 1.5) + 0.4
    figure = pyplot.figure(figsize=size, layout="compressed")
    panels = [figure.add_subplot(down, across, index + 1) for index in range(len(heads))]
    for index, (panel, head) in enumerate(zip(panels, heads, strict=True)):
        image = panel.imshow(head, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        panel.set_xticks(range(len(columns)), column_labels, rotation=0 if upright else 90, **font)
        panel.set_yticks(range(len(rows)), row_labels, **font)
        panel.tick_params(length=0)
        if len(heads) > 1:
            panel.set_title(f"head {index}", fontsize=_FONT_POINTS + 1)
    figure.colorbar(image, ax=panels, label="weight")
    if title is not None:
        figure.suptitle(title, **_PLAIN_TEXT)
    return figure


def _array(x: Any) -> np.ndarray:
    return ops.convert_to_numpy(x) if ops.is_tensor(x) else np.asarray(x)


def _heads(weights: Tensor) -> np.ndarray:
    """`[N,F,T]`."""
    if isinstance(weights, dict):
        raise ValueError(f"weights must be one layer's. Received a dict of {list(weights)}.")
    array = _array(weights).astype("float32")
    if not (array.ndim in (2, 3) or (array.ndim == 4 and len(array) == 1)) or not array.size:
        raise ValueError(
            "weights must be one example's, [N, F, T] or [F, T]: of a batch, pass weights[0]. "
            f"Received weights.shape={array.shape}."
        )
    if not ((array >= 0) & (array <= 1.01)).all():  # Half precision may round a weight up.
        raise ValueError(
            f"weights must be between 0 and 1. Received {array.min()} … {array.max()}."
        )
    return array.reshape(-1, *array.shape[-2:])


def _shown(
    side: str, in_use: Any, labels: Iterable[Any] | None, mask: Tensor | None
) -> tuple[np.ndarray, list[str]]:
    """The indices to draw along one axis, and their labels."""
    size = len(in_use)
    if mask is not None:
        in_use = _array(checks.boolean(f"{side}_mask", mask))
        checks.shape(f"{side}_mask", in_use, "length", (size,))
    shown = np.flatnonzero(in_use)
    if not len(shown):
        raise ValueError(f"There is nothing to draw: all {size} {side} tokens are padding.")
    labels = range(size) if labels is None else labels
    texts = [_text(label) for label in (_array(labels) if ops.is_tensor(labels) else labels)]
    if len(texts) == size:
        return shown, [texts[index] for index in shown]
    if len(texts) == len(shown):
        return shown, texts
    # Some real token has no weight at all. Unless the first has some, padding may come before it.
    if mask is None and shown[0] == 0 and shown[-1] < len(texts) < size:
        return np.arange(len(texts)), texts
    raise ValueError(
        f"{side}_labels must have a label for each of the {size} tokens, or for the {len(shown)} "
        f"that are not padding; {side}_mask can say which those are. Received {len(texts)}."
    )


def _text(label: Any) -> str:
    """One line, in which a newline or a tab is spelled out."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)
