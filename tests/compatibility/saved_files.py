"""The models whose saved files every later version must load.

`python -m tests.compatibility.saved_files` makes the missing files and never replaces one. Run it
on the oldest Keras that setup.py allows, since Keras reads older files but not newer ones. Never
edit a case that has a file: add another.

files/NAME.zip holds model.keras, model.weights.h5, and arrays.npz with the inputs and the output.
They are zipped because HDF5 is mostly air at this size.
"""

import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras.layers import RMSNormalization

import keras_attention as ka
from keras_attention import positions
from keras_attention.decoding.checkpoint_rules import (
    Renormalize,
    SuppressAfterForced,
    SuppressSequences,
)
from keras_attention.decoding.unsupported import Unsupported
from tests.helpers import to_numpy

FILES = Path(__file__).with_name("files")
V, D = 11, 8
FIRST = np.array([[3, 4, 5, 6, 7], [8, 9, 10, 0, 0]], "int32")
SECOND = np.array([[0, 0, 2, 3, 9, 1], [7, 6, 5, 4, 3, 2]], "int32")


def wired(layer, *sequences):
    """A functional model that calls `layer` on the embeddings of the inputs of these indices."""
    inputs = [keras.Input((None,), dtype="int32") for _ in range(max(sequences) + 1)]
    embedding = keras.layers.Embedding(V, D, mask_zero=True)
    embedded = [embedding(tokens) for tokens in inputs]
    output = layer(*(embedded[index] for index in sequences))
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], output)


def pooling(layer):
    def pool(first, second):
        return layer(keras.layers.GlobalAveragePooling1D()(first), second, second)

    return wired(pool, 0, 1)


def placed(position):
    return wired(ka.MultiHeadAttention(2, 8, position=position), 0)


def built(model):
    model.build()
    return model


def modern():
    attention = ka.MultiHeadAttention(
        4, 4, key_value_head_count=2, use_bias=False, query_key_norm=RMSNormalization()
    )
    feed_forward = ka.FeedForward(D, 12, activation="silu", gated=True, use_bias=False)
    parts = {"attention": attention, "feed_forward": feed_forward, "norm": RMSNormalization()}
    options = {"position": positions.Rotary(50.0), "norm_first": True, "tie_embeddings": True}
    return built(ka.LanguageModel(V, D, 4, 1, end_token=(1, 2), **parts, **options))


def language():
    return built(ka.LanguageModel(V, D, 2, 1, dropout=0.1, logit_scale=0.5, seed=0))


def layered():
    local = ka.MultiHeadAttention(
        2, 4, pattern=ka.masks.Window(1, 1), position=positions.Rotary(), use_output_bias=False
    )
    options = {"norm_outputs": True, "first_attention_norm": False, "input_dropout": 0.1}
    return built(
        ka.TokenEncoder(V, D, 2, 3, attention=[local, ka.MultiHeadAttention(2, 4)], **options)
    )


def two_schemes():
    attention = ka.MultiHeadAttention(2, 4, position=positions.RelativeBuckets(8, 7))
    return built(ka.TokenEncoder(V, D, 2, 2, attention=attention, position=positions.Learned(6)))


def conditioned():
    options = {"norm": ka.AdaptiveNorm(), "norm_outputs": ka.LayerScale(), "drop_path": 0.1}
    stack = ka.TransformerEncoder(D, 2, 2, **options)
    return wired(lambda x, y: stack(x, condition=keras.layers.Dense(3)(y[:, -1])), 0, 1)


def embedded():
    model, tokens = ka.TokenEncoder(V, D, 2, 1), keras.Input((None,), dtype="int32")
    return keras.Model(tokens, model({"embeddings": model.embed(tokens)}))


def relative_vectors():
    def attention(**options):
        scheme = positions.RelativeVectors(5, terms=("query", "key"), **options)
        return ka.MultiHeadAttention(2, 4, position=scheme)

    own = attention(bucket_count=8, projections="own", norm=RMSNormalization())
    return ka.TokenEncoder(
        V, D, 2, 3, attention=[attention(), own, attention(projections="shared")]
    )


def task(kind, *sizes, **options):
    model = built(kind(ka.TokenEncoder(V, D, 2, 1), *sizes, **options))
    model.compile("sgd")  # So that the file names the task's loss and metric.
    return model


def with_defaults():
    model, decoding = built(ka.Seq2SeqTransformer(V, V, D, 2, 1)), ka.decoding
    model.generation_defaults = {
        "max_length": 8,
        "strategy": decoding.Beam(2, finished="set_aside", early_stopping=True),
        "rules": [
            decoding.RepetitionPenalty(1.5),
            decoding.MinLength(6, counts_prompt=True),
            decoding.Force(2, -1),
            SuppressSequences([[4, 5]]),
            SuppressAfterForced([6]),
            Renormalize(),
        ],
        "decoder_prompt": [[decoding.OneOf([7, 8]), 9]],
        "stop_sequences": Unsupported({"stop_strings": ["."]}),
    }
    return model


def set_later():
    model = built(ka.Classifier(modern(), 3, pooling="last", ignore_token=7))
    model.class_names = ["a", "b", "c"]
    model.backbone.decoder.blocks[0].attention.pattern = ka.masks.Window(1, 0)
    return model


def shake(weights):
    """Large weights, so that each one shows in the output."""
    random = np.random.default_rng(0)
    for weight in weights:
        weight.assign(0.5 * random.normal(size=weight.shape) + (weight.name in ("gamma", "scale")))


def with_lora(model):
    ka.enable_lora(model, rank=2, alpha=4.0, projections=["query", "output"])
    shake(model.trainable_weights)


def with_feed_forward_lora(model):
    ka.enable_lora(model, rank=2, projections=["feed_forward"])
    shake(model.trainable_weights)


def with_int8_and_lora(model):
    model.quantize("int8")
    with_lora(model)


def with_accumulation(model):
    model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    model.train_on_batch(FIRST, FIRST)


def with_optimizer(model):
    model.compile(keras.optimizers.Adam(1e-3))
    model.train_on_batch(FIRST, FIRST)


CASES = {
    "multi_head": lambda: wired(
        ka.MultiHeadAttention(
            2, 3, query_activation="tanh", output_size=5, score=ka.scores.Dot(0.5, 3.0)
        ),
        *(0, 1),
    ),
    "additive": lambda: wired(ka.MultiHeadAttention(2, 3, score=ka.scores.Additive()), 0),
    "patterns": lambda: wired(
        ka.MultiHeadAttention(
            2, 3, pattern=(ka.masks.Causal() & ka.masks.Window(2, 2)) | ka.masks.Window(0, 1)
        ),
        0,
    ),
    "soft_dot": lambda: pooling(ka.DotProductSoftAttention(D, scale_factor=2.0)),
    "soft_general": lambda: pooling(ka.GeneralizedDotProductSoftAttention(D, D, use_bias=True)),
    "soft_concat": lambda: pooling(ka.ConcatSoftAttention(D, D, 1, True, 5)),
    "soft_multi_headed": lambda: pooling(
        ka.MultiHeadedAttention(
            D, D, D, 2, ka.ConcatSoftAttention(3, 4, hidden_size=5), use_value_bias=True
        )
    ),
    "attention_decoder": lambda: wired(
        ka.AttentionDecoder(keras.layers.LSTMCell(3), ka.GeneralizedDotProductSoftAttention(3, D)),
        *(0, 1),
    ),
    "positional_encoding": lambda: wired(ka.TransformerPositionalEncoding(D), 0),
    "dot_product": lambda: wired(ka.TransformerDotProductAttention(D), 0, 1, 1),
    "transformer_multihead": lambda: wired(ka.TransformerMultiheadAttention(D, 2), 0, 1, 1),
    "feed_forward": lambda: wired(ka.FeedForward(D, 5, activation="gelu", gated=True), 0),
    "encoder_layer": lambda: wired(ka.TransformerEncoderLayer(D, 2, norm_first=True), 0),
    "decoder_layer": lambda: wired(ka.TransformerDecoderLayer(D, 2, 3, 5), 0, 1),
    "encoder": lambda: wired(
        ka.TransformerEncoder(D, 2, 2, position=positions.RelativeBuckets(8, 7)), 0
    ),
    "decoder": lambda: wired(ka.TransformerDecoder(D, 2, 1, final_norm=True), 0, 1),
    "sinusoidal": lambda: placed(positions.Sinusoidal(50.0)),
    "learned": lambda: placed(positions.Learned(6)),
    "alibi": lambda: placed(positions.Alibi()),
    "rotary_linear": lambda: placed(
        positions.Rotary(50.0, "interleaved", 0.5, positions.LinearScaling(2.0))
    ),
    "rotary_llama3": lambda: placed(
        positions.Rotary(50.0, scaling=positions.Llama3Scaling(4.0, original_length=32))
    ),
    "rotary_yarn": lambda: placed(positions.Rotary(50.0, scaling=positions.YarnScaling(4.0, 32))),
    "token_encoder": lambda: built(
        ka.TokenEncoder(
            V, D, 2, 1, token_type_count=2, position=positions.Learned(6), input_norm=True
        )
    ),
    "language_model": modern,
    "seq2seq": lambda: built(ka.Seq2SeqTransformer(V, V, D, 2, 1, share_embeddings=True)),
    "compiled": language,
    "lora": language,
    "int8": language,
    "int8_tied": modern,
    "layered": layered,
    "two_schemes": two_schemes,
    "drop_in": lambda: wired(ka.drop_in.MultiHeadAttention(2, 3, value_dim=5), 0, 1),
    "drop_in_grouped": lambda: wired(ka.drop_in.GroupQueryAttention(3, 4, 2), 0, 1),
    "classifier": lambda: task(
        ka.Classifier,
        2,
        class_names=["sí", "no"],
        hidden=keras.layers.Dense(5, "tanh"),
        norm=RMSNormalization(),
    ),
    "token_classifier": lambda: task(ka.TokenClassifier, 3),
    "span_extractor": lambda: task(ka.SpanExtractor),
    "sentence_encoder": lambda: task(ka.SentenceEncoder, pooling="max"),
    "lora_feed_forward": lambda: built(ka.Classifier(modern(), 3, pooling="last")),
    "attention_pooling": lambda: wired(
        lambda x: ka.AttentionPooling(2, 3, 2, output_size=5)(x)[:, 1], 0
    ),
    "grid": lambda: wired(
        ka.MultiHeadAttention(
            2,
            4,
            sink=True,
            position=positions.RelativeGrid((2, 3)),
            pattern=ka.masks.Neighbourhood((2, 3), (0, 1)) | ka.masks.Blocks(2) | ka.masks.First(1),
        ),
        0,
    ),
    "image_encoder": lambda: built(ka.ImageEncoder((2, 4), 2, D, 2, 1, layer_scale=0.5)),
    "image_classifier": lambda: built(
        ka.Classifier(
            ka.ImageEncoder(2, 2, D, 2, 1, position=positions.Rotary(axis_count=2)),
            3,
            pooling="first_and_mean",
        )
    ),
    "speech_to_text": lambda: built(ka.SpeechToText(3, V, D, 2, 1, max_length=6)),
    "generation_defaults": with_defaults,
    "set_later": set_later,
    "embedding_size": lambda: task(ka.SentenceEncoder, embedding_size=5),
    "lora_apart": language,
    "int8_lora_apart": language,
    "accumulating": language,
    "input_scale": lambda: wired(ka.TransformerEncoder(D, 2, 1, input_scale=3.0), 0),
    "token_crossentropy": language,
    "conditioned": conditioned,
    "condition_size": lambda: ka.LanguageModel(
        V, D, 2, 1, norm=ka.AdaptiveNorm(), condition_size=3
    ),
    "embedded": embedded,
    "relative_vectors": relative_vectors,
    "masked_language_model": lambda: task(ka.MaskedLanguageModel),
}
# What is done to a model once it has its weights.
CHANGES = {
    "compiled": with_optimizer,
    "lora": with_lora,
    "lora_apart": with_lora,
    "int8_lora_apart": with_int8_and_lora,
    "accumulating": with_accumulation,
    "token_crossentropy": lambda model: model.compile("sgd", ka.losses.TokenCrossentropy(0.1)),
    "lora_feed_forward": with_feed_forward_lora,
    "int8": lambda model: model.quantize("int8"),
    "int8_tied": lambda model: model.quantize("int8"),
}


def make(name):
    model = CASES[name]()
    assert model.built  # Asking makes the weights of one of our models.
    shake(model.weights)
    if name in CHANGES:
        CHANGES[name](model)
    return model


def run(model, first, second):
    """The output, but for padding, whose values are not promised."""
    waves = np.sin(second[..., None] * np.arange(1, 4)).astype("float32")
    if isinstance(getattr(model, "backbone", model), ka.ImageEncoder):
        return to_numpy(model(np.stack([waves, -waves], axis=1)))
    if isinstance(model, ka.SpeechToText):
        inputs = {"decoder_tokens": first, "features": waves}
    elif getattr(model, "condition_size", None):
        inputs = {"tokens": first, "condition": waves[:, -1]}
    elif isinstance(model, ka.Seq2SeqTransformer):
        inputs = {"decoder_tokens": first, "encoder_tokens": second}
    else:
        inputs = [first, second] if len(getattr(model, "inputs", ())) == 2 else first
    output = to_numpy(model(inputs))
    output = output.swapaxes(1, 2) if isinstance(model, ka.SpanExtractor) else output
    return output[first != 0] if output.ndim == 3 else output


def save(name):
    model = make(name)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        model.save_weights(f"{folder}/model.weights.h5")
        output = run(model, FIRST, SECOND)
        np.savez(f"{folder}/arrays.npz", first=FIRST, second=SECOND, output=output)
        shutil.make_archive(str(FILES / name), "zip", folder)


if __name__ == "__main__":
    for name in CASES:
        if not (FILES / f"{name}.zip").exists():
            save(name)
            print(f"Made {name}.zip")
