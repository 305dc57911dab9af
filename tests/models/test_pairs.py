"""Training a `SentenceEncoder` on anchors and positives, and on groups."""

from datetime import date
from uuid import UUID

import numpy as np
import pytest

import keras_attention as ka
from keras_attention.training.groups import with_whole_groups
from tests.helpers import to_numpy
from tests.references.basics import softmax
from tests.references.compare import randomize

RANDOM = np.random.default_rng(0)
SIDES = {
    x: RANDOM.integers(1, 20, (6, n)) for n, x in enumerate(("anchor", "positive", "negative"), 3)
}


def new_model(**options):
    model = ka.SentenceEncoder(ka.TokenEncoder(20, 8, 2, 1))
    model.build()
    randomize(model).compile("adam", **{"run_eagerly": True} | options)
    return model


def expected_loss(model, sides):
    anchors, *others = (to_numpy(model(x)).astype("float64") for x in sides.values())
    return -np.log(np.diag(softmax(20 * anchors @ np.concatenate(others).T, True))).mean()


@pytest.mark.parametrize("count", [2, 3])
def test_each_anchor_chooses_among_all_positives_and_negatives(count):
    model, sides = new_model(), dict([*SIDES.items()][:count])
    assert model.evaluate(sides, verbose=0)[0] == pytest.approx(
        expected_loss(model, sides), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.every_backend
def test_fit_learns_from_pairs():
    model = new_model(run_eagerly=False)
    before = expected_loss(model, SIDES)
    losses = model.fit(SIDES, epochs=3, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(before, rel=1e-4) and losses[2] < losses[0]


def batches_of(labels, **arguments):
    given = {"x": np.arange(len(labels)), "y": labels, **arguments}
    return with_whole_groups(given, lambda x: {"rows": x})


def rows_in(batches):
    return [batches[index][0]["rows"] for index in range(len(batches))]


def test_a_shuffle_keeps_each_group_together_and_loses_no_row():
    labels = np.concatenate([np.arange(500), np.arange(500), np.arange(100)])
    given = batches_of(labels, validation_split=0.2)
    first = rows_in(given["x"])
    given["x"].on_epoch_end()
    second, held = rows_in(given["x"]), rows_in(given["validation_data"])
    assert len(first) == len(second) and set(first[0]) != set(second[0])
    assert {len(x) for x in first + second + held} == {32}
    assert len(held_rows := set(np.concatenate(held))) == 220
    for batches in (first, second):
        assert set(np.concatenate(batches)) == {*range(1100)} - held_rows
        whole = [
            x
            for rows in batches + held
            for x in set(labels[rows])
            if set(np.flatnonzero(labels == x)) <= set(rows)
        ]
        assert set(whole) == set(labels)


@pytest.mark.parametrize("size", [2, 5, 17])
def test_whole_groups_are_held_out_and_a_row_that_fills_a_batch_has_no_partner(size):
    labels = np.repeat(np.arange(85, dtype="uint8"), size)
    given = batches_of(labels, validation_split=0.2)
    for name, groups in ("x", range(68)), ("validation_data", range(68, 85)):
        batches = (given[name][index] for index in range(len(given[name])))
        anchors = [x["rows"][(y[:, None] == y).sum(axis=1) > 1] for x, y in batches]
        assert set(labels[np.concatenate(anchors)]) == set(groups)
        assert size > 16 or len(np.concatenate(anchors)) == size * len(groups)


def test_the_metrics_of_a_split_are_those_of_evaluate():
    model, labels = new_model(), np.repeat(np.arange(16), 2)
    tokens = np.random.default_rng(1).integers(1, 20, (32, 3))
    names, options = [f"n{x}" for x in labels], {"batch_size": 8, "verbose": 0}
    history = model.fit(tokens, names, validation_split=0.5, **options).history
    found = [history[f"val_{name}"][0] for name in ("loss", "neighbour_accuracy")]
    assert found == pytest.approx(model.evaluate(tokens[16:], labels[16:], **options), rel=1e-5)
    history = model.fit(tokens[:4], labels[:4], validation_data=(SIDES, None), **options).history
    assert history["val_loss"][0] == pytest.approx(expected_loss(model, SIDES), rel=1e-4)


def test_the_last_held_out_batch_has_as_many_wrong_choices():
    """With one text for all, the loss is that of a guess among the other rows of a batch."""
    tokens, labels = np.ones((20, 3), "int32"), np.arange(20) // 2
    history = new_model().fit(tokens, labels, batch_size=8, validation_split=0.5, verbose=0).history
    assert history["val_loss"][0] == pytest.approx(np.log(7), rel=1e-4)


@pytest.mark.parametrize(("class_count", "size", "held_count"), [(2, 100, 40), (5, 200, 200)])
def test_each_held_out_text_is_scored_once(class_count, size, held_count):
    labels = np.repeat(np.arange(class_count), size)
    held = batches_of(labels, validation_split=0.2)["validation_data"]
    batches = (held[index] for index in range(len(held)))
    assert sum(np.sum((y[:, None] == y).sum(axis=1) > 1) for _, y in batches) == held_count


def test_any_names_may_label_groups():
    names = [UUID(int=1), date(2020, 1, 1), "a", 7]
    found = new_model()._labels_for_batching([x for x in names for _ in range(2)])
    np.testing.assert_array_equal(found[:, None] == found, np.kron(np.eye(4), np.ones((2, 2))))


def test_data_without_a_wrong_choice_is_refused():
    model, tokens = new_model(), SIDES["anchor"]
    calls = [
        lambda: model.fit({"anchor": tokens, "positive": tokens}, batch_size=1),
        lambda: model.fit({"anchor": tokens[:1], "positive": tokens[:1]}),
        lambda: model.fit(tokens, np.zeros(6, int)),
        lambda: model.fit(tokens, np.zeros(6, int), shuffle=False),
        lambda: model.fit(tokens, np.arange(6) // 2, batch_size=2, shuffle=False),
        lambda: model.fit(tokens, np.arange(6) // 3, batch_size=3),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="No batch holds a text that does not belong"):
            call()


def test_a_class_that_would_fill_a_batch_is_mixed_with_others():
    labels = np.repeat(np.arange(5), 200)
    given = batches_of(labels, validation_split=0.2)
    batches = rows_in(given["x"])
    assert np.bincount(labels[np.unique(rows_in(given["validation_data"]))]).tolist() == [40] * 5
    assert np.mean([len(set(labels[rows])) > 1 for rows in batches]) > 0.8


@pytest.mark.slow
@pytest.mark.every_backend
def test_fit_shuffles_by_groups():
    """With one text for all, the loss is that of a guess, and a text with no partner has none."""
    tokens, labels = np.ones((16, 3), "int32"), np.array([*"abcdefgh"] * 2)
    model = new_model(run_eagerly=False)
    history = model.fit(tokens, labels, batch_size=4, epochs=2, validation_split=0.25, verbose=0)
    np.testing.assert_allclose(
        history.history["loss"] + history.history["val_loss"], np.log(3), 1e-4
    )
    assert to_numpy(model.optimizer.iterations) == 6


def test_data_without_a_pair_is_refused():
    model, tokens, apart = new_model(), SIDES["anchor"], np.tile(np.arange(3), 2)

    def batches():
        yield tokens[:3], apart[:3]

    calls = [
        lambda: model.fit(tokens, np.arange(6), verbose=0),
        lambda: model.fit(tokens, apart, batch_size=3, shuffle=False, verbose=0),
        lambda: model.fit(batches(), verbose=0),
        lambda: model.fit(tokens, apart, validation_data=(tokens, np.arange(6)), verbose=0),
        lambda: model.evaluate(tokens, apart, batch_size=3, verbose=0),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="No batch holds two texts"):
            call()


def test_mistaken_pairs_are_named():
    model = new_model()
    with pytest.raises(ValueError, match='"anchor", "positive" and optionally'):
        model({"anchor": SIDES["anchor"], "negative": SIDES["negative"]})
    with pytest.raises(ValueError, match="Pairs take no labels"):
        model.evaluate(SIDES, np.arange(6), verbose=0)
    with pytest.raises(ValueError, match="Texts need labels"):
        model.evaluate(SIDES["anchor"], verbose=0)
    two = {name: SIDES[name] for name in ("anchor", "positive")}
    calls = {
        "equally many rows": lambda: model.fit(two | {"anchor": two["anchor"][:5]}),
        "tokenize texts first": lambda: model.fit({"anchor": ["a"], "positive": ["b"]}),
        "row 5 has none": lambda: model.fit(two["anchor"], np.array([*"aabbc", None])),
        "row 4 has none": lambda: model.fit(two["anchor"], [*"aabb", np.nan, np.nan]),
        "row 3 has none": lambda: model.fit(two["anchor"], (*"aaa", *[np.nan] * 3)),
        r"y.shape=\(6, 3\)": lambda: model.fit(two["anchor"], np.eye(3)[np.arange(6) // 2]),
        "holds out only one group": lambda: model.fit(
            two["anchor"], np.arange(6) // 2, validation_split=0.3
        ),
        "class_weight cannot": lambda: model.fit(two["anchor"], [*"bbaacc"], class_weight={0: 2}),
        "cannot weigh names or ids": lambda: model.fit(
            two["anchor"], np.arange(6) // 2 + 2**24, class_weight={2**24: 2}
        ),
        "row 2 has none": lambda: model.fit(two["anchor"], np.array([1, 1, 0.5] * 2, object)),
        "row 0 has none": lambda: model.fit(two["anchor"], np.array([np.nan, *"aabbc"], object)),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.jax
@pytest.mark.slow
@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_a_refusal_in_the_first_step_keeps_the_weights(method):
    model = new_model(run_eagerly=False)
    model.fit(SIDES, verbose=0)
    weights, loss = model.get_weights(), expected_loss(model, SIDES)
    with pytest.raises(ValueError, match="Pairs take no labels"):
        getattr(model, method)(SIDES, np.arange(6), verbose=0)
    np.testing.assert_equal(model.get_weights(), weights)
    assert model.fit(SIDES, verbose=0).history["loss"] == pytest.approx([loss], rel=1e-4)


def test_only_the_default_loss_numbers_the_labels():
    """Scores in a column of objects must not turn into their ranks."""
    scores = np.array([0.5, 0.1], object)
    assert new_model(loss="mse")._labels_for_batching(scores).tolist() == [0.5, 0.1]
