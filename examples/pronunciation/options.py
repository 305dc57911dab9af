"""The command line."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _number(kind: type, holds: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (holds(kind(text)) and math.isfinite(kind(text))):
            raise argparse.ArgumentTypeError(f"expected {expected}, but received {text}")
        return kind(text)

    return number


COUNT = _number(int, lambda value: value >= 1, "1 or more")
SEED = _number(int, lambda value: 0 <= value < 2**31, "0 or more, below 2^31")
POSITIVE = _number(float, lambda value: value > 0, "a number above 0")
SHARE = _number(float, lambda value: 0 <= value < 1, "0 or more, below 1")


def parse_options(description: str | None, argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)

    def add(group: Any, flag: str, kind: Any, default: Any, text: str, **others: Any) -> None:
        text += "" if default is None else " (default: %(default)s)"
        group.add_argument(flag, type=kind, default=default, help=text, **others)

    data = parser.add_argument_group("data")
    add(data, "--train", Path, None, "a lexicon to learn from, instead of the CMU dictionary")
    add(data, "--output", Path, Path("output/pronounce"), "the folder to write to")
    scored = data.add_mutually_exclusive_group()
    add(scored, "--test", Path, None, "a lexicon to score, instead of held-out words")
    add(scored, "--validation", SHARE, None, "score this share of the training words instead")

    model = parser.add_argument_group("model")
    add(model, "--model", str, "transformer", "its kind", choices=["transformer", "rnn"])
    add(model, "--size", COUNT, 64, "the model's width; for rnn, that of each direction")
    add(model, "--layers", COUNT, 2, "the encoder's depth")
    add(model, "--decoder-layers", COUNT, None, "by default 2 for transformer, and 1 for rnn")
    add(model, "--dropout", SHARE, 0.0, "worth having in a long run")
    add(model, "--beam-size", COUNT, 4, "1 decodes greedily")
    model.add_argument("--rescore", action="store_true", help="rescore with a right-to-left model")

    training = parser.add_argument_group("training")
    add(training, "--epochs", COUNT, 2, "passes over the training words")
    add(training, "--learning-rate", POSITIVE, 0.008, "its peak")
    add(training, "--weight-decay", SHARE, 0.1, "decoupled")
    add(training, "--batch-tokens", COUNT, 2048, "letters in a batch, padding included")
    add(training, "--buckets", COUNT, None, "batch shapes; by default 3 with XLA, 10 without")
    add(training, "--seed", SEED, 0, "for the weights, dropout and the order of batches")
    training.add_argument("--no-xla", action="store_true", help="train without XLA")
    training.add_argument("--bfloat16", action="store_true", help="train in mixed_bfloat16")

    options = parser.parse_args(argv)
    if options.rescore and options.beam_size == 1:
        parser.error("--rescore chooses among beams, so it needs a --beam-size of 2 or more")
    options.decoder_layers = options.decoder_layers or (1 if options.model == "rnn" else 2)
    options.buckets = options.buckets or (10 if options.no_xla else 3)
    return options
