"""Teach distilgpt2 to rewrite dates, by training only low-rank updates of its attention.

"March 7, 1984 =" is to be continued with " 1984-03-07". The test dates are not among those trained
on. Needs the `huggingface` and `text` extras.
"""

import argparse
import datetime
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

import keras_attention as ka

CHECKPOINT = "distilbert/distilgpt2"
BATCH_SIZE, TEST_COUNT, ANSWER_LENGTH = 8, 32, 8
IGNORED = -100  # A negative label counts in neither loss nor metrics.


def make_pairs(count: int) -> list[tuple[str, str]]:
    """Prompts and answers, for dates that all differ."""
    days = np.random.default_rng(0).choice(70 * 365, count, replace=False)
    dates = [datetime.date(1950, 1, 1) + datetime.timedelta(int(day)) for day in days]
    return [(f"{date:%B} {date.day}, {date.year} =", f" {date.isoformat()}") for date in dates]


def tokenized(tokenizer: ka.text.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Without padding."""
    inputs = {name: np.asarray(x) for name, x in tokenizer(texts).items()}
    rows = zip(inputs["tokens"], inputs["padding_mask"], strict=True)
    return [tokens[real].tolist() for tokens, real in rows]


def training_arrays(
    tokenizer: ka.text.Tokenizer, pairs: list[tuple[str, str]], end_token: int
) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, and the next token wherever that is part of the answer."""
    inputs, labels = [], []
    prompts, answers = (tokenized(tokenizer, texts) for texts in zip(*pairs, strict=True))
    for prompt, answer in zip(prompts, answers, strict=True):
        inputs.append(prompt + answer)
        labels.append([IGNORED] * (len(prompt) - 1) + answer + [end_token])
    # No real token sees what comes after it, so padding on the right needs no mask.
    pad = keras.utils.pad_sequences
    return pad(inputs, padding="post"), pad(labels, padding="post", value=IGNORED)


def report(
    when: str, model: keras.Model, tokenizer: ka.text.Tokenizer, pairs: list[tuple[str, str]]
) -> None:
    prompts = [prompt for prompt, _ in pairs]
    texts = [
        x["text"] for x in ka.Pipeline(model, tokenizer)(prompts, max_new_tokens=ANSWER_LENGTH)
    ]
    right = sum(text == answer for text, (_, answer) in zip(texts, pairs, strict=True))
    print(f"{when}: {right} of {len(pairs)} right, such as {pairs[0][0] + texts[0]!r}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--output", type=Path, default="output/dates.keras")
    options = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    tokenizer = ka.text.Tokenizer.from_huggingface(CHECKPOINT)
    model = ka.from_huggingface(CHECKPOINT, dropout=0.0)
    pairs = make_pairs(TEST_COUNT + options.steps * BATCH_SIZE)
    test, train = pairs[:TEST_COUNT], pairs[TEST_COUNT:]
    report("Before", model, tokenizer, test)

    ka.enable_lora(model, options.rank)
    trained = sum(int(np.prod(weight.shape)) for weight in model.trainable_weights)
    print(f"Training {trained:,} of {model.count_params():,} parameters")
    schedule = keras.optimizers.schedules.CosineDecay(5e-3, options.steps)
    model.compile(keras.optimizers.Adam(schedule, global_clipnorm=1.0))
    model.fit(*training_arrays(tokenizer, train, model.end_token), BATCH_SIZE, verbose=2)

    options.output.parent.mkdir(parents=True, exist_ok=True)
    model.save(options.output)
    report("After, from the saved file", keras.saving.load_model(options.output), tokenizer, test)


if __name__ == "__main__":
    main()
