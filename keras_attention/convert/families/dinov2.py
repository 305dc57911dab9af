"""DINOv2 checkpoints."""

from keras_attention.convert.config import Config
from keras_attention.convert.families import vit
from keras_attention.convert.families.family import Family, Head, Recipe
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Source, blocks, module
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.models.image_encoder import ImageEncoder

_BLOCK: dict[str, Source | str] = {
    **vit.ATTENTION,
    "attention_norm": "norm1",
    "attention_output_norm": Source("layer_scale1.lambda1", ""),
    "feed_forward_norm": "norm2",
    "feed_forward_output_norm": Source("layer_scale2.lambda1", ""),
}
_PLAIN: dict[str, Source | str] = {
    "feed_forward.hidden_projection": "mlp.fc1",
    "feed_forward.output_projection": "mlp.fc2",
}
_GATED: dict[str, Source | str] = {
    "feed_forward.gate_projection": module("mlp.weights_in", part=0, part_count=2),
    "feed_forward.hidden_projection": module("mlp.weights_in", part=1, part_count=2),
    "feed_forward.output_projection": "mlp.weights_out",
}


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    if not config.replaces_dropout:
        config.require(drop_path_rate=0)
    arguments, sources = vit.common(config, patch_size=14, epsilon=1e-6)
    size, is_gated = arguments["model_size"], config.flag("use_swiglu_ffn", False)
    hidden = int(size * config.positive("mlp_ratio", 4))
    if is_gated:  # Two thirds as wide, rounded up to a multiple of 8.
        hidden = -(-(2 * hidden // 3) // 8) * 8
    activation = "silu" if is_gated else config.activation("hidden_act", "gelu")
    arguments["feed_forward"] = FeedForward(size, hidden, activation=activation, gated=is_gated)
    arguments["layer_scale"] = config.get("layerscale_value", 1.0)
    block = _BLOCK | (_GATED if is_gated else _PLAIN)
    sources |= blocks(block, arguments["layer_count"], "encoder.blocks", "encoder.layer")
    return ImageEncoder, arguments, sources


FAMILY = Family(
    _recipe,
    "dinov2.",
    vit.UNUSED,
    "Dinov2",
    lambda config: {"classification": Head({"head": "classifier"}, {"pooling": "first_and_mean"})},
    classes={"ForSequenceClassification": "Dinov2ForImageClassification"},
    renamed=vit.RENAMED,
)
