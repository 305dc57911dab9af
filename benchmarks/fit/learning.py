"""How many steps models with default arguments need to learn two small tasks."""

import statistics
from typing import Any

import keras
import numpy as np

import keras_attention as ka
from benchmarks.fit.models import INPUT_SCALE
from benchmarks.tables import header, row

LENGTH, TOKEN_COUNT, FIRST_TOKEN, START = 10, 17, 3, 1
SIZE, HEAD_COUNT, BATCH_SIZE = 64, 4, 32
GOAL, MOST_STEPS = 0.1, 400
TASKS = {"Reversing": np.flip, "Sorting": np.sort}
MODELS = {
    "Encoder after an `Embedding`, 2 layers": ("encoder", 2),
    "`LanguageModel`, 2 layers": ("language", 2),
    "`Seq2SeqTransformer`, 2 layers": ("seq2seq", 2),
    "`Seq2SeqTransformer`, 8 layers": ("seq2seq", 8),
}


def new_model(kind: str, depth: int) -> keras.Model:
    count, sizes = FIRST_TOKEN + TOKEN_COUNT, (SIZE, HEAD_COUNT, depth)
    if kind == "encoder":
        tokens = keras.Input((LENGTH,), dtype="int32")
        x = keras.layers.Embedding(count, SIZE, mask_zero=True)(tokens)
        x = ka.TransformerEncoder(*sizes, input_scale=INPUT_SCALE)(x)
        return keras.Model(tokens, keras.layers.Dense(count)(x))
    is_language = kind == "language"
    model = (
        ka.LanguageModel(count, *sizes)
        if is_language
        else ka.Seq2SeqTransformer(count, count, *sizes)
    )
    model.build()
    return model


def batch_for(kind: str, x: np.ndarray, y: np.ndarray) -> tuple[Any, np.ndarray]:
    shifted = np.pad(y[:, :-1], [(0, 0), (1, 0)], constant_values=START)
    if kind == "language":  # Only the answer has labels.
        return np.concatenate([x, shifted], 1), np.concatenate([np.full_like(x, -100), y], 1)
    return (x if kind == "encoder" else {"encoder_tokens": x, "decoder_tokens": shifted}), y


def steps_to_learn(model: keras.Model, kind: str, depth: int, task: Any, seed: int) -> int:
    """`model` gets the weights of a new one, and so is traced only once."""
    keras.utils.set_random_seed(seed)
    model.set_weights(new_model(kind, depth).get_weights())
    for variable in model.optimizer.variables:
        if variable.name != "learning_rate":
            variable.assign(keras.ops.zeros_like(variable))
    random = np.random.default_rng(seed)
    for step in range(1, MOST_STEPS):
        x = FIRST_TOKEN + random.integers(0, TOKEN_COUNT, (BATCH_SIZE, LENGTH), "int32")
        model.reset_metrics()
        if model.train_on_batch(*batch_for(kind, x, task(x, axis=1))) < GOAL:
            return step
    return MOST_STEPS


def table(rounds: int) -> None:
    header(f"Steps to a loss of {GOAL}, up to {MOST_STEPS}", *TASKS)
    for title, (kind, depth) in MODELS.items():
        model = new_model(kind, depth)
        model.compile("adam", ka.losses.TokenCrossentropy())
        means = (
            statistics.mean(steps_to_learn(model, kind, depth, task, x) for x in range(rounds))
            for task in TASKS.values()
        )
        row([title, *map(round, means)])
