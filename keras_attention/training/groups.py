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
Batch = tuple[np.ndarray, np.ndarray]  # Its own rows, and those that only fill it.


def with_whole_groups(given: dict[str, Any], named: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments of `fit`, with arrays as batches. `named` makes a dense dict of `x`."""
    if not hasattr(given["y"], "__len__") or np.ndim(given["y"]) not in (1, 2):
        return given  # The loss names what is wrong.
    given, size = dict(given), given.get("batch_size") or _KERAS_BATCH_SIZE
    labels = _labels(given["y"])
    held = given.get("validation_data")
    if isinstance(held, tuple | list) and len(held) > 1 and held[1] is not None:
        _with_a_pair(_labels(held[1]), given.get("validation_batch_size") or size)
    if not given.get("shuffle", True):
        if all(len(np.unique(x)) == 1 for x in _with_a_pair(labels, size)):
            raise ValueError(NO_CHOICE)
        return given
    if size < 2 or len(np.unique(labels)) == len(labels):
        raise ValueError(NO_PAIRS)

    x = {name: on_host(x) for name, x in named(given.pop("x")).items() if x is not None}
    others = (given.pop(name, None) for name in ("y", "sample_weight"))
    data: Any = x, *(on_host(part) for part in others if part is not None)
    _row_count("x, y and sample_weight", data)
    if (share := given.get("validation_split")) and given.get("validation_data") is None:
        kept, held = _split(labels, share, size)
        held_size = given.pop("validation_batch_size", None) or size
        given["validation_data"] = Batches(_rows(data, held), _each_once(labels[held], held_size))
        data, labels, given["validation_split"] = _rows(data, kept), labels[kept], 0.0
    pieces = _pieces(labels, np.arange(len(labels)), size)
    if len(np.unique(labels)) == 1 or not any(1 < len(x) < size for x in pieces):
        raise ValueError(NO_CHOICE)
    return given | {"x": ShuffledGroups(data, labels, size), "batch_size": None}


def check_pairs(sides: dict[str, Any], batch_size: int | None) -> None:
    """For arrays of anchors and positives that are to be trained on."""
    row_count = _row_count(", ".join(sides), sides)
    if 1 in (batch_size, row_count) and sides.get("negative") is None:
        raise ValueError(NO_CHOICE)


def _row_count(names: str, data: Any) -> int:
    if len(counts := {x.shape[0] for x in keras.tree.flatten(data) if x is not None}) > 1:
        raise ValueError(f"{names} need equally many rows. Received {sorted(counts)}.")
    return max(counts, default=0)


def _with_a_pair(labels: np.ndarray, size: int) -> list[np.ndarray]:
    """The labels of each batch that holds a pair, if the rows are taken in order."""
    batches = np.split(labels, range(size, len(labels), size))
    if not (found := [x for x in batches if len(np.unique(x)) < len(x)]):
        raise ValueError(NO_PAIRS)
    return found


def _split(labels: np.ndarray, share: float, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and the rest. Only a group that would dominate those is in both."""
    pieces = _mixed(labels, batch_size, whole=int(len(labels) * share / 4))
    count = np.searchsorted(np.cumsum([*map(len, pieces)]), len(labels) * (1 - share), "right")
    if not 0 < count < len(pieces):
        raise ValueError(f"validation_split={share} leaves no group on one of its sides.")
    if len(np.unique(labels[held := np.concatenate(pieces[count:])])) == 1:
        raise ValueError(
            f"validation_split={share} holds out only one group, so no choice could be wrong. "
            "Hold out more."
        )
    return np.concatenate(pieces[:count]), held


def _labels(y: Any) -> np.ndarray:
    if (y := on_host(y)).shape[1:] not in ((), (1,)):
        raise ValueError(f"y must be one group label for each text. Received y.shape={y.shape}.")
    return y.reshape(-1)


class Batches(keras.utils.PyDataset):
    def __init__(self, data: Data, batches: list[Batch]) -> None:
        super().__init__()
        self._data, self._batches = data, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Data:
        """A filler from another group gets a label of its own, and so is only a wrong choice."""
        own, fillers = self._batches[index]
        x, y, *weights = _rows(self._data, np.concatenate([own, fillers]))
        labels = _labels(y).astype(np.result_type(y, "int32"))
        unused = labels.min() - 1 - np.arange(len(labels), dtype=labels.dtype)
        return x, np.where(np.isin(labels, labels[: len(own)]), labels, unused), *weights


class ShuffledGroups(Batches):
    """Groups change places only with others of their size, so each epoch has as many batches."""

    def __init__(self, data: Data, labels: np.ndarray, batch_size: int) -> None:
        self._labels, self._batch_size = labels, batch_size
        pieces = self._shuffled()
        self._ranks = np.argsort(np.argsort([*map(len, pieces)]))
        super().__init__(data, _packed(pieces, labels, batch_size))

    def _shuffled(self) -> list[np.ndarray]:
        # Keras's own shuffle draws from this generator too, which `set_random_seed` seeds.
        permuted = np.random.permutation
        pieces = _pieces(self._labels, permuted(len(self._labels)), self._batch_size)
        return [pieces[index] for index in permuted(len(pieces))]

    def on_epoch_end(self) -> None:
        pieces = sorted(self._shuffled(), key=len)
        pieces = [pieces[rank] for rank in self._ranks]
        self._batches = _packed(pieces, self._labels, self._batch_size)


class AfterTraining(keras.callbacks.Callback):
    """Calls `check` while the metrics are still those of an epoch's training steps."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def on_test_begin(self, logs: Any = None) -> None:
        self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check()


def _pieces(
    labels: np.ndarray, order: np.ndarray, batch_size: int, whole: int = 0
) -> list[np.ndarray]:
    """The rows of each group. One of over half a batch and `whole` rows is cut, to meet others."""
    most = max(batch_size // 2, whole)
    rows = order[np.argsort(labels[order], kind="stable")]
    starts = np.unique(labels[rows], return_index=True)[1]
    pieces = []
    for start, end in itertools.pairwise([*starts, len(rows)]):
        count = (end - start) // max(batch_size // 4, 2) if end - start > most else 1
        pieces += np.array_split(rows[start:end], count) if count > 1 else [rows[start:end]]
    return pieces


def _mixed(labels: np.ndarray, batch_size: int, whole: int = 0) -> list[np.ndarray]:
    """The pieces in the order of their rows, but with those of a large group spread evenly."""
    pieces = sorted(_pieces(labels, np.arange(len(labels)), batch_size, whole), key=min)
    owners = [labels[x[0]] for x in pieces]
    counts = Counter(owners)
    kinds = [x if counts[x] > 1 else None for x in owners]  # The whole groups count as one kind.
    counts = Counter(kinds)
    seen: dict[Any, Iterator[int]] = defaultdict(itertools.count)
    shares = [(next(seen[x]) + 0.5) / counts[x] for x in kinds]
    return [pieces[index] for index in np.argsort(shares, kind="stable")]


def _packed(pieces: list[np.ndarray], labels: np.ndarray, batch_size: int) -> list[Batch]:
    """Batches of one size, as XLA and sharding want. Rows of the next batches fill any gap."""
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
        later = (batches[(index + i) % len(batches)] for i in range(1, min(len(batches), 5)))
        own = np.concatenate(batch)
        others = np.concatenate([own[:0], *itertools.chain(*later)])
        # A row of one of the batch's own groups comes last, since it would count a second time.
        others = others[np.argsort(np.isin(labels[others], labels[own]), kind="stable")]
        filled.append((own, others[: max(batch_size - len(own), 0)]))
    return filled


def _each_once(labels: np.ndarray, batch_size: int) -> list[Batch]:
    """Batches to score. One stays short if only rows of its own groups could fill it."""
    batches = _packed(_mixed(labels, batch_size), labels, batch_size)
    return [(own, x[~np.isin(labels[x], labels[own])]) for own, x in batches]


def _rows(data: Data, rows: np.ndarray) -> Data:
    return keras.tree.map_structure(lambda x: x[rows], data)
