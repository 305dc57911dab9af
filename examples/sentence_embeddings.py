"""Export MiniLM as a SavedModel that turns texts into sentence embeddings, and search with it.

Needs the `huggingface` and `text` extras.
"""

import argparse

import numpy as np
import tensorflow as tf

import keras_attention as ka

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
DOCUMENTS = [
    "The train to Leeds leaves from platform four.",
    "Knead the dough, then let it rise for an hour.",
    "The central bank raised interest rates again.",
    "Our cat sleeps on the radiator all winter.",
]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do I bake bread?")
    parser.add_argument("--output", default="output/sentence_embeddings", help="the base path")
    options = parser.parse_args(argv)

    model = ka.from_huggingface(CHECKPOINT, task="embedding")
    tokenizer = ka.text.Tokenizer.from_huggingface(CHECKPOINT)
    path = ka.export_saved_model(model, options.output, tokenizer=tokenizer)
    print(f"Exported to {path}")
    served, texts = tf.saved_model.load(path), tf.constant([options.query, *DOCUMENTS])
    embeddings = served.signatures["serving_default"](text=texts)["embeddings"].numpy()
    similarities = embeddings[1:] @ embeddings[0]
    print(options.query)
    for index in np.argsort(-similarities):
        print(f"{similarities[index]:7.3f}  {DOCUMENTS[index]}")


if __name__ == "__main__":
    main()
