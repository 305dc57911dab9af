"""The tokenizer class that transformers' `AutoTokenizer` chooses for a checkpoint.

A class is known by its name in lower case, without "Tokenizer" and "Fast".
"""

from collections.abc import Collection
from typing import Any

from keras_attention.text.files import TokenizerFiles

GENERIC = "tokenizersbackend"  # It follows tokenizer.json.
_OTHER_NAMES_OF_GENERIC = ("pretrained", "pythonbackend")
_MODEL_TYPES = {
    "bert": "bert convbert distilbert electra ernie megatron-bert nomic_bert squeezebert",
    "mpnet": "mpnet",
    "debertav2": "deberta-v2",
    "xlmroberta": "xlm-roberta xmod",
    "t5": "t5 mt5 switch_transformers",
    "gemma": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma t5gemma",
    "roberta": "bart roberta",
    "gpt2": "gpt2",
    "qwen2": "qwen2 qwen3",
    "whisper": "whisper",
    GENERIC: "ministral mistral mixtral modernbert phi3 umt5 xlm-roberta-xl",
}
BY_MODEL_TYPE: dict[str, str | None] = {
    "llama": None,  # It has no class of its own.
    **{kind: name for name, kinds in _MODEL_TYPES.items() for kind in kinds.split()},
}
_ADVICE = "Tokenize with the `transformers` package, whose dict the models take."


def class_name(files: TokenizerFiles, config: dict[str, Any], supported: Collection[str]) -> str:
    """One of `supported`, for the checkpoint whose `config.json` holds `config`."""
    where, model_type = files.folder.name, config.get("model_type")
    if files.settings.get("auto_map"):
        raise ValueError(f"auto_map in the tokenizer of {where} names code to run.")
    for key in ("fast_tokenizer_files", "fix_mistral_regex"):
        if files.settings.get(key):
            raise ValueError(f"{key} in the tokenizer of {where} is not supported. {_ADVICE}")
    stated = files.settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = stated and str(stated).removesuffix("Fast").removesuffix("Tokenizer").lower()
    name = GENERIC if name in _OTHER_NAMES_OF_GENERIC else name
    if model_type and model_type not in BY_MODEL_TYPE and name != GENERIC:
        raise ValueError(
            f"The tokenizer class that transformers chooses for model_type={model_type!r} in "
            f"{where} is not known here. {_ADVICE}"
        )
    own, cause = BY_MODEL_TYPE.get(model_type or ""), f"tokenizer_class={stated!r}"
    # The model's type wins over the stated class if its own is the generic one, and for Qwen2.
    if not name or own == GENERIC or model_type == "qwen2":
        name, cause = own or GENERIC, f"The tokenizer class of model_type={model_type!r}"
    if name not in supported:
        raise ValueError(f"{cause} in {where} is not supported. {_ADVICE}")
    return name
