"""Short runs that are the same on one device and on several. Each gives a dict of arrays."""

import contextlib

import keras
import numpy as np

import keras_attention as ka
from tests.helpers import to_numpy

BATCH_SIZE, LENGTH, EPOCHS = 4, 7, 3
# The halves of a batch go to two replicas: unequal padding, then only padding, then none.
LENGTHS = [7, 6, 2, 1, 5, 3, 0, 0, 7, 7, 7, 7]
UNSCOPED = contextlib.nullcontext


def padded(seed, lengths=LENGTHS):
    tokens = np.random.default_rng(seed).integers(1, 11, (len(lengths), LENGTH))
    return (tokens * (np.arange(LENGTH) < np.array(lengths)[:, None])).astype("int32")


def language():
    """Grouped heads on the tiled path, a gate, tied embeddings and a regularizer."""
    attention = ka.MultiHeadAttention(
        4, 2, key_value_head_count=2, implementation="tiled", weight_regularizer="l2"
    )
    parts = {"attention": attention, "feed_forward": ka.FeedForward(8, 12, gated=True)}
    model = ka.LanguageModel(11, 8, 4, 1, tie_embeddings=True, seed=0, **parts)
    return model, None, (padded(0), padded(1))


def translator():
    """A dict of inputs, and a weight for each row."""
    inputs = {"encoder_tokens": padded(0)[::-1], "decoder_tokens": padded(1)}
    weights = np.linspace(0.5, 1.5, len(LENGTHS), dtype="float32")
    return ka.Seq2SeqTransformer(11, 11, 8, 2, 1, seed=0), None, (inputs, padded(2), weights)


def encoder():
    """A loss of the user's that divides by the weights; on TensorFlow, a last batch of one row."""
    lengths = LENGTHS + [4] * (keras.backend.backend() == "tensorflow")
    random = np.random.default_rng(0)
    states = random.normal(size=(len(lengths), LENGTH, 8)).astype("float32")
    weights = random.uniform(size=states.shape[:2]).astype("float32")
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    return ka.TokenEncoder(11, 8, 2, 1, seed=0), loss, (padded(0, lengths), states, weights)


CASES = {case.__name__: case for case in (language, translator, encoder)}


def train(name, scope=UNSCOPED, callbacks=(), validate=False, run_eagerly=False):
    with scope():
        model, loss, data = CASES[name]()
        # Not Adam, which would hide a gradient of the wrong size.
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss, run_eagerly=run_eagerly)
    history = model.fit(
        **dict(zip(("x", "y", "sample_weight"), data, strict=False)),
        validation_data=data if validate else None,
        batch_size=BATCH_SIZE,
        epochs=EPOCHS,
        shuffle=False,
        callbacks=list(callbacks),
        verbose=0,
    )
    found = {f"weight {i}": to_numpy(weight) for i, weight in enumerate(model.weights)}
    return model, found | {key: np.array(values) for key, values in history.history.items()}


class AlwaysDropping(keras.Model):
    """Each place where dropout acts, alone, and while predicting too."""

    def __init__(self):
        super().__init__()
        self.parts = {
            path: ka.MultiHeadAttention(
                2, 4, attention_dropout_probability=0.5, implementation=path, seed=0
            )
            for path in ("dense", "tiled")
        }
        self.parts["feed_forward"] = ka.FeedForward(8, dropout=0.5, seed=0)
        undropped = ka.MultiHeadAttention(2, 4)
        self.parts["block"] = ka.TransformerEncoderLayer(
            8, 2, dropout=0.5, attention=undropped, seed=0
        )
        self.parts["drop_path"] = ka.TransformerEncoder(8, 2, 8, drop_path=0.9, seed=0)

    def build(self, input_shape):
        for part in self.parts.values():
            part.build(input_shape)

    def call(self, x):
        return {name: part(x, training=True) for name, part in self.parts.items()}


def drop(scope):
    """The outputs for two batches of two rows, all four the same."""
    with scope():
        model = AlwaysDropping()
        model.build((None, LENGTH, 8))
    row = np.random.default_rng(0).normal(size=(1, LENGTH, 8)).astype("float32")
    return model.predict(np.repeat(row, 4, axis=0), batch_size=2, verbose=0)


def fused():
    """For cuDNN and for the dense path: how a step moves the weights. Also the kernel's shapes."""
    from tests.core.paths import cudnn_on_cpu

    cudnn_on_cpu.install()
    found = {}
    for device in ("gpu", "cpu"):
        attention = ka.MultiHeadAttention(4, 8, key_value_head_count=1)  # It cannot be halved.
        options = {"attention": attention, "dtype": "mixed_float16", "seed": 0}
        model = ka.Seq2SeqTransformer(11, 11, 32, 4, 1, **options)
        model.build()
        model.compile(keras.optimizers.SGD(1.0), auto_scale_loss=False)
        before = model.get_weights()
        with ka.tuned_for(device):
            inputs = {"encoder_tokens": padded(0)[4:8, ::-1], "decoder_tokens": padded(1)[:4]}
            model.fit(inputs, padded(2)[:4], shuffle=False, verbose=0)
            x = np.random.default_rng(0).normal(size=(3, LENGTH, 3, 8)).astype("float16")
            odd = ka.attend(x, x, x, mask=ka.masks.Padding(padded(0)[:3] > 0))  # Nor can these.
        found[f"odd {device}"] = to_numpy(odd)
        moves = (a - b for a, b in zip(model.get_weights(), before, strict=True))
        found[device] = np.concatenate([x.ravel() for x in moves])
    return found | {"shapes": np.array(sorted({shape for _, shape in cudnn_on_cpu.lowered}))}
