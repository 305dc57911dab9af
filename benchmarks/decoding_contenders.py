"""The libraries that `benchmarks.decoding` times, each of which runs in a process of its own.

As a script, this is that process: it answers each line of JSON on its input with one on its output.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

NEW_TOKEN_COUNT = 64

Modes = dict[str, Callable[[np.ndarray], Any]]
"""For each row of the table, a function from prompts `[B, P]` to their new tokens."""


def ours(checkpoint: str) -> Modes:
    import tensorflow as tf

    import keras_attention as ka

    model = ka.from_huggingface(checkpoint)
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKEN_COUNT, "stop_tokens": ()}
    with tempfile.TemporaryDirectory() as folder:
        served = tf.saved_model.load(ka.export_saved_model(model, folder, **options))

    def generate(prompts: np.ndarray, jit_compile: bool) -> Any:
        return model.generate(prompts, jit_compile=jit_compile, **options).tokens

    def request(prompts: np.ndarray) -> Any:
        lengths = np.full(len(prompts), prompts.shape[1], "int32")
        return served.signatures["generate"](tokens=prompts, lengths=lengths)["tokens"]

    return {
        "keras_attention, XLA": partial(generate, jit_compile=True),
        "keras_attention, no XLA": partial(generate, jit_compile=False),
        "keras_attention, export": request,
    }


def keras_hub(checkpoint: str) -> Modes:
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone.from_preset(checkpoint)

    def mode(jit_compile: bool) -> Callable[[np.ndarray], Any]:
        model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
        model.compile(sampler="greedy", jit_compile=jit_compile)

        def generate(prompts: np.ndarray) -> Any:
            room = [(0, 0), (0, NEW_TOKEN_COUNT)]
            mask = np.pad(np.ones(prompts.shape, bool), room)
            inputs = {"token_ids": np.pad(prompts, room), "padding_mask": mask}
            return model.generate(inputs, stop_token_ids=None)["token_ids"][:, prompts.shape[1] :]

        return generate

    return {"KerasHub, XLA": mode(True), "KerasHub, no XLA": mode(False)}


def transformers(checkpoint: str) -> Modes:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def generate(prompts: np.ndarray) -> Any:
        tokens = torch.from_numpy(prompts).long()
        options = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": False}
        with torch.inference_mode():
            text = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return text[:, prompts.shape[1] :].numpy()

    return {"transformers": generate}


def ctranslate2(checkpoint: str) -> Modes:
    import ctranslate2
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(checkpoint).convert(folder, force=True)
        model = ctranslate2.Generator(folder, compute_type="float32", intra_threads=os.cpu_count())

    def generate(prompts: np.ndarray) -> Any:
        results = model.generate_batch(
            [tokenizer.convert_ids_to_tokens(row) for row in prompts.tolist()],
            max_length=NEW_TOKEN_COUNT,
            include_prompt_in_result=False,  # With this, it reads the prompt in one pass.
            end_token=[],
        )
        return [result.sequences_ids[0] for result in results]

    return {"CTranslate2, float32": generate}


CONTENDERS = {each.__name__: each for each in (ours, keras_hub, transformers, ctranslate2)}


def serve(name: str, checkpoint: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # Libraries print, too.
    modes = CONTENDERS[name](checkpoint)
    print(json.dumps(list(modes)), file=answers, flush=True)
    for line in sys.stdin:
        mode, prompts = json.loads(line)
        prompts = np.array(prompts, "int32")
        start = time.perf_counter()
        tokens = np.asarray(modes[mode](prompts))
        print(json.dumps([time.perf_counter() - start, tokens.tolist()]), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
