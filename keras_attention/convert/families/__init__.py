"""The architectures of `from_huggingface`: each is a config mapping and a table of weight names."""

from keras_attention.convert.families import (
    bart,
    bert,
    deberta,
    gemma3,
    gpt2,
    llama,
    modernbert,
    t5,
    vit,
)

# By the `model_type` in `config.json`.
FAMILIES = {
    "bart": bart.BART,
    "bert": bert.BERT,
    "deberta-v2": deberta.DEBERTA,
    "dinov2": vit.DINOV2,
    "distilbert": bert.DISTILBERT,
    "gemma3_text": gemma3.GEMMA3,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": bert.MPNET,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "roberta": bert.ROBERTA,
    "t5": t5.T5,
    "vit": vit.VIT,
    "whisper": bart.WHISPER,
    "xlm-roberta": bert.XLM_ROBERTA,
}
