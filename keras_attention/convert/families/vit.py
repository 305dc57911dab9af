"""ViT checkpoints."""

from typing import Any

from keras.layers import LayerNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families.family import Family, Head, Recipe
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, Table, blocks, module, table
from keras_attention.core.masks import grids
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.image_encoder import ImageEncoder

ATTENTION = {
    **{f"attention.{x}_projection": f"attention.attention.{x}" for x in ("query", "key", "value")},
    "attention.output_projection": "attention.output.dense",
}
_BLOCK = {
    **ATTENTION,
    "attention_norm": "layernorm_before",
    "feed_forward.hidden_projection": "intermediate.dense",
    "feed_forward.output_projection": "output.dense",
    "feed_forward_norm": "layernorm_after",
}
RENAMED = {
    r"attention\.attention\.(q|k|v)(uery|ey|alue)": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
}
_OWN_RENAMED = {
    r"encoder\.layer\.": "layers.",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
UNUSED = r"embeddings\.mask_token"


def common(config: Config, patch_size: int, epsilon: float) -> tuple[dict[str, Any], Table]:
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


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    arguments, sources = common(config, patch_size=16, epsilon=1e-12)
    arguments["feed_forward"] = FeedForward(
        arguments["model_size"],
        config.count("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu"),
    )
    sources |= blocks(_BLOCK, arguments["layer_count"], "encoder.blocks", "encoder.layer")
    return ImageEncoder, arguments, sources


FAMILY = Family(
    _recipe,
    "vit.",
    UNUSED,
    "ViT",
    lambda config: {"classification": Head({"head": "classifier"}, {"pooling": "first"})},
    classes={"ForSequenceClassification": "ViTForImageClassification"},
    renamed=RENAMED | _OWN_RENAMED,
)
