"""The arguments of `generate` that a model keeps."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from keras_attention.decoding import Beam, Greedy, MinLength, Suppress

SIZES = {"model_size": 8, "head_count": 2, "layer_count": 1, "seed": 0}


def rows(found):
    return ops.convert_to_numpy(found.tokens).tolist()


@pytest.fixture(scope="module")
def shared_model():
    return ka.LanguageModel(11, **SIZES, pad_token=None, position=ka.positions.Learned(12))


@pytest.fixture
def model(shared_model):
    shared_model.generation_defaults, shared_model.end_token = {}, None
    return shared_model


def test_an_argument_replaces_its_own_default_only(model):
    beam, rule = Beam(2), MinLength(2)
    model.generation_defaults = {"strategy": beam, "rules": [rule], "stop_tokens": 3}

    def plan(**given):
        arguments = {"tokens": [[3]], "max_new_tokens": 4, "jit_compile": True}
        return model._new_call(arguments | given).plan[1:]

    assert plan() == (beam, (3,), 0, (), (rule,))
    greedy = Greedy()
    assert plan(strategy=greedy, stop_tokens=()) == (greedy, (), 0, (), (rule,))
    assert plan(rules=[]) == (beam, (3,), 0, (), ())


def test_defaults_are_checked_by_name_also_when_changed_in_place(model):
    with pytest.raises(ValueError, match="num_beams"):
        model.generation_defaults = {"num_beams": 4}
    with pytest.raises(ValueError, match="rules must list"):
        model.generation_defaults = {"rules": MinLength(2)}
    model.generation_defaults["top_k"] = 4
    with pytest.raises(ValueError, match="top_k"):
        model.generate([[3]], max_new_tokens=2)


def test_defaults_survive_a_keras_file(tmp_path):
    model = ka.Seq2SeqTransformer(7, 9, **SIZES)
    model.build()
    assert "generation_defaults" not in model.get_config()
    model.generation_defaults = {"strategy": Beam(2, 0.5), "decoder_prompt": np.array([[4, 5]])}
    model.generation_defaults |= {"rules": [Suppress([3])], "stop_sequences": [[4, 4]]}
    model.generation_defaults["stop_tokens"] = {5}
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").generation_defaults
    assert type(loaded) is dict
    assert repr(loaded.pop("strategy")) == "Beam(beam_size=2, length_penalty=0.5)"
    assert [rule.tokens for rule in loaded.pop("rules")] == [(3,)]
    assert loaded == {"decoder_prompt": [[4, 5]], "stop_sequences": ((4, 4),), "stop_tokens": (5,)}


def test_a_strategy_that_would_lose_its_arguments_is_not_saved(model):
    class Mine(Greedy):
        def __init__(self, bonus=0.0):
            self.bonus = bonus

    model.generation_defaults = {"strategy": Mine(2.0)}
    with pytest.raises(ValueError, match=r"Mine takes \['bonus'\]"):
        model.get_config()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defaults", "given", "count"),
    [
        ({"max_new_tokens": 4, "max_length": 5}, {}, 4),
        ({"max_length": 5}, {}, 2),
        ({"max_length": 5}, {"max_new_tokens": 6}, 6),
        ({"max_new_tokens": 4}, {"max_length": 8}, 5),
        ({"max_new_tokens": 100}, {}, 9),  # The model has 12 positions.
    ],
)
def test_the_length_may_come_from_the_defaults(model, defaults, given, count):
    model.generation_defaults = defaults
    assert model.generate([[3, 4, 5], [6]], **given).tokens.shape[1] == count
    assert len(list(model.stream([[3, 4, 5], [6]], **given))) == count


def test_a_missing_or_spent_length_is_refused(model):
    with pytest.raises(ValueError, match="Pass max_new_tokens, since"):
        model.generate([[3]])
    with pytest.raises(ValueError, match="max_length=2 leaves no room"):
        model.generate([[3, 4]], max_length=2)
    with pytest.raises(ValueError, match="Received both"):
        model.generate([[3]], max_length=4, max_new_tokens=2)


@pytest.mark.slow
def test_without_a_pad_token_rows_are_filled_with_the_end_token(model):
    model.end_token = (7, 5)
    only_five = [Suppress(set(range(11)) - {5})]
    assert rows(model.generate([[3]], max_new_tokens=3, rules=only_five)) == [[5, 7, 7]]


@pytest.mark.slow
@pytest.mark.parametrize("names", [("tokens", "padding_mask"), ("input_ids", "attention_mask")])
def test_a_dict_holds_the_prompts_and_their_mask(model, names):
    expected = rows(model.generate([[3, 4, 5], [6]], max_new_tokens=4))
    inputs = dict(zip(names, ([[3, 4, 5], [9, 9, 6]], [[1, 1, 1], [0, 0, 1]]), strict=True))
    assert rows(model.generate(inputs, max_new_tokens=4)) == expected
    assert [x[0] for x in rows(model.generate_candidates(inputs, max_new_tokens=4))] == expected
    assert np.stack(list(model.stream(inputs, max_new_tokens=4)), 1).tolist() == expected
    with pytest.raises(ValueError, match="document_ids"):
        model.generate(inputs | {"document_ids": inputs[names[0]]}, max_new_tokens=4)
    with pytest.raises(ValueError, match="Received both"):
        model.generate(inputs, padding_mask=inputs[names[1]], max_new_tokens=4)
