"""Learn English spelling to phonemes from the CMU dictionary, then score, save and export it."""

import argparse
import dataclasses
import hashlib
import json
import random
import shutil
import sys
from pathlib import Path

import keras

import keras_attention as ka
from pronunciation.alignment import save_alignment
from pronunciation.batches import Batches
from pronunciation.error_rates import error_rates
from pronunciation.export import ask_export, export
from pronunciation.inference import pronounce
from pronunciation.lexicon import Lexicon, Pronunciation
from pronunciation.options import parse_options
from pronunciation.rescoring import mirrored
from pronunciation.rnn_model import RecurrentPronouncer
from pronunciation.splits import load_splits
from pronunciation.training import train
from pronunciation.transformer_model import new_transformer
from pronunciation.vocabulary import Vocabulary

SHOWN_WORD_COUNT, CHECKED_WORD_COUNT = 10, 200


def build_model(options: argparse.Namespace, vocabulary: Vocabulary) -> keras.Model:
    token_counts = len(vocabulary.letters), len(vocabulary.phonemes)
    sizes = options.size, options.layers, options.decoder_layers, options.dropout
    if options.model == "rnn":
        model = RecurrentPronouncer(*token_counts, *sizes)
    else:
        model = new_transformer(*token_counts, *sizes)
    model.build()
    return model


def checkpoint_folder(options: argparse.Namespace, lexicon: Lexicon) -> Path:
    """Named after the words and the flags of training, so that a run resumes only its own."""
    idle = "output", "train", "test", "beam_size", "rescore"
    settings = sorted(item for item in vars(options).items() if item[0] not in idle)
    digest = hashlib.sha256(repr((settings, lexicon)).encode()).hexdigest()
    return options.output / f"checkpoint-{digest[:12]}"


def learn(options: argparse.Namespace, vocabulary: Vocabulary, lexicon: Lexicon) -> keras.Model:
    """A trained model in float32, without the optimizer's state."""
    keras.utils.set_random_seed(options.seed)
    keras.config.set_dtype_policy("mixed_bfloat16" if options.bfloat16 else "float32")
    learner = build_model(options, vocabulary)
    keras.config.set_dtype_policy("float32")
    print(f"Training a {type(learner).__name__} of {learner.count_params():,} weights.")
    batches = Batches(
        lexicon,
        vocabulary,
        batch_tokens=options.batch_tokens,
        bucket_count=options.buckets,
        seed=options.seed,
    )
    train(
        learner,
        batches,
        epochs=options.epochs,
        learning_rate=options.learning_rate,
        weight_decay=options.weight_decay,
        jit_compile=not options.no_xla,
        checkpoint=checkpoint_folder(options, lexicon),
    )
    model = build_model(options, vocabulary)
    model.set_weights(learner.get_weights())
    return model


def report(answers: dict[str, Pronunciation], held_out: Lexicon, shown: list[str]) -> None:
    for word in shown:
        right = " or ".join(map(" ".join, held_out[word]))
        correction = "" if answers[word] in held_out[word] else f"  (should be {right})"
        print(f"  {word:16} {' '.join(answers[word])}{correction}")
    rates = error_rates(answers, held_out)
    print(f"WER {rates.word:.1%}\nPER {rates.phoneme:.1%}")


def main(argv: list[str] | None = None) -> None:
    options = parse_options(__doc__, argv)
    if keras.backend.backend() != "tensorflow":  # Say so now, and not after the training.
        sys.exit(
            f"error: the export needs KERAS_BACKEND=tensorflow, not {keras.backend.backend()}."
        )
    try:
        lexicon, held_out = load_splits(options.train, options.test, options.validation)
        options.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    kind = "test" if options.validation is None else "validation"
    print(f"{len(lexicon):,} training words, {len(held_out):,} {kind} words.")
    vocabulary = Vocabulary.from_lexicon(lexicon)
    if unknown := sorted(set("".join(held_out)) - vocabulary.letter_tokens.keys()):
        print(f"Warning: no training word has the characters {unknown}, so they are left out.")

    model = learn(options, vocabulary, lexicon)
    model.save(options.output / "model.keras")
    symbols = json.dumps(dataclasses.asdict(vocabulary), ensure_ascii=False)
    (options.output / "vocabulary.json").write_text(symbols, encoding="utf-8")
    lexicons, backward = [lexicon], None
    if options.rescore:
        lexicons.append(mirrored(lexicon))
        backward = learn(options, vocabulary, lexicons[-1])
        backward.save(options.output / "right_to_left.keras")
    for learned in lexicons:
        shutil.rmtree(checkpoint_folder(options, learned), ignore_errors=True)
    print(f"Saved {options.output / 'model.keras'}. Pronouncing the {kind} words:", flush=True)

    decoding = {
        "max_new_tokens": 1 + max(len(phonemes) for each in lexicon.values() for phonemes in each),
        "strategy": ka.decoding.Beam(options.beam_size, length_penalty=0.0),
        "backward": backward,
    }
    answers = pronounce(model, vocabulary, held_out, **decoding)
    sample = random.Random(3).sample(list(held_out), min(CHECKED_WORD_COUNT, len(held_out)))
    report(answers, held_out, sample[:SHOWN_WORD_COUNT])

    version_path = export(model, vocabulary, options.output / "export", **decoding)
    served = ask_export(version_path, sample)
    differing = [word for word in sample if served[word] != answers[word]]
    print(
        f"Exported {version_path}. Loaded again, it gives the same answers for "
        f"{len(sample) - len(differing)} of {len(sample)} words."
    )

    right = [word for word in sample[:SHOWN_WORD_COUNT] if answers[word] in held_out[word]]
    word = max(right or sample, key=lambda word: len(vocabulary.encode_word(word)))
    save_alignment(model, vocabulary, word, answers[word], options.output / "alignment.png")
    print(f"Saved the alignment of {word!r} as {options.output / 'alignment.png'}.")
    if differing:
        sys.exit(f"error: the export and the model disagree on {differing}.")


if __name__ == "__main__":
    main()
