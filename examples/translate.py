"""Export T5 with beam search as a SavedModel, and translate English to German from that export.

Needs the `huggingface` and `text` extras.
"""

import argparse
from typing import Any

import tensorflow as tf

import keras_attention as ka

CHECKPOINT = "google-t5/t5-small"
TASK = "translate English to German: "
SENTENCES = ["The house is wonderful.", "We will take the early train to Berlin tomorrow."]


def translate(served: Any, sentences: list[str]) -> list[str]:
    """What a client does: text in, text out."""
    prompts = tf.constant([TASK + text for text in sentences])
    return [text.decode() for text in served.signatures["generate"](text=prompts)["text"].numpy()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--beam-size", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--output", default="output/translate", help="the base path")
    options = parser.parse_args(argv)

    path = ka.export_saved_model(
        ka.from_huggingface(CHECKPOINT),
        options.output,
        tokenizer=ka.text.Tokenizer.from_huggingface(CHECKPOINT),
        max_new_tokens=options.max_new_tokens,
        strategy=ka.decoding.Beam(options.beam_size, finished="set_aside"),
        max_rows=64,
        max_tokens=16384,
    )
    print(f"Exported to {path}")
    translations = translate(tf.saved_model.load(path), options.sentences)
    for sentence, translation in zip(options.sentences, translations, strict=True):
        print(f"{sentence} -> {translation}")


if __name__ == "__main__":
    main()
