"""The names of inputs in Hugging Face's dicts, as ours."""

from collections.abc import Mapping
from typing import Any


def with_our_names(inputs: Mapping[str, Any], prefix: str, has_types: bool) -> dict[str, Any]:
    """`prefix` is that of the tokens which the model reads first."""
    ours = {
        "input_ids": f"{prefix}tokens",
        "attention_mask": f"{prefix}padding_mask",
        "token_type_ids": "token_types",
        "decoder_input_ids": "decoder_tokens",
        "decoder_attention_mask": "decoder_padding_mask",
    }
    if "input_ids" not in inputs:  # An `attention_mask` beside our names may be meant for pairs.
        return dict(inputs)
    if twice := [theirs for theirs, name in ours.items() if theirs in inputs and name in inputs]:
        raise ValueError(f"{twice[0]} and {ours[twice[0]]} mean the same. Received both: pass one.")
    # Some tokenizers give types although their model has none, and transformers drops them too.
    kept = (name for name in inputs if has_types or name != "token_type_ids")
    return {ours.get(name, name): inputs[name] for name in kept}
