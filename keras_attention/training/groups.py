"""Batching texts that have group labels, so that those which belong together meet."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_attention.generation.rows import on_host

NO_PAIRS = (
    "No batch holds two texts with the same label, so there is nothing to learn or to measure. "
    'Keep each group in one batch, or pass {"anchor": …, "positive": …} without labels.'
)
NO_CHOICE = (
    "No batch holds a text that does not belong with the others, so there is nothing to learn. "
    "Use a larger batch_size: accumulating gradients adds no wrong choices."
)
_KERAS_BATCH_SIZE = 32
Data = tuple[Any, ...]  # x, y, and perhaps sample_weight


def with_whole_groups(given: dict[str, Any], named: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments of `fit`, with arrays as batches. `named` makes a dense dict of `x`."""
    if not hasattr(given["y"], "__len__") or np.ndim(given["y"]) not in (1, 2):
        return given  # The loss names what is wrong.
    given, size = dict(given), given.get("batch_size") or _KERAS_BATCH_SIZE
    labels = _labels(given["y"])
    if isinstance(held := given.get("validation_data"), tuple | list) and len(held) > 1:
        _check_in_order(_labels(held[1]), given.get("validation_batch_size") or size)
    if not given.get("shuffle", True):
        _check_in_order(labels, size)
        return given
    if size < 2 or len(np.unique(labels)) == len(labels):
        raise ValueError(NO_PAIRS)

    x = {name: on_host(x) for name, x in named(given.pop("x")).items() if x is not None}
    others = (given.pop(name, None) for name in ("y", "sample_weight"))
    data: Any = x, *(on_host(part) for part in others if part is not None)
    _check_row_counts("x, y and sample_weight", data)
    if (share := given.get("validation_split")) and given.get("validation_data") is None:
        pieces = _mixed(labels, size)
        count = np.searchsorted(np.cumsum([*map(len, pieces)]), len(labels) * (1 - share), "right")
        if not 0 < count < len(pieces):
            raise ValueError(f"validation_split={share} leaves no group on one of its sides.")
        kept, held_size = np.concatenate(pieces[:count]), given.pop("validation_batch_size", None)
        given["validation_data"] = Batches(data, _packed(pieces[count:], held_size or size))
        data, labels, given["validation_split"] = _rows(data, kept), labels[kept], 0.0
    if size < 3 or len(np.unique(labels)) == 1:
        raise ValueError(NO_CHOICE)
    return given | {"x": ShuffledGroups(data, labels, size), "batch_size": None}


def check_pairs(sides: dict[str, Any], batch_size: int | None) -> None:
    """For arrays of anchors and positives that are to be trained on."""
    _check_row_counts(", ".join(sides), sides)
    if batch_size == 1 and sides.get("negative") is None:
        raise ValueError(NO_CHOICE)


def _check_row_counts(names: str, data: Any) -> None:
    if len(counts := {x.shape[0] for x in keras.tree.flatten(data) if x is not None}) > 1:
        raise ValueError(f"{names} need equally many rows. Received {sorted(counts)}.")


def _check_in_order(labels: np.ndarray, size: int) -> None:
    if all(len(np.unique(x)) == len(x) for x in np.split(labels, range(size, len(labels), size))):
        raise ValueError(NO_PAIRS)


def _labels(y: Any) -> np.ndarray:
    return on_host(y).reshape(len(y), -1)[:, 0]


class Batches(keras.utils.PyDataset):
    def __init__(self, data: Data, batches: list[np.ndarray]) -> None:
        super().__init__()
        self._data, self._batches = data, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Data:
        return _rows(self._data, self._batches[index])


class ShuffledGroups(Batches):
    """Groups change places only with others of their size, so each epoch has as many batches."""

    def __init__(self, data: Data, labels: np.ndarray, batch_size: int) -> None:
        self._labels, self._batch_size = labels, batch_size
        pieces = self._shuffled()
        self._ranks = np.argsort(np.argsort([*map(len, pieces)]))
        super().__init__(data, _packed(pieces, batch_size))

    def _shuffled(self) -> list[np.ndarray]:
        # Keras's own shuffle draws from this generator too, which `set_random_seed` seeds.
        permuted = np.random.permutation
        pieces = _pieces(self._labels, permuted(len(self._labels)), self._batch_size)
        return [pieces[index] for index in permuted(len(pieces))]

    def on_epoch_end(self) -> None:
        pieces = sorted(self._shuffled(), key=len)
        self._batches = _packed([pieces[rank] for rank in self._ranks], self._batch_size)


class AfterTraining(keras.callbacks.Callback):
    """Calls `check` while the metrics are still those of an epoch's training steps."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def on_test_begin(self, logs: Any = None) -> None:
        self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check()


def _pieces(labels: np.ndarray, order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """The rows of each group. One of over half a batch is cut up, or it would meet no other."""
    rows = order[np.argsort(labels[order], kind="stable")]
    starts = np.unique(labels[rows], return_index=True)[1]
    pieces = []
    for start, end in itertools.pairwise([*starts, len(rows)]):
        count = (end - start) // max(batch_size // 4, 2) if end - start > batch_size // 2 else 1
        pieces += np.array_split(rows[start:end], count) if count > 1 else [rows[start:end]]
    return pieces


def _mixed(labels: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """The pieces in the order of their rows, but with those of a large group spread evenly."""
    pieces = sorted(_pieces(labels, np.arange(len(labels)), batch_size), key=min)
    owners = [labels[x[0]] for x in pieces]
    counts = Counter(owners)
    kinds = [x if counts[x] > 1 else None for x in owners]  # The whole groups count as one kind.
    counts = Counter(kinds)
    seen: dict[Any, Iterator[int]] = defaultdict(itertools.count)
    shares = [(next(seen[x]) + 0.5) / counts[x] for x in kinds]
    return [pieces[index] for index in np.argsort(shares, kind="stable")]


def _packed(pieces: list[np.ndarray], batch_size: int) -> list[np.ndarray]:
    """Batches of one size, as XLA and sharding want.

    Rows of the next batches fill any gap, one of each group if they suffice: more wrong choices.
    """
    batches: list[list[np.ndarray]] = []
    room = 0
    for piece in pieces:
        if len(piece) > room:
            batches.append([])
            room = batch_size
        batches[-1].append(piece)
        room -= len(piece)
    filled = []
    for index, batch in enumerate(batches):
        others = [
            x for i in range(1, min(len(batches), 5)) for x in batches[(index + i) % len(batches)]
        ]
        rows = np.concatenate([*batch, *(x[:1] for x in others), *(x[1:] for x in others)])
        filled.append(rows[: max(batch_size, sum(map(len, batch)))])
    return filled


def _rows(data: Data, rows: np.ndarray) -> Data:
    return keras.tree.map_structure(lambda x: x[rows], data)
