"""The architectures of `from_huggingface`: each is a config mapping and a table of weight names."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from keras.layers import LayerNormalization, RMSNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.files import Tensors
from keras_attention.convert.rope import rotary
from keras_attention.convert.weights import Source, Table, blocks, module, table
from keras_attention.core.masks import Causal
from keras_attention.core.scores import Dot
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.language_model import LanguageModel
from keras_attention.models.seq2seq import Seq2SeqTransformer
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.positions import Learned, RelativeBuckets

Recipe: TypeAlias = tuple[type, dict[str, Any], Table]
"""A model's class, its arguments, and where its weights are."""

_HEAD = "lm_head.weight"


def _is_tied(config: Config, tensors: Tensors, embedding: str, default: bool) -> bool:
    """As in transformers, a stored head that differs from the embedding wins over the config."""
    return config.flag("tie_word_embeddings", default) and tensors.merge(embedding, _HEAD)


def _pad_token(config: Config, size: int, default: int | None, *taken: int) -> int | None:
    """A token that also begins or ends a text is real where it occurs, so it cannot be padding."""
    return next((x for x in config.tokens("pad_token_id", default, size) if x not in taken), None)


def _text_tokens(config: Config, size: int, start: int, end: int) -> dict[str, Any]:
    ends = config.tokens("eos_token_id", end, size)
    pad = _pad_token(config, size, None, *config.tokens("bos_token_id", start, size), *ends)
    return {"pad_token": pad, "end_token": _end_token(ends)}


def _end_token(ends: tuple[int, ...]) -> int | tuple[int, ...] | None:
    return ends[0] if len(ends) == 1 else ends or None


_BERT_BLOCK = {
    "attention.query_projection": "attention.self.query",
    "attention.key_projection": "attention.self.key",
    "attention.value_projection": "attention.self.value",
    "attention.output_projection": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward.hidden_projection": "intermediate.dense",
    "feed_forward.output_projection": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
_BERT = {
    "embedding": "embeddings.word_embeddings",
    "token_type_embedding": "embeddings.token_type_embeddings",
    "encoder.position": "embeddings.position_embeddings",
    "encoder.input_norm": "embeddings.LayerNorm",
}


def _bert(config: Config, tensors: Tensors) -> Recipe:
    config.require(position_embedding_type="absolute", add_cross_attention=False)
    size, depth = config.count("hidden_size", 768), config.count("num_hidden_layers", 12)
    vocabulary_size = config.count("vocab_size", 30522)
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": config.count("num_attention_heads", 12),
        "layer_count": depth,
        "feed_forward_size": config.count("intermediate_size", 3072),
        "pad_token": _pad_token(config, vocabulary_size, 0),
        "token_type_count": config.count("type_vocab_size", 2),
        "position": Learned(config.count("max_position_embeddings", 512)),
        "input_norm": True,
        "dropout": config.dropout("hidden_dropout_prob", 0.1),
        "attention": MultiHeadAttention(
            attention_dropout_probability=config.dropout("attention_probs_dropout_prob", 0.1),
            pattern=Causal() if config.flag("is_decoder", False) else None,
        ),
        "feed_forward": FeedForward(size, activation=config.activation("hidden_act", "gelu")),
        "norm": LayerNormalization(epsilon=config.positive("layer_norm_eps", 1e-12)),
    }
    sources = table(_BERT) | blocks(_BERT_BLOCK, depth, "encoder.blocks", "encoder.layer")
    return TokenEncoder, arguments, sources


_GPT2_BLOCK: dict[str, Source | str] = {
    "attention.query_projection": module("attn.c_attn", third=0, inputs_first=True),
    "attention.key_projection": module("attn.c_attn", third=1, inputs_first=True),
    "attention.value_projection": module("attn.c_attn", third=2, inputs_first=True),
    "attention.output_projection": module("attn.c_proj", inputs_first=True),
    "attention_norm": "ln_1",
    "feed_forward.hidden_projection": module("mlp.c_fc", inputs_first=True),
    "feed_forward.output_projection": module("mlp.c_proj", inputs_first=True),
    "feed_forward_norm": "ln_2",
}
_GPT2 = {
    "embedding": "wte",
    "decoder.position": "wpe",
    "decoder.final_norm": "ln_f",
    "output_projection": "lm_head",
}


def _gpt2(config: Config, tensors: Tensors) -> Recipe:
    config.require(add_cross_attention=False)
    size, depth = config.count("n_embd", 768), config.count("n_layer", 12)
    vocabulary_size, dropout = config.count("vocab_size", 50257), config.dropout("resid_pdrop", 0.1)
    if config.dropout("embd_pdrop", 0.1) != dropout:
        warnings.warn(
            f"embd_pdrop differs from resid_pdrop, but a stack has one dropout rate. In training, "
            f"both will be {dropout}.",
            stacklevel=3,
        )
    activation = config.activation("activation_function", "gelu_new")
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": config.count("n_head", 12),
        "layer_count": depth,
        "feed_forward_size": config.count("n_inner", 4 * size),
        **_text_tokens(config, vocabulary_size, 50256, 50256),
        "tie_embeddings": _is_tied(config, tensors, "wte.weight", True),
        "position": Learned(config.count("n_positions", 1024)),
        "norm_first": True,
        "dropout": dropout,
        "attention": MultiHeadAttention(
            attention_dropout_probability=config.dropout("attn_pdrop", 0.1),
            score=None if config.flag("scale_attn_weights", True) else Dot(1.0),
        ),
        "feed_forward": FeedForward(size, activation=activation),
        "norm": LayerNormalization(epsilon=config.positive("layer_norm_epsilon", 1e-5)),
    }
    sources = table(_GPT2) | blocks(_GPT2_BLOCK, depth, "decoder.blocks", "h")
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        for index in range(depth):  # To scale a block's queries is to scale its scores.
            path = f"decoder.blocks.{index}.attention.query_projection"
            sources[path] = replace(sources[path], scale=1 / (index + 1))
    return LanguageModel, arguments, sources


def _t5_stack(stack: str, depth: int, gated: bool) -> Table:
    attentions = {"attention": "SelfAttention"}
    if stack == "decoder":
        attentions["cross_attention"] = "EncDecAttention"
    block = {}
    for index, (ours, theirs) in enumerate(attentions.items()):
        block[f"{ours}_norm"] = f"layer.{index}.layer_norm"
        for part in ("query", "key", "value", "output"):
            block[f"{ours}.{part}_projection"] = f"layer.{index}.{theirs}.{part[0]}"
    last = f"layer.{len(attentions)}"
    block["feed_forward_norm"] = f"{last}.layer_norm"
    for ours, theirs in ("gate", "wi_0"), ("hidden", "wi_1" if gated else "wi"), ("output", "wo"):
        block[f"feed_forward.{ours}_projection"] = f"{last}.DenseReluDense.{theirs}"
    own = {
        "position": "block.0.layer.0.SelfAttention.relative_attention_bias",
        "final_norm": "final_layer_norm",
    }
    return table(table(own) | blocks(block, depth, "blocks", "block"), f"{stack}.", f"{stack}.")


def _t5(config: Config, tensors: Tensors) -> Recipe:
    size, depth = config.count("d_model", 512), config.count("num_layers", 6)
    vocabulary_size, dropout = (
        config.count("vocab_size", 32128),
        config.dropout("dropout_rate", 0.1),
    )
    kind = str(config.get("feed_forward_proj", "relu"))
    gated = config.flag("is_gated_act", kind.startswith("gated-"))
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    activation = config.activation("dense_act_fn", name)
    ends = config.tokens("eos_token_id", 1, vocabulary_size)
    arguments = {
        "model_size": size,
        "head_count": config.count("num_heads", 8),
        "layer_count": depth,
        "head_size": config.count("d_kv", 64),
        "feed_forward_size": config.count("d_ff", 2048),
        "pad_token": _pad_token(config, vocabulary_size, 0, *ends),
        "position": RelativeBuckets(
            config.count("relative_attention_num_buckets", 32),
            config.count("relative_attention_max_distance", 128),
        ),
        "norm_first": True,
        "dropout": dropout,
        "attention": MultiHeadAttention(
            attention_dropout_probability=dropout, use_bias=False, score=Dot(1.0)
        ),
        "feed_forward": FeedForward(
            size, activation=activation, gated=gated, use_bias=False, dropout=dropout
        ),
        "norm": RMSNormalization(epsilon=config.positive("layer_norm_epsilon", 1e-6)),
    }
    for stack in ("encoder", "decoder"):  # One that differs stays, and is refused as unused.
        tensors.merge("shared.weight", f"{stack}.embed_tokens.weight")
    sources = _t5_stack("encoder", depth, gated)
    if config.is_one_of("T5EncoderModel", "T5ForTokenClassification"):
        arguments["vocabulary_size"] = vocabulary_size
        return TokenEncoder, arguments, sources | table({"embedding": "shared"})

    # transformers 4 says "do not scale" by not tying; transformers 5 has a key for it.
    scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    decoder_depth = config.count("num_decoder_layers", depth)
    arguments.update(
        encoder_vocabulary_size=vocabulary_size,
        decoder_vocabulary_size=vocabulary_size,
        decoder_layer_count=decoder_depth,
        start_token=config.get("decoder_start_token_id", config.get("pad_token_id", 0)),
        end_token=_end_token(ends),
        share_embeddings=True,
        tie_embeddings=_is_tied(config, tensors, "shared.weight", True),
        logit_scale=size**-0.5 if scaled else 1.0,
    )
    sources |= table({"decoder_embedding": "shared", "output_projection": "lm_head"})
    return Seq2SeqTransformer, arguments, sources | _t5_stack("decoder", decoder_depth, gated)


_LLAMA_BLOCK = {
    "attention.query_projection": "self_attn.q_proj",
    "attention.key_projection": "self_attn.k_proj",
    "attention.value_projection": "self_attn.v_proj",
    "attention.output_projection": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "feed_forward.gate_projection": "mlp.gate_proj",
    "feed_forward.hidden_projection": "mlp.up_proj",
    "feed_forward.output_projection": "mlp.down_proj",
    "feed_forward_norm": "post_attention_layernorm",
}


def _llama(config: Config, tensors: Tensors) -> Recipe:
    config.require(sliding_window=None, attention_chunk_size=None)
    size, depth = config.count("hidden_size", 4096), config.count("num_hidden_layers", 32)
    vocabulary_size, heads = (
        config.count("vocab_size", 32000),
        config.count("num_attention_heads", 32),
    )
    tied = _is_tied(config, tensors, "embed_tokens.weight", False)
    predicts = tied or _HEAD in tensors.shapes or config.is_one_of("LlamaForCausalLM")
    arguments = {
        "vocabulary_size": vocabulary_size,
        "model_size": size,
        "head_count": heads,
        "layer_count": depth,
        "head_size": config.count("head_dim", size // heads),
        "feed_forward_size": config.count("intermediate_size", 11008),
        **_text_tokens(config, vocabulary_size, 1, 2),
        "position": rotary(config),
        "norm_first": True,
        "dropout": config.dropout("", 0.0),  # Llama has none here, unless the caller asks.
        "attention": MultiHeadAttention(
            key_value_head_count=config.count("num_key_value_heads", heads),
            attention_dropout_probability=config.dropout("attention_dropout", 0.0),
            use_bias=config.flag("attention_bias", False),
            pattern=Causal(),
        ),
        "feed_forward": FeedForward(
            size,
            activation=config.activation("hidden_act", "silu"),
            gated=True,
            use_bias=config.flag("mlp_bias", False),
        ),
        "norm": RMSNormalization(epsilon=config.positive("rms_norm_eps", 1e-6)),
    }
    stack = "decoder" if predicts else "encoder"
    own = {
        "embedding": "embed_tokens",
        f"{stack}.final_norm": "norm",
        "output_projection": "lm_head",
    }
    sources = table(own) | blocks(_LLAMA_BLOCK, depth, f"{stack}.blocks", "layers")
    if predicts:
        return LanguageModel, {**arguments, "tie_embeddings": tied}, sources
    del arguments["end_token"]  # With nothing to compute logits from, it is a causal encoder.
    return TokenEncoder, arguments, sources


@dataclass(frozen=True)
class Architecture:
    recipe: Callable[[Config, Tensors], Recipe]
    prefix: str  # Before the body's names, in a model with a head.
    strays: str  # Matches the tensors that files hold and that transformers does not use either.


ARCHITECTURES = {
    "bert": Architecture(_bert, "bert.", r"embeddings\.(position|token_type)_ids"),
    "gpt2": Architecture(_gpt2, "transformer.", r"h\.\d+\.attn\.(masked_)?bias"),
    "llama": Architecture(_llama, "model.", r".*rotary_emb\.inv_freq"),
    "t5": Architecture(_t5, "transformer.", r".*EncDecAttention\.relative_attention_bias\.weight"),
}
