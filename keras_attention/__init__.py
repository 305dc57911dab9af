"""Attention and Transformer layers for Keras 3: exact masks, linear memory, and servable.

import keras_attention as ka
"""

from keras_attention import backend, decoding, drop_in, generation, positions, text  # noqa: F401 (backend checks Keras first)
from keras_attention.convert.export import to_huggingface
from keras_attention.convert.huggingface import from_huggingface
from keras_attention.convert.keras_layers import from_keras
from keras_attention.convert.peft import load_lora, save_lora
from keras_attention.convert.torch_modules import from_torch
from keras_attention.core import masks, scores
from keras_attention.core.attend import attend
from keras_attention.decoding import Generation
from keras_attention.generation.generative import Generative
from keras_attention.inspection.maps import attention_maps
from keras_attention.inspection.paths import attention_paths
from keras_attention.inspection.plot import plot_attention
from keras_attention.layers.adaptive_norm import AdaptiveNorm
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.layer_scale import LayerScale
from keras_attention.layers.lora import enable_lora, merge_lora
from keras_attention.layers.multi_head import AttentionInput, MultiHeadAttention
from keras_attention.layers.pooling import AttentionPooling
from keras_attention.layers.soft.attention import GlobalSoftAttention
from keras_attention.layers.soft.multi_headed import MultiHeadedAttention
from keras_attention.layers.soft.recurrent_decoder import AttentionDecoder
from keras_attention.layers.soft.scores import (
    ConcatSoftAttention,
    DotProductSoftAttention,
    GeneralizedDotProductSoftAttention,
)
from keras_attention.layers.transformer.attention import (
    TransformerDotProductAttention,
    TransformerMultiheadAttention,
    TransformerPositionalEncoding,
)
from keras_attention.layers.transformer.blocks import (
    TransformerDecoderLayer,
    TransformerEncoderLayer,
)
from keras_attention.layers.transformer.stacks import TransformerDecoder, TransformerEncoder
from keras_attention.layers.weight_decay import unregularized_weights
from keras_attention.models.image_encoder import ImageEncoder
from keras_attention.models.language_model import LanguageModel
from keras_attention.models.seq2seq import Seq2SeqTransformer
from keras_attention.models.speech_to_text import SpeechToText
from keras_attention.models.tasks.classifiers import Classifier, TokenClassifier
from keras_attention.models.tasks.masked_language_model import MaskedLanguageModel
from keras_attention.models.tasks.sentence_encoder import SentenceEncoder
from keras_attention.models.tasks.span_extractor import SpanExtractor
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.models.token_model import TokenModel
from keras_attention.serving.export import export_saved_model
from keras_attention.serving.pipeline import Pipeline
from keras_attention.support.public_paths import publish as _publish
from keras_attention.support.target_device import tuned_for
from keras_attention.training import losses
from keras_attention.training.packing import pack
from keras_attention.training.sharding import layout_map

__version__ = "0.1.0"

__all__ = [
    "AdaptiveNorm",
    "AttentionDecoder",
    "AttentionInput",
    "AttentionPooling",
    "Classifier",
    "ConcatSoftAttention",
    "DotProductSoftAttention",
    "FeedForward",
    "GeneralizedDotProductSoftAttention",
    "Generation",
    "Generative",
    "GlobalSoftAttention",
    "ImageEncoder",
    "LanguageModel",
    "LayerScale",
    "MaskedLanguageModel",
    "MultiHeadAttention",
    "MultiHeadedAttention",
    "Pipeline",
    "SentenceEncoder",
    "Seq2SeqTransformer",
    "SpanExtractor",
    "SpeechToText",
    "TokenClassifier",
    "TokenEncoder",
    "TokenModel",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerDotProductAttention",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "TransformerMultiheadAttention",
    "TransformerPositionalEncoding",
    "attend",
    "attention_maps",
    "attention_paths",
    "decoding",
    "drop_in",
    "enable_lora",
    "export_saved_model",
    "from_huggingface",
    "from_keras",
    "from_torch",
    "generation",
    "layout_map",
    "load_lora",
    "losses",
    "masks",
    "merge_lora",
    "pack",
    "plot_attention",
    "positions",
    "save_lora",
    "scores",
    "text",
    "to_huggingface",
    "tuned_for",
    "unregularized_weights",
]

_publish(__name__)
