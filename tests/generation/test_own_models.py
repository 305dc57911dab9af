"""Models of a user's own on `ka.Generative`. The captioner is the one in the docs."""

import re
import types
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import keras_attention as ka
from tests.decoding.toy import arrays
from tests.helpers import to_numpy
from tests.references.basics import dense, softmax
from tests.references.compare import assert_close, normal, randomize, weights_of
from tests.references.multi_head import CAUSAL, MultiHead
from tests.references.transformer import Block, Stack

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
RECIPE = re.search(r"```python\n(class Captioner.*?)```", PAGE, re.DOTALL)[1]
DEFINED = {"ka": ka, "keras": keras, "__name__": __name__}
exec(RECIPE, DEFINED)
Captioner = DEFINED["Captioner"]

FEATURES = [normal(4, 6), normal(2, 6)]
OPTIONS = {"max_new_tokens": 4, "stop_tokens": ()}


@pytest.fixture(scope="module")
def captioner():
    model = Captioner(11)
    model({"features": FEATURES[0][None], "tokens": np.ones((1, 1), "int32")})
    table = randomize(model).embedding.embeddings
    table.assign(table / 30)  # As small as the recipe's `input_scale` expects.
    return model


def assert_likeliest(model, tokens, scores, begun=((), ()), is_greedy=True):
    """Against NumPy, on each row alone."""
    causal = MultiHead(2, window=CAUSAL)
    stack = Stack(Block(causal, MultiHead(2)))
    for features, start, new, score in zip(FEATURES, begun, tokens, scores, strict=True):
        x = 30 * weights_of(model.embedding)["embeddings"][[1, *start, *new[:-1]]]
        logits = dense(weights_of(model.head), stack(weights_of(model.stack), x, features))
        table = np.log(softmax(logits))[len(start) :]
        assert not is_greedy or table.argmax(axis=1).tolist() == list(new)
        assert score == pytest.approx(table[np.arange(len(new)), new].sum(), abs=1e-4)


def test_the_recipe_is_short():
    assert len([line for line in RECIPE.splitlines() if line]) <= 25


def test_a_captioner_generates_and_streams_after_a_decoder_prompt(captioner):
    begun = [[5, 7], [9]]
    found = arrays(captioner.generate(FEATURES, decoder_prompt=begun, **OPTIONS))
    assert_likeliest(captioner, found.tokens, found.scores, begun)
    streamed = np.stack([*captioner.stream(FEATURES, decoder_prompt=begun, **OPTIONS)], axis=1)
    np.testing.assert_array_equal(streamed, found.tokens)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_a_captioner_is_served(captioner, tmp_path):
    import tensorflow as tf

    path = ka.export_saved_model(captioner, tmp_path, strategy=ka.decoding.Beam(2), **OPTIONS)
    served = tf.saved_model.load(path)
    features = np.stack([FEATURES[0], np.pad(FEATURES[1], [(0, 2), (0, 0)], constant_values=9)])
    found = served.signatures["generate"](features=features, lengths=np.int32([4, 2]))
    assert_likeliest(captioner, found["tokens"].numpy(), found["scores"].numpy(), is_greedy=False)
    assert list(served.signatures) == ["generate"]


def test_a_captioner_is_saved_with_its_arguments_and_its_defaults(captioner, tmp_path, monkeypatch):
    monkeypatch.setitem(captioner.generation_defaults, "max_new_tokens", 3)
    captioner.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Captioner": Captioner})
    assert loaded.generation_defaults == {"max_new_tokens": 3}
    assert_close(loaded.head.kernel, captioner.head.kernel)


class Brightness(ka.generation.Decoder):
    """Counts on from an image's mean. That is its context, and the count its cache."""

    prompt, vocabulary_size, start_token = ka.generation.Images(2, channel_count=1), 9, 0

    def start(self, prompt, decoder_prompt, capacity):
        mean = ops.cast(ops.mean(prompt.values, axis=(1, 2, 3)), "int32")
        return mean, ops.zeros_like(mean), decoder_prompt

    def step(self, context, cache, tokens):
        return 9 * ops.one_hot(context + cache, 9), cache + 1


def model_of(decoder, built=True):
    class Own(ka.Generative, keras.Model):
        def make_decoder(self):
            return decoder

    model = Own()
    model.built = built
    return model


IMAGES = np.float32([1, 5])[:, None, None, None] * np.ones((2, 2, 2, 1), "float32")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [ka.decoding.Beam(2), ka.decoding.Sample(0.1, seed=0)])
def test_every_beam_gets_the_context_of_its_image(strategy):
    found = model_of(Brightness()).generate(IMAGES, max_new_tokens=3, strategy=strategy)
    assert to_numpy(found.tokens).tolist() == [[1, 2, 3], [5, 6, 7]]


@pytest.mark.tensorflow
def test_images_are_served(tmp_path):
    import tensorflow as tf

    path = ka.export_saved_model(model_of(Brightness()), tmp_path, max_new_tokens=3)
    found = tf.saved_model.load(path).signatures["generate"](images=tf.constant(IMAGES))
    assert found["tokens"].numpy().tolist() == [[1, 2, 3], [5, 6, 7]]


class Summing(ka.generation.Decoder):
    """Favours the sum of the text. It changes its cache in place, and looks for its own padding."""

    prompt, vocabulary_size = ka.generation.Tokens(99, pad_token=1), 99

    def __init__(self, settings):
        self.added = settings.added

    def start(self, prompt, decoder_prompt, capacity):
        count = ops.sum(ops.cast(ops.not_equal(prompt.values, 1), "int32"), axis=1)
        return count, {"sum": ops.zeros_like(count)}, prompt

    def step(self, context, cache, tokens):
        cache["sum"] = cache["sum"] + tokens + self.added
        return ops.one_hot(cache["sum"] + context, 99), cache


def test_padding_adds_nothing_and_a_decoders_changed_attribute_is_seen():
    class Own(ka.Generative, keras.Model):
        def make_decoder(self):
            return Summing(self._settings)

    model = Own()
    model.built, model._settings = True, types.SimpleNamespace()
    for model._settings.added, expected in (10, [45, 17]), (20, [75, 27]):
        found = model.generate([[3, 4, 5], [6]], max_new_tokens=1, jit_compile=False)
        assert to_numpy(found.tokens)[:, 0].tolist() == expected


@pytest.mark.tensorflow
def test_a_prompt_and_its_answer_have_limits_of_their_own(tmp_path):
    import tensorflow as tf

    class Short(Brightness):
        prompt, max_length = ka.generation.Features(1), 3

        def start(self, prompt, *rest):
            return super().start(prompt._replace(values=prompt.values[..., None]), *rest)

    path = ka.export_saved_model(model_of(Short()), tmp_path, max_new_tokens=3, max_length=16)
    ask = tf.saved_model.load(path).signatures["generate"]
    assert ask(features=tf.ones((1, 16, 1)), lengths=[16])["tokens"].numpy().tolist() == [[1, 2, 3]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_length=16"):
        ask(features=tf.ones((1, 17, 1)), lengths=[17])


def test_a_decoder_has_the_special_tokens_of_its_model():
    model = model_of(Brightness())
    model.end_token, model.pad_token = 2, 8
    found = model.generate(IMAGES, max_new_tokens=3, jit_compile=False)
    assert to_numpy(found.tokens).tolist() == [[1, 2, 8], [5, 6, 7]]

    model = model_of(Summing(types.SimpleNamespace(added=0)))
    model.pad_token = None
    with pytest.raises(
        ValueError, match="pad_token=None, but its decoder's prompt has pad_token=1"
    ):
        model.generate([[5, 1]], max_new_tokens=1)


def test_mistakes_are_named():
    class Unstarted(Brightness):
        start_token = None

    class Unbatched(Brightness):
        def start(self, *arguments):
            return ops.ones((5, 3)), *super().start(*arguments)[1:]

    def changed(**methods):
        return model_of(type("Changed", (Brightness,), methods)())

    holding = Brightness()
    holding.table = ops.ones((3,))
    mistakes = {
        "holds the tensor table": (model_of(holding), IMAGES),
        "the batch on axis 0": (model_of(Unbatched()), IMAGES),
        "vocabulary_size.*12": (changed(vocabulary_size=12), IMAGES),
        "and otherwise prompt": (changed(start=lambda *_: (None, None, None)), IMAGES),
        r"the pair \(logits, cache\)": (changed(step=lambda *_: ops.ones((4, 9))), IMAGES),
        r"tensors at \['cache\[0\]'\]": (
            changed(step=lambda self, context, cache, tokens: (ops.ones((4, 9)), [cache])),
            IMAGES,
        ),
        "has no weights yet": (model_of(Brightness(), built=False), IMAGES),
        "must return a ka.generation.Decoder": (model_of(object()), IMAGES),
        "needs a start_token": (model_of(Unstarted()), IMAGES),
        r"images must have shape \[B, height, width, C\]": (model_of(Brightness()), IMAGES[:, :1]),
        "images must be floats": (model_of(Brightness()), IMAGES.astype("uint8")),
    }
    for message, (model, images) in mistakes.items():
        with pytest.raises(ValueError, match=message):
            model.generate(images, max_new_tokens=1, strategy=ka.decoding.Beam(2))
    with pytest.raises(TypeError, match="before keras.Model"):
        type("Backwards", (keras.Model, ka.Generative), {})
