"""ViT checkpoints, and those of its variant DINOv2."""

from typing import Any

from keras.layers import LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families.family import Family, Head, Recipe, attention_names
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, Table, blocks, module, table
from keras_attention.core.masks import grids
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.image_encoder import ImageEncoder

_ATTENTION = attention_names(
    "attention", "attention.query", "attention.key", "attention.value", "output.dense"
)
_VIT_BLOCK = {
    **_ATTENTION,
    "attention_norm": "layernorm_before",
    "feed_forward.hidden_projection": "intermediate.dense",
    "feed_forward.output_projection": "output.dense",
    "feed_forward_norm": "layernorm_after",
}
_DINOV2_BLOCK: dict[str, Source | str] = {
    **_ATTENTION,
    "attention_norm": "norm1",
    "attention_output_norm": Source("layer_scale1.lambda1", ""),
    "feed_forward.hidden_projection": "mlp.fc1",
    "feed_forward.output_projection": "mlp.fc2",
    "feed_forward_norm": "norm2",
    "feed_forward_output_norm": Source("layer_scale2.lambda1", ""),
}
_DINOV2_GATED: dict[str, Source | str] = {
    "feed_forward.gate_projection": module("mlp.weights_in", part=0, part_count=2),
    "feed_forward.hidden_projection": module("mlp.weights_in", part=1, part_count=2),
    "feed_forward.output_projection": "mlp.weights_out",
}
_RENAMED = {
    r"attention\.attention\.(q|k|v)(uery|ey|alue)": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
}
_VIT_RENAMED = _RENAMED | {
    r"encoder\.layer\.": "layers.",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
_UNUSED = r"embeddings\.mask_token"


def _common(config: Config, patch_size: int, epsilon: float) -> tuple[dict[str, Any], Table]:
    """All but the feed-forward and the blocks' names, which is where DINOv2 differs."""
    size, patch = config.count("hidden_size", 768), config.count("patch_size", patch_size)
    sides, channels = config.get("image_size", 224), config.count("num_channels", 3)
    sides = sides if isinstance(sides, list) else [sides] * 2
    sides = grids.checked_shape(f"image_size in {config.origin}", sides)
    grid = [side // patch for side in sides]
    arguments = {
        "image_size": tuple(count * patch for count in grid),
        "patch_size": patch,
        "model_size": size,
        "head_count": config.count("num_attention_heads", 12),
        "layer_count": config.count("num_hidden_layers", 12),
        "channel_count": channels,
        "dropout": config.dropout("hidden_dropout_prob", 0.0),
        "attention": MultiHeadAttention(
            attention_dropout_probability=config.dropout("attention_probs_dropout_prob", 0.0),
            use_bias=config.flag("qkv_bias", True),
            use_output_bias=True,
        ),
        "norm": LayerNormalization(epsilon=config.positive("layer_norm_eps", epsilon)),
    }
    position_shape = 1, grid[0] * grid[-1] + 1, size
    outside: dict[str, Source | str] = {
        "patch_projection": module(
            "embeddings.patch_embeddings.projection", shape=(size, channels, patch, patch)
        ),
        "class_embedding": Source("embeddings.cls_token", "", shape=(1, 1, size)),
        "position_embedding": Source("embeddings.position_embeddings", "", shape=position_shape),
        "encoder.final_norm": "layernorm",
    }
    return arguments, table(outside)


def _vit(config: Config, tensors: Tensors) -> Recipe:
    arguments, sources = _common(config, patch_size=16, epsilon=1e-12)
    size, hidden = arguments["model_size"], config.count("intermediate_size", 3072)
    activation = config.activation("hidden_act", "gelu")
    arguments["feed_forward"] = FeedForward(size, hidden, activation=activation)
    sources |= blocks(_VIT_BLOCK, arguments["layer_count"], "encoder.blocks", "encoder.layer")
    return ImageEncoder, arguments, sources


def _dinov2(config: Config, tensors: Tensors) -> Recipe:
    config.require_no_dropout(drop_path_rate=0)
    arguments, sources = _common(config, patch_size=14, epsilon=1e-6)
    size, is_gated = arguments["model_size"], config.flag("use_swiglu_ffn", False)
    hidden = int(size * config.positive("mlp_ratio", 4))
    if is_gated:  # Two thirds as wide, rounded up to a multiple of 8.
        hidden = -(-(2 * hidden // 3) // 8) * 8
    activation = "silu" if is_gated else config.activation("hidden_act", "gelu")
    arguments["feed_forward"] = FeedForward(size, hidden, activation=activation, gated=is_gated)
    arguments["layer_scale"] = config.get("layerscale_value", 1.0)
    block = _DINOV2_BLOCK | (_DINOV2_GATED if is_gated else {})
    sources |= blocks(block, arguments["layer_count"], "encoder.blocks", "encoder.layer")
    return ImageEncoder, arguments, sources


VIT = Family(
    _vit,
    "vit.",
    _UNUSED,
    "ViT",
    lambda config: {"classification": Head({"head": "classifier"}, {"pooling": "first"})},
    classes={"ForSequenceClassification": "ViTForImageClassification"},
    renamed=_VIT_RENAMED,
)
DINOV2 = Family(
    _dinov2,
    "dinov2.",
    _UNUSED,
    "Dinov2",
    lambda config: {"classification": Head({"head": "classifier"}, {"pooling": "first_and_mean"})},
    classes={"ForSequenceClassification": "Dinov2ForImageClassification"},
    renamed=_RENAMED,
)
