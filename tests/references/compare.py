"""Compare a Keras layer with a reference, in values and gradients."""

import keras
import numpy as np

from tests.helpers import gradients, to_numpy

# The documented attributes that hold a variable, a sublayer or a list of sublayers.
PARTS = """
    kernel bias gamma beta scale weight v embeddings score position single_head_attention
    query_projection key_projection value_projection output_projection query_norm key_norm
    hidden_projection gate_projection attention attention_norm cross_attention cross_attention_norm
    attention_output_norm cross_attention_output_norm feed_forward_output_norm relative_position
    feed_forward feed_forward_norm blocks input_norm final_norm encoder decoder sink queries
    embedding token_type_embedding encoder_embedding decoder_embedding norm
    scale_projection shift_projection position_query_projection position_key_projection
""".split()  # noqa: SIM905


def normal(*shape, seed=0):
    """Seeded float32 noise, different for each shape."""
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def coin_flips(*shape, seed=0):
    return normal(*shape, seed=seed) > -0.5


def assert_close(actual, expected, tolerance=1e-5):
    """Same shape, same values; NaN equals nothing."""
    actual, expected = (x if isinstance(x, np.ndarray) else to_numpy(x) for x in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def randomize(layer, seed=0):
    """Give a built layer weights large enough that attention is far from uniform."""
    for index, variable in enumerate(layer.trainable_weights):
        noise = normal(*variable.shape, seed=1000 * seed + index + 3)
        if variable.name in ("gamma", "scale"):
            variable.assign(1 + 0.2 * noise)
        else:
            variable.assign(noise * (noise.shape[0] ** -0.5 if noise.ndim > 1 else 0.3))
    return layer


def variables_of(layer):
    """A layer's variables, as nested dicts keyed by attribute name."""
    found = {}
    for name in PARTS:
        part = getattr(layer, name, None)
        if isinstance(part, keras.Variable):
            found[name] = part
        elif isinstance(part, keras.Layer):
            found[name] = variables_of(part)
        elif name == "blocks" and part is not None:
            found[name] = [variables_of(block) for block in part]
    return found


def weights_of(layer):
    return keras.tree.map_structure(lambda v: to_numpy(v).astype("float64"), variables_of(layer))


def each_document(function, size, real, document_ids=None):
    """[B, T, size], with `function(row, columns)` at the real columns of each document."""
    document_ids = np.zeros(real.shape, int) if document_ids is None else document_ids
    result = np.zeros((*real.shape, size))
    for row, ids in enumerate(document_ids):
        for document in set(ids[real[row]]):
            columns = np.flatnonzero(real[row] & (ids == document))
            result[row, columns] = function(row, columns)
    return result


def assert_matches(layer, reference, *arguments, call=None, real=..., differentiate=True):
    """Check `call(*arguments)` against `reference(w, *arguments)` at the outputs `real`.

    The layer gets random weights. Each gradient, of an argument or a weight, is checked along a
    random direction against the reference's central difference.
    """
    call = call or layer
    if not layer.built:
        call(*arguments)
    randomize(layer)
    nest, variables = variables_of(layer), layer.trainable_weights
    assert {id(v) for v in keras.tree.flatten(nest)} == {id(v) for v in variables}
    point = [np.asarray(x, "float64") for x in (*arguments, *map(to_numpy, variables))]

    def expected(point):
        values = dict(zip(map(id, variables), point[len(arguments) :], strict=True))
        w = keras.tree.map_structure(lambda v: values[id(v)], nest)
        return reference(w, *point[: len(arguments)])

    output = to_numpy(call(*arguments))
    assert_close(output[real], expected(point)[real])
    if not differentiate:
        return

    upstream = np.zeros_like(output)
    upstream[real] = normal(*output.shape, seed=1)[real]
    found = gradients(
        lambda *inputs: keras.ops.sum(keras.ops.multiply(call(*inputs), upstream)),
        arguments,
        variables,
    )
    names = [f"argument {i}" for i in range(len(arguments))] + [v.path for v in variables]
    for index, (name, gradient) in enumerate(zip(names, found, strict=True)):
        direction, step = normal(*gradient.shape, seed=2).astype("float64"), 1e-7
        above, below = (
            expected(
                [x + sign * step * direction if i == index else x for i, x in enumerate(point)]
            )
            for sign in (1, -1)
        )
        slope = ((above - below) * upstream).sum() / (2 * step)
        error = abs((gradient * direction).sum() - slope)
        assert error < 2e-5 * (1 + np.linalg.norm(gradient)), (
            f"{name}: off by {error:.1e} of {slope:.1e}"
        )
