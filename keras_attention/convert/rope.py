"""A config's rotary settings, in the forms that transformers 4 and 5 write."""

import math

from keras_attention.convert.config import Config
from keras_attention.positions import LinearScaling, Llama3Scaling, Rotary, YarnScaling

_ORIGINAL_LENGTH = "original_max_position_embeddings"


def rotary(config: Config) -> Rotary:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(key, {}), dict):
        raise ValueError(f"{key} in {config.origin} must be an object. Received {given!r}.")
    rope = Config(given, f"{key} of {config.origin}")
    for holder in (config, rope):
        holder.require(partial_rotary_factor=1.0, rope_interleaved=False, truncate=True)
    base = rope.positive("rope_theta", config.get("rope_theta", 10_000.0))
    kinds = "default", "linear", "llama3", "yarn"
    kind = rope.choice("rope_type", rope.get("type", "default"), *kinds)
    if kind == "default":
        return Rotary(base)
    if kind == "linear":
        return Rotary(base, scaling=LinearScaling(rope.positive("factor")))

    length = config.count("max_position_embeddings", 2048)
    original = config.count(_ORIGINAL_LENGTH, rope.count(_ORIGINAL_LENGTH, length))
    if kind == "llama3":
        factor, low, high = map(rope.positive, ("factor", "low_freq_factor", "high_freq_factor"))
        return Rotary(base, scaling=Llama3Scaling(factor, low, high, original))

    factor, magnitude = rope.positive("factor", length / original), rope.get("attention_factor")
    if magnitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(factor, 1))
        magnitude = (1 + growth * rope.get("mscale")) / (1 + growth * rope.get("mscale_all_dim"))
    turns = rope.positive("beta_fast", 32.0), rope.positive("beta_slow", 1.0)
    return Rotary(base, scaling=YarnScaling(factor, original, *turns, magnitude))


def rotary_for_layer(config: Config, layer_type: str, base: float, is_scaled: bool) -> Rotary:
    """Where each type of layer has settings of its own. `base` is that of the older form."""
    by_type, scaling = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    if not (isinstance(by_type, dict) and isinstance(scaling, dict)) or "rope_type" in by_type:
        raise ValueError(f"rope_parameters in {config.origin} must be objects by type of layer.")
    own = (by_type.get(layer_type) or {}) | (scaling if is_scaled else {})
    if is_scaled and "type" in scaling and "rope_type" not in scaling:
        own["rope_type"] = scaling["type"]
    return rotary(config.changed(rope_scaling=None, rope_parameters=own, rope_theta=base))
