"""Export MiniLM as a SavedModel that turns tokens into sentence embeddings, and search with it.

Needs the `huggingface` extra, and `pip install tokenizers` for the client's side.
"""

import argparse
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

import keras_attention as ka

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 256  # The checkpoint's makers cut longer texts here.
DOCUMENTS = [
    "The train to Leeds leaves from platform four.",
    "Knead the dough, then let it rise for an hour.",
    "The central bank raised interest rates again.",
    "Our cat sleeps on the radiator all winter.",
]


def make_embedder() -> keras.Model:
    """The mean of the real tokens' states, scaled to length 1."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*pooler")  # BERT's own pooling is not used.
        encoder = ka.from_huggingface(CHECKPOINT)
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    lengths = keras.Input((), dtype="int32", name="lengths")
    # TF Serving pads a batch with a token of its own choosing, so the mask comes from lengths.
    real = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) <= lengths[:, None]
    states = encoder({"tokens": tokens, "padding_mask": real})
    mean = keras.layers.GlobalAveragePooling1D()(states, mask=real)
    embeddings = keras.layers.UnitNormalization()(mean)
    return keras.Model({"tokens": tokens, "lengths": lengths}, {"embeddings": embeddings})


def embed(served: Any, texts: list[str]) -> np.ndarray:
    """What a client does: tokenize, pad, and send."""
    tokenizer = Tokenizer.from_pretrained(CHECKPOINT)
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)
    rows = tf.ragged.constant([text.ids for text in tokenizer.encode_batch(texts)], tf.int32)
    request = {"tokens": rows.to_tensor(), "lengths": tf.cast(rows.row_lengths(), tf.int32)}
    return served.signatures["serving_default"](**request)["embeddings"].numpy()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do I bake bread?")
    parser.add_argument("--output", default="output/sentence_embeddings", help="the base path")
    options = parser.parse_args(argv)

    path = ka.export_saved_model(make_embedder(), options.output)
    print(f"Exported to {path}")
    embeddings = embed(tf.saved_model.load(path), [options.query, *DOCUMENTS])
    similarities = embeddings[1:] @ embeddings[0]
    print(options.query)
    for index in np.argsort(-similarities):
        print(f"{similarities[index]:7.3f}  {DOCUMENTS[index]}")


if __name__ == "__main__":
    main()
