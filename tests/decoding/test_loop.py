import keras
import numpy as np
import pytest
from keras import ops

from keras_attention.backend.compilation import compile_function
from keras_attention.decoding import Beam, Greedy, Sample, generate, generate_candidates
from tests.decoding.toy import Chain, arrays, rows
from tests.helpers import to_numpy

CHAIN = Chain(7)
PAIRS = [(0, 1), (3, 3), (6, 2), (5, 4), (1, 0)]
STRATEGIES = [Greedy(), Beam(3, 0.7), Sample(0.9, 5, 0.9, repetition_penalty=1.3, seed=4)]


def greedy_reference(pair, count, stop_tokens):
    text = list(pair)
    while len(text) < count + 2 and (len(text) == 2 or text[-1] not in stop_tokens):
        text.append(int(CHAIN.log_probabilities(text).argmax()))
    return text[2:]


@pytest.mark.parametrize("stop_tokens", [(), (3,), (5, 1)])
def test_greedy_matches_the_reference(stop_tokens):
    result = arrays(
        generate(*CHAIN.arguments(PAIRS), max_new_tokens=6, stop_tokens=stop_tokens, pad_token=-1)
    )
    expected = [greedy_reference(pair, 6, stop_tokens) for pair in PAIRS]
    assert not stop_tokens or len(set(map(len, expected))) > 1
    assert result.tokens.tolist() == [row + [-1] * (6 - len(row)) for row in expected]
    assert result.lengths.tolist() == [len(row) for row in expected]
    scores = [CHAIN.score(pair, row) for pair, row in zip(PAIRS, expected, strict=True)]
    np.testing.assert_allclose(result.scores, scores, atol=1e-5)
    assert [field.dtype.name for field in result] == ["int32", "int32", "float32"]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_a_row_decodes_the_same_alone_and_in_a_batch(strategy):
    pairs = [(0, 1), (3, 3), (6, 2)]
    options = {"max_new_tokens": 5, "strategy": strategy, "stop_tokens": 3}
    alone = [rows(generate(*CHAIN.arguments([pair]), **options))[0] for pair in pairs]
    assert rows(generate(*CHAIN.arguments(pairs), **options)) == alone


@pytest.mark.slow
@pytest.mark.every_backend
@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_compiled_equals_eager(strategy):
    def run(before, start_tokens):
        state = CHAIN.state(before)
        options = {"max_new_tokens": 5, "strategy": strategy, "stop_tokens": 3}
        return generate_candidates(CHAIN.step, state, start_tokens, **options)

    arguments = [ops.convert_to_tensor(column) for column in np.array(PAIRS, "int32").T.copy()]
    compiled = compile_function(run, [], True)(*arguments)
    for found, expected in zip(arrays(compiled), arrays(run(*arguments)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize("strategy", STRATEGIES[1:], ids=repr)
def test_the_graph_has_one_loop_and_no_xla_op_at_any_batch_size(strategy):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec([None], "int32")])
    def run(tokens):
        state = CHAIN.state(tokens)
        return generate(CHAIN.step, state, tokens, max_new_tokens=4, strategy=strategy)

    graph = run.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for part in graph.library.function for node in part.node_def)]
    assert sum(node.op.endswith("While") for node in nodes) == 1
    assert not [node.op for node in nodes if node.op.startswith("Xla")]
    assert run([1, 2, 3]).tokens.shape == (3, 4)


def test_the_loop_ends_when_every_row_has():
    calls = []

    def step(tokens, state):
        calls.append(tokens)
        return ops.one_hot(tokens + 1, 9), state

    assert rows(generate(step, (), [2, 4], max_new_tokens=50, stop_tokens=5)) == [[3, 4, 5], [5]]
    assert len(calls) == 3


def test_half_precision_logits_are_scored_in_float32():
    def step(tokens, state):
        return ops.zeros((1, 3000), "float16"), state

    scores = generate(step, (), [0], max_new_tokens=3).scores
    np.testing.assert_allclose(to_numpy(scores), [-3 * np.log(3000)], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens must be an integer of at least 1"),
        ({"max_new_tokens": 2.0}, "max_new_tokens must be an integer"),
        ({"strategy": "greedy"}, "strategy must be an object"),
        ({"strategy": Greedy}, "strategy must be an object"),
        ({"stop_tokens": [-1]}, "stop_tokens must be an integer"),
        ({"stop_tokens": 7}, "stop_tokens must be below the vocabulary size, 7"),
        ({"start_tokens": [[1], [2]]}, r"start_tokens must be integers of shape \[B\]"),
        ({"start_tokens": [1.0, 2.0]}, "start_tokens must be integers"),
        ({"state": np.zeros((3, 2), "int32")}, "the batch, of 2, on axis 0"),
        ({"prompt": [[1, 2]]}, "prompt and prompt_mask must both be"),
        ({"prompt_mask": [[1], [1]]}, "prompt_mask needs a prompt"),
        ({"prompt": [[1], [2]], "prompt_mask": [[0], [-1e9]]}, "prompt_mask must hold only 0"),
        ({"step": lambda _, state: ops.zeros((2, 7))}, r"the pair \(logits, state\)"),
        ({"step": lambda _, state: (ops.zeros((2, 1, 7)), state)}, r"logits \[B, V\]"),
        ({"step": lambda _, state: (ops.zeros((2, 7)), ops.tile(state, 2))}, "keep the shapes"),
        ({"strategy": Sample(seed=[1, 2, 3])}, "one for each of the 2 rows"),
    ],
)
def test_a_mistake_is_named(change, message):
    arguments = {
        "step": lambda tokens, state: (ops.one_hot(tokens, 7), state),
        "state": np.zeros(2, "int32"),
        "start_tokens": [1, 2],
        "max_new_tokens": 2,
    }
    with pytest.raises(ValueError, match=message):
        generate(**arguments | change)


@pytest.mark.parametrize("strategy", [*STRATEGIES, Sample(seed=np.arange(2))], ids=repr)
def test_a_strategy_survives_serialization(strategy):
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(strategy))
    assert type(copy) is type(strategy)
    assert vars(copy) == vars(strategy)
