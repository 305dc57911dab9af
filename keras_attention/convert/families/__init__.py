"""The architectures of `from_huggingface`: each is a config mapping and a table of weight names."""

from keras_attention.convert.families import bert, gpt2, llama, t5

# By the `model_type` in `config.json`.
FAMILIES = {"bert": bert.FAMILY, "gpt2": gpt2.FAMILY, "llama": llama.FAMILY, "t5": t5.FAMILY}
