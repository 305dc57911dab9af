"""The architectures of `from_huggingface`: each is a config mapping and a table of weight names."""

from keras_attention.convert.families import (
    bart,
    bert,
    dinov2,
    distilbert,
    gemma3,
    gpt2,
    llama,
    mistral,
    modernbert,
    mpnet,
    qwen2,
    qwen3,
    roberta,
    t5,
    vit,
    whisper,
    xlm_roberta,
)

# By the `model_type` in `config.json`.
FAMILIES = {
    "bart": bart.FAMILY,
    "bert": bert.FAMILY,
    "dinov2": dinov2.FAMILY,
    "distilbert": distilbert.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gpt2": gpt2.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "modernbert": modernbert.FAMILY,
    "mpnet": mpnet.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "roberta": roberta.FAMILY,
    "t5": t5.FAMILY,
    "vit": vit.FAMILY,
    "whisper": whisper.FAMILY,
    "xlm-roberta": xlm_roberta.FAMILY,
}
