"""Published checkpoints as this package's models."""

from typing import Any

import keras
import numpy as np

from keras_attention.convert import generation_config, peft, sentence_transformers, tasks, weights
from keras_attention.convert.config import Config
from keras_attention.convert.families.family import HEAD, Family, Recipe, as_encoder
from keras_attention.convert.files import Tensors, recover, weight_files
from keras_attention.convert.origin import Origin
from keras_attention.files.hub import Folder, Location, read_json
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.transformer.base import TransformerBase
from keras_attention.models.image_encoder import ImageEncoder
from keras_attention.models.language_model import LanguageModel
from keras_attention.models.speech_to_text import SpeechToText
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.support import checks, sublayers
from keras_attention.text.files import TokenizerFiles

_OPTIONS = ("dtype", "name", "pad_token", "end_token", "seed")
_TASK_HEADS = (
    r"(pooler|cls|(pre_)?classifier|classification_head|qa_outputs|score|multiple_choice_head"
    r"|v_head|linear|head|vocab_(transform|layer_norm|projector))\..*|decoder\.(weight|bias)"
    r"|(lm|mask)_predictions\..*"
)


def from_huggingface(
    name_or_directory: Location,
    *,
    task: str | None = None,
    class_count: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: Location | None = None,
    dropout: float | None = None,
    **options: Any,
) -> keras.Model:
    """Load a published checkpoint, with the `huggingface` extra.

    The families are BERT, DistilBERT, RoBERTa, XLM-R, MPNet, ModernBERT, DeBERTa-v2 and v3, T5,
    BART, GPT-2, Llama, Mistral, Qwen2, Qwen3, Gemma 3's text models, ViT, DINOv2 and Whisper. Only
    JSON and safetensors files are read, so a checkpoint cannot run code. What is not supported is
    named in a `ValueError`.

    Args:
        name_or_directory: a name on the Hugging Face hub, or a directory with `config.json` and
            the weights, in one file or in shards. An adapter beside them is loaded too, as by
            `load_lora`.
        task: `"classification"`, `"token_classification"`, `"span"`, `"masked_lm"` or
            `"embedding"`, for a task model with the checkpoint's head and `class_names`, or its
            sentence-transformers pooling. With None, the result is the backbone, without any head.
        class_count: starts a new head with this many classes; 2 for a span.
        revision, subfolder, token, cache_dir: as in `huggingface_hub`.
        dropout: replaces every dropout rate of the checkpoint.
        dtype, name, pad_token, end_token, seed: as for the model's constructor. The two tokens
            are by default the checkpoint's.
        class_names, problem, pooling, normalize: as for the task model, if it takes them.

    Returns:
        A built `TokenEncoder`, `LanguageModel`, `Seq2SeqTransformer`, `ImageEncoder` or
        `SpeechToText`; with a task, a `Classifier`, `TokenClassifier`, `SpanExtractor`,
        `MaskedLanguageModel` or `SentenceEncoder`.

    Example:
        >>> name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        >>> ka.from_huggingface(name, task="classification").class_names  # doctest: +SKIP
        ['NEGATIVE', 'POSITIVE']
    """
    task_options = tasks.checked_options(task, class_count, options, _OPTIONS)
    dropout = None if dropout is None else checks.probability("dropout", dropout)
    weights.check_dtype(options.get("dtype"))
    root = Folder(name_or_directory, revision, subfolder, token, cache_dir)
    recover(root)
    sentences = sentence_transformers.find(root, task)
    folder = root if sentences is None else sentences.folder
    if not folder.find("config.json") and folder.find(peft.CONFIG):
        raise folder.error("is an adapter. Load its base model, and then call load_lora.")
    origin = Origin(folder.name, read_json(folder.require("config.json")))
    if sentences is not None:
        origin.sentence_files[str(task)] = sentence_transformers.kept(sentences)
    family = origin.family
    origin.generation_config = folder.json("generation_config.json")
    config = origin.read_config(task, dropout)
    config.tokenizer = TokenizerFiles(folder)
    has_adapter = folder.find(peft.CONFIG) is not None

    tensors = Tensors(weight_files(folder), family.any_prefix)
    tensors.discard(family.unused_tensors)
    heads = tensors.discard(_TASK_HEADS)
    kind, arguments, sources = _recipe(family, config, tensors)
    if kind is TokenEncoder or task is not None:
        heads |= tensors.discard(r"lm_head\..*")
    if kind is TokenEncoder and "end_token" in options:
        raise ValueError(f"end_token has no effect, since {folder.name} loads as an encoder.")
    if kind is ImageEncoder and (unused := {"pad_token", "end_token"} & set(options)):
        raise ValueError(f"{min(unused)} has no effect, since {folder.name} reads images.")
    if kind is SpeechToText and task is not None:
        raise ValueError(f"{folder.name} loads as a SpeechToText, which has no {task=}.")
    own = {name: x for name, x in options.items() if name in _OPTIONS}
    model = kind(**arguments | own | ({} if task is None else {"name": "backbone"}))
    if family.overflows_float16 and model.compute_dtype == "float16":
        _keep_states_in_float32(model)
    weights.fill(model, sources, tensors.shapes, tensors.read, f"the checkpoint {folder.name}")
    keys = {"end_token": "eos_token_id"}
    keys |= {} if family.counts_from_pad_token else {"pad_token": "pad_token_id"}
    for option in keys.keys() & options.keys():  # Generation and a task's head read these too.
        for values in filter(None, (origin.config, origin.generation_config)):
            values[keys[option]] = np.asarray(getattr(model, option)).tolist()
    if task is None and hasattr(model, "generate"):
        generation_config.read(model, origin)
    model._origin = origin.as_json()
    if task is not None:
        stored = tasks.Stored(root, family, config, heads, tensors.read)
        model = tasks.task_model(model, stored, class_count, task_options)
    if has_adapter:
        peft.load_adapter(model, folder, _TASK_HEADS if task in (None, "embedding") else "")
    return model


def _recipe(family: Family, config: Config, tensors: Tensors) -> Recipe:
    recipe = kind, arguments, sources = family.recipe(config, tensors)
    if kind is LanguageModel:
        is_named = config.is_one_of(family.class_name("ForCausalLM"))
        predicts = arguments["tie_embeddings"] or HEAD in tensors.shapes or is_named
        return recipe if predicts and config.task is None else as_encoder(recipe)
    if config.task is not None and "tie_embeddings" in arguments:
        arguments["tie_embeddings"] = True  # A task has no use for weights that give logits.
    return recipe


def _keep_states_in_float32(model: keras.Model) -> None:
    """The residual, and the layers that read or widen it. Most products stay in float16."""
    for path, layer, parent in sublayers.walk(model):
        is_norm = path.endswith("norm") and not isinstance(parent, MultiHeadAttention)
        is_last_product = path.endswith("feed_forward.output_projection")
        if isinstance(layer, TransformerBase) or is_norm or is_last_product:
            layer.dtype_policy = "float32"
