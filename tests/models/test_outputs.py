"""The three models against their references, on padded and packed batches."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.cache.test_cache import extend_in_pieces
from tests.helpers import sweep, to_numpy
from tests.layers.variants import DOCUMENT_IDS, MEMORY_REAL, MODERN, REAL, VARIANTS, B, D, F, H, N
from tests.references.compare import (
    assert_close,
    assert_matches,
    each_document,
    randomize,
    weights_of,
)
from tests.references.models import Model

V, ENCODER_V = 19, 23
WORDS = np.random.default_rng(0).integers(1, V, REAL.shape).astype("int32")
ENCODER_WORDS = np.random.default_rng(1).integers(1, V, MEMORY_REAL.shape).astype("int32")
TOKENS, ENCODER_TOKENS = WORDS * REAL, ENCODER_WORDS * MEMORY_REAL


def language_model(name="sinusoidal", reference=None, **options):
    variant = VARIANTS[name]
    model = ka.LanguageModel(V, D, N, 2, head_size=H, **variant.options(), **options)
    return model, Model(decoder=variant.reference(causal=True), **reference or {})


def logits_alone(reference, tokens=TOKENS, real=REAL, document_ids=None):
    return lambda w: each_document(
        lambda row, columns: reference.language_model(w, tokens[row, columns]),
        V,
        real,
        document_ids,
    )


def seq2seq(name="sinusoidal", encoder_vocabulary_size=ENCODER_V, **options):
    variant = VARIANTS[name]
    model = ka.Seq2SeqTransformer(
        encoder_vocabulary_size, V, D, N, 1, head_size=H, **variant.options(), **options
    )
    reference = Model(variant.reference(), variant.reference(causal=True, cross=True))

    def expected(w, tokens=TOKENS, real=REAL):
        def alone(row, columns):
            return reference.seq2seq(w, ENCODER_TOKENS[row, MEMORY_REAL[row]], tokens[row, columns])

        return each_document(alone, V, real)

    return model, expected


SEQ2SEQ_INPUTS = {
    "encoder_tokens": np.where(MEMORY_REAL, ENCODER_WORDS, 5),
    "encoder_padding_mask": MEMORY_REAL,
    "decoder_tokens": WORDS,
    "decoder_padding_mask": REAL,
}


def test_token_encoder_with_types_and_documents():
    variant, types = VARIANTS["learned"], WORDS % 2
    model = ka.TokenEncoder(V, D, N, 2, head_size=H, token_type_count=2, **variant.options())
    reference = Model(encoder=variant.reference())

    def expected(w):
        def alone(row, columns):
            return reference.token_encoder(w, TOKENS[row, columns], types[row, columns])

        return each_document(alone, D, REAL, DOCUMENT_IDS)

    inputs = {"tokens": TOKENS, "token_types": types, "document_ids": DOCUMENT_IDS}
    assert_matches(model, expected, call=lambda: model(inputs), real=REAL)


@pytest.mark.parametrize(
    ("name", "tied"), [("sinusoidal", True), ("learned", False), (MODERN, True)]
)
def test_language_model_with_documents(name, tied):
    model, reference = language_model(name, tie_embeddings=tied)
    expected = logits_alone(reference, document_ids=DOCUMENT_IDS)
    inputs = {"tokens": TOKENS, "document_ids": DOCUMENT_IDS}
    assert_matches(model, expected, call=lambda: model(inputs), real=REAL)
    assert ("output_projection" in weights_of(model)) != tied


@pytest.mark.parametrize(("name", "scaled"), [("sinusoidal", False), ("alibi", True)])
def test_embedding_and_logit_scales_can_be_set(name, scaled):
    options = {"scale_embeddings": scaled, "logit_scale": 0.3}
    model, reference = language_model(name, options, **options)
    expected = logits_alone(reference)
    assert_matches(model, expected, call=lambda: model(TOKENS), real=REAL, differentiate=False)


WITH_ZEROS = np.where(WORDS % 3 == 0, 0, WORDS)
PADDINGS = {
    "the mask wins over pad_token": (0, {"tokens": WITH_ZEROS, "padding_mask": REAL}, REAL),
    "an integer mask": (0, {"tokens": WITH_ZEROS, "padding_mask": REAL.astype("int32")}, REAL),
    "masked tokens outside the vocabulary": (
        0,
        {"tokens": np.where(REAL, WITH_ZEROS, -100), "padding_mask": REAL},
        REAL,
    ),
    "another pad_token": (3, np.where(REAL, WITH_ZEROS, 3), REAL),
    "a pad_token outside the vocabulary": (-1, np.where(REAL, WITH_ZEROS, -1), REAL),
    "no pad_token": (None, WITH_ZEROS, np.ones_like(REAL)),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_what_counts_as_padding(name):
    pad_token, inputs, real = PADDINGS[name]
    model, reference = language_model(pad_token=pad_token)
    expected = logits_alone(reference, WITH_ZEROS, real)
    assert_matches(model, expected, call=lambda: model(inputs), real=real, differentiate=False)


@sweep("name", ["learned", "relative buckets"], slow=["relative buckets"])
def test_seq2seq(name):
    model, expected = seq2seq(name, decoder_layer_count=2)
    assert_matches(model, expected, call=lambda: model(SEQ2SEQ_INPUTS), real=REAL)
    assert (len(model.encoder.blocks), len(model.decoder.blocks)) == (1, 2)


def test_seq2seq_keeps_packed_pairs_apart():
    model, _ = seq2seq()
    stack = VARIANTS["sinusoidal"].reference
    reference = Model(stack(), stack(causal=True, cross=True))
    encoder_ids = np.concatenate([DOCUMENT_IDS, DOCUMENT_IDS[:, :4]], 1)

    def expected(w):
        def alone(row, columns):
            own = MEMORY_REAL[row] & (encoder_ids[row] == DOCUMENT_IDS[row, columns[0]])
            return reference.seq2seq(w, ENCODER_WORDS[row, own], WORDS[row, columns])

        return each_document(alone, V, REAL, DOCUMENT_IDS)

    ids = {"encoder_document_ids": encoder_ids, "decoder_document_ids": DOCUMENT_IDS}
    assert_matches(
        model, expected, call=lambda: model(SEQ2SEQ_INPUTS | ids), real=REAL, differentiate=False
    )


def test_each_packed_pair_may_start_with_the_pad_token():
    model, _ = seq2seq(start_token=0)
    stack = VARIANTS["sinusoidal"].reference
    reference = Model(stack(), stack(causal=True, cross=True))
    sources, tokens = np.array([[3, 4, 5, 6, 0]]), np.array([[0, 7, 0, 8, 0]])
    ids = np.array([[1, 1, 2, 2, 0]])
    inputs = {"encoder_tokens": sources, "encoder_document_ids": ids}
    inputs |= {"decoder_tokens": tokens, "decoder_document_ids": ids}

    def expected(w):
        return each_document(
            lambda *at: reference.seq2seq(w, sources[at], tokens[at]), V, ids > 0, ids
        )

    assert_matches(model, expected, call=lambda: model(inputs), real=ids > 0, differentiate=False)
    assert to_numpy(model.compute_mask(inputs)).tolist() == (ids > 0).tolist()


def test_a_seeded_template_starts_the_encoder_and_the_decoder_differently():
    model = ka.Seq2SeqTransformer(V, V, D, N, 1, H, attention=ka.MultiHeadAttention(seed=1))
    model.build()
    first, second = (stack.blocks[0].attention for stack in (model.encoder, model.decoder))
    assert not np.allclose(to_numpy(first.query_weight), to_numpy(second.query_weight))


def test_seq2seq_with_one_table_for_everything():
    model, expected = seq2seq(encoder_vocabulary_size=V, share_embeddings=True, tie_embeddings=True)
    assert_matches(model, expected, call=lambda: model(SEQ2SEQ_INPUTS), real=REAL)
    assert sum(V in variable.shape for variable in model.weights) == 1


def test_a_seq2seq_decoders_first_token_is_real_even_if_it_is_the_pad_token():
    model, expected = seq2seq(start_token=0)
    tokens, real = TOKENS * (np.arange(F) > 0), REAL | (np.arange(F) == 0)
    inputs = {"encoder_tokens": ENCODER_TOKENS, "decoder_tokens": tokens}
    assert_matches(
        model,
        lambda w: expected(w, tokens, real),
        call=lambda: model(inputs),
        real=real,
        differentiate=False,
    )


@pytest.mark.parametrize("real", [None, REAL], ids=["pad_token", "mask"])
@pytest.mark.parametrize("name", ["learned", MODERN])
def test_language_model_cache_equals_the_full_pass(name, real):
    model, reference = language_model(name)
    model.build()
    expected = logits_alone(reference)(weights_of(randomize(model)))
    tokens = TOKENS if real is None else WORDS
    assert_close(extend_in_pieces(model, model.new_cache(B, F), tokens, real)[REAL], expected[REAL])


def test_seq2seq_cache_equals_the_full_pass():
    model, expected = seq2seq()
    model.build()
    expected = expected(weights_of(randomize(model)))
    cache = model.new_cache(B, F, ENCODER_TOKENS)
    assert_close(extend_in_pieces(model, cache, WORDS, REAL)[REAL], expected[REAL])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_logits_are_float32_under_mixed_precision(policy):
    model, _ = language_model(dtype=policy)
    assert keras.backend.standardize_dtype(model(TOKENS).dtype) == "float32"
    assert model.decoder.blocks[0].attention.query_projection.dtype_policy.name == policy


def test_a_model_reloads_by_itself_from_either_kind_of_file(tmp_path):
    (model, _), (twin, _) = (seq2seq("relative buckets", tie_embeddings=True) for _ in range(2))
    model.build(), twin.build()
    expected = to_numpy(randomize(model)(SEQ2SEQ_INPUTS))
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(SEQ2SEQ_INPUTS), expected, 0)
    model.save_weights(tmp_path / "model.weights.h5")
    twin.load_weights(tmp_path / "model.weights.h5")
    assert_close(twin(SEQ2SEQ_INPUTS), expected, 0)


@pytest.mark.tensorflow
@pytest.mark.slow
def test_keras_export_of_a_model_by_itself_takes_any_shape(tmp_path):
    import tensorflow as tf

    model, reference = language_model()
    model(TOKENS[:1, :2])
    expected = logits_alone(reference)(weights_of(randomize(model)))
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(to_numpy(loaded.serve(TOKENS))[REAL], expected[REAL])


def encoder(**options):
    return ka.TokenEncoder(V, D, N, 1, head_size=H, **options)


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("vocabulary_size", lambda: ka.LanguageModel(0, D, N, 1, head_size=H)),
        ("pad_token", lambda: encoder(pad_token="<pad>")),
        ("start_token", lambda: seq2seq(start_token=V)),
        ("end_token", lambda: language_model(end_token=(2, V))),
        ("share_embeddings", lambda: seq2seq(share_embeddings=True)),
        ("vocabulary", lambda: encoder()(TOKENS + V)),
        ("vocabulary", lambda: encoder()(TOKENS - 1)),
        ("tokens", lambda: encoder()(TOKENS[0])),
        ("tokens", lambda: encoder()(TOKENS + 0.5)),
        ("tokens", lambda: encoder()({"padding_mask": REAL})),
        ("attention_mask", lambda: encoder()({"tokens": TOKENS, "attention_mask": REAL})),
        ("padding_mask", lambda: encoder()({"tokens": TOKENS, "padding_mask": MEMORY_REAL})),
        ("padding_mask", lambda: encoder()({"tokens": TOKENS, "padding_mask": TOKENS})),
        ("token_type", lambda: encoder()({"tokens": TOKENS, "token_types": TOKENS % 2})),
        (
            "token_type",
            lambda: encoder(token_type_count=2)({"tokens": TOKENS, "token_types": TOKENS}),
        ),
        ("decoder_tokens", lambda: seq2seq()[0](TOKENS)),
        ("cache", lambda: language_model()[0].extend(TOKENS, {})),
        ("from_logits", lambda: language_model()[0].compile("sgd", "categorical_crossentropy")),
        (
            "from_logits",
            lambda: seq2seq()[0].compile(loss=keras.losses.SparseCategoricalCrossentropy()),
        ),
        ("max_length", lambda: encoder(position=ka.positions.Learned(F - 1))(TOKENS)),
    ],
)
def test_mistake_is_named(cause, mistake):
    with pytest.raises(ValueError, match=cause):
        mistake()


@pytest.mark.slow
@pytest.mark.tensorflow
def test_packed_pairs_make_no_tensor_over_all_pairs():
    import tensorflow as tf

    model = ka.Seq2SeqTransformer(9, 9, 4, 1, 1, start_token=0)
    model.build()
    lengths = {"encoder": 1300, "decoder": 1100}
    specs = {
        f"{side}_{name}": tf.TensorSpec((1, length), tf.int32)
        for side, length in lengths.items()
        for name in ("tokens", "document_ids")
    }
    graph = tf.function(model, autograph=False).get_concrete_function(specs).graph
    sizes = [x.shape.num_elements() or 0 for op in graph.get_operations() for x in op.outputs]
    assert 1300 < max(sizes) < 1100 * 1300 / 10
