"""Chat with SmolLM2 in the terminal. Answers stream, and each turn reads only what is new.

Needs the `huggingface` and `text` extras. An empty line or the end of the input ends the chat.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator

import numpy as np

import keras_attention as ka


def as_text(steps: Iterable[np.ndarray], tokenizer: ka.text.Tokenizer) -> Iterator[str]:
    """The text that each token adds. A letter may take several tokens, and waits for its last."""
    tokens, shown, text = [], 0, ""
    for step in steps:
        tokens.append(int(step[0]))
        text = np.asarray(tokenizer.decode([tokens]))[0].decode()
        if not text.endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    options = parser.parse_args(argv)

    model = ka.from_huggingface(options.checkpoint)
    tokenizer = ka.text.Tokenizer.from_huggingface(options.checkpoint)
    strategy = ka.decoding.Sample(options.temperature, top_k=50)
    cache, history = ka.decoding.PrefixCache(), []
    while True:
        print("You: ", end="", flush=True)
        if not (line := sys.stdin.readline().strip()):
            break
        history.append({"role": "user", "content": line})
        prompt = np.asarray(tokenizer.chat([history])["tokens"])[0].tolist()
        steps = model.stream(
            [prompt], max_new_tokens=options.max_new_tokens, strategy=strategy, prefix_cache=cache
        )
        print(f"({len(prompt)} tokens, {cache.reused_lengths[0]} of them cached)\nModel: ", end="")
        answer = ""
        for text in as_text(steps, tokenizer):
            print(text, end="", flush=True)
            answer += text
        print()
        history.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
