"""torch's attention and Transformer modules as this package's layers."""

import sys
from typing import Any

import keras

from keras_attention.convert import weights
from keras_attention.convert.activations import tanh_gelu
from keras_attention.convert.weights import Source, Table
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.layers.transformer import blocks, stacks

_KINDS = {
    "MultiheadAttention": MultiHeadAttention,
    "TransformerEncoderLayer": blocks.TransformerEncoderLayer,
    "TransformerDecoderLayer": blocks.TransformerDecoderLayer,
    "TransformerEncoder": stacks.TransformerEncoder,
    "TransformerDecoder": stacks.TransformerDecoder,
}
_ACTIVATIONS = (
    "ReLU",
    "ReLU6",
    "GELU",
    "SiLU",
    "SELU",
    "Mish",
    "Tanh",
    "Sigmoid",
    "Softplus",
    "ELU",
)
_STEPS = ("forward", "_sa_block", "_mha_block", "_ff_block")  # The methods that compute an output.


def from_torch(module: Any, *, dtype: Any = None, name: str | None = None) -> keras.Layer:
    """A built layer with the options and a copy of the weights of a torch module, on any backend.

    The layer is called in this package's way: the batch comes first whatever `batch_first` was,
    True in a mask means attend, and a decoder is always causal. A stack adds no positions, just as
    torch's does not.

    Args:
        module: an `nn.MultiheadAttention`, `nn.TransformerEncoderLayer`, `nn.TransformerEncoder`,
            `nn.TransformerDecoderLayer` or `nn.TransformerDecoder`.
        dtype: a Keras dtype policy; by default the dtype of the module's weights.
        name: the layer's name.

    Example:
        >>> import torch  # doctest: +SKIP
        >>> module = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)  # doctest: +SKIP
        >>> tuple(ka.from_torch(module)(np.ones((2, 5, 8), "float32")).shape)  # doctest: +SKIP
        (2, 5, 8)
    """
    kind = _kind("module", module, *_KINDS)
    weights.check_dtype(dtype)
    state = module.state_dict()
    stored = str(next(module.parameters()).dtype).removeprefix("torch.")
    common = {"dtype": dtype or stored, "name": name}
    if kind == "MultiheadAttention":
        widths = module.embed_dim, module.kdim, module.vdim
        sizes = module.num_heads, module.head_dim
        layer = _KINDS[kind](*sizes, output_size=widths[0], **_options(module), **common)
        layer.build(*((None, None, width) for width in widths))
        sources = _attention_sources(module)
    else:
        arguments, sources = (_block if kind.endswith("Layer") else _stack)(module, kind)
        layer = _KINDS[kind](**arguments, **common)
        layer.build()
    shapes = {key: tuple(x.shape) for key, x in state.items()}
    weights.fill(layer, sources, shapes, lambda key: state[key].cpu().double().numpy(), kind)
    return layer


def _kind(argument: str, module: Any, *names: str) -> str:
    """Which of these classes of `torch.nn` computes `module`'s output."""
    nn = sys.modules.get("torch.nn")  # A torch module implies that torch is imported.
    for name in names if nn else ():
        kind = getattr(nn, name)
        if getattr(type(module), "forward", None) is not kind.forward:
            continue
        for step in _STEPS:
            if step in vars(module) or getattr(type(module), step, 0) is not getattr(kind, step, 0):
                raise ValueError(
                    f"{argument} must compute what torch.nn.{name} does. "
                    f"Received a {type(module).__name__} that replaces {step}."
                )
        return name
    hint = " Convert its encoder and its decoder, each by itself." * hasattr(module, "encoder")
    raise ValueError(
        f"{argument} must be one of torch.nn's {', '.join(names)}, with torch's own forward. "
        f"Received {type(module).__name__}.{hint}"
    )


def _options(attention: Any) -> dict[str, Any]:
    _kind("A layer's attention", attention, "MultiheadAttention")
    added = {"add_bias_kv": attention.bias_k is not None, "add_zero_attn": attention.add_zero_attn}
    for option, is_on in added.items():
        if is_on:
            raise ValueError(f"{option}=True is not supported: it adds a key that is no token.")
    has_bias = attention.in_proj_bias is not None
    return {"attention_dropout_probability": attention.dropout, "use_bias": has_bias}


def _attention_sources(attention: Any) -> Table:
    sources = {"output_projection": weights.module("out_proj")}
    for third, part in enumerate(("query", "key", "value")):
        is_joined = attention.in_proj_weight is not None
        weight = "in_proj_weight" if is_joined else f"{part[0]}_proj_weight"
        sources[f"{part}_projection"] = Source(weight, "in_proj_bias", third, is_joined=is_joined)
    return sources


def _norm(norm: Any) -> keras.Layer:
    kind = _kind("A norm", norm, "LayerNorm", "RMSNorm")
    if len(norm.normalized_shape) != 1:
        raise ValueError(f"A norm's normalized_shape must have one axis. Received {norm!r}.")
    if kind == "RMSNorm":
        if norm.weight is None:
            raise ValueError(f"An RMSNorm must have elementwise_affine=True. Received {norm!r}.")
        torch = sys.modules["torch"]
        return keras.layers.RMSNormalization(epsilon=norm.eps or torch.finfo(torch.float32).eps)
    parts = {"center": norm.bias is not None, "scale": norm.weight is not None}
    return keras.layers.LayerNormalization(epsilon=norm.eps, **parts)


def _activation(activation: Any) -> Any:
    torch = sys.modules["torch"]
    if activation is torch.nn.functional.leaky_relu or type(activation) is torch.nn.LeakyReLU:
        return keras.layers.LeakyReLU(getattr(activation, "negative_slope", 0.01))
    if type(activation) is torch.nn.GELU and activation.approximate == "tanh":
        return tanh_gelu
    for name in _ACTIVATIONS:
        default = getattr(torch.nn, name)()
        functions = [getattr(home, name.lower(), None) for home in (torch, torch.nn.functional)]
        options = set(getattr(default, "__constants__", ())) - {"inplace"}
        has_defaults = all(getattr(activation, x, None) == getattr(default, x) for x in options)
        if activation in functions or (type(activation) is type(default) and has_defaults):
            return name.lower()
    raise ValueError(
        f"activation must be LeakyReLU or one of {_ACTIVATIONS}, as a module or as torch's "
        f"function. Received {activation!r}."
    )


def _block(block: Any, kind: str) -> tuple[dict[str, Any], Table]:
    attentions = {"attention": "self_attn"}
    if "Decoder" in kind:
        attentions["cross_attention"] = "multihead_attn"
    linears = {"hidden_projection": "linear1", "output_projection": "linear2"}
    sources = weights.table(linears, "feed_forward.")
    arguments: dict[str, Any] = {}
    for ours, theirs in attentions.items():
        attention = getattr(block, theirs)
        arguments[ours] = MultiHeadAttention(attention.num_heads, **_options(attention))
        sources |= weights.table(_attention_sources(attention), f"{ours}.", f"{theirs}.")
    steps = dict(enumerate((*attentions, "feed_forward"), start=1))
    sources |= weights.table({f"{step}_norm": f"norm{index}" for index, step in steps.items()})
    for part in ("norm", "dropout"):
        _require_alike(f"A layer's {part}s", [getattr(block, f"{part}{index}") for index in steps])
    for part in ("linear1", "linear2", "dropout", "dropout1"):
        _kind(f"A layer's {part}", getattr(block, part), part.rstrip("12").title())
    size, has_bias = block.linear1.in_features, block.linear1.bias is not None
    activation, rate = _activation(block.activation), block.dropout.p
    arguments.update(
        model_size=size,
        head_count=block.self_attn.num_heads,
        feed_forward_size=block.linear1.out_features,
        dropout=block.dropout1.p,
        norm_first=block.norm_first,
        norm=_norm(block.norm1),
        feed_forward=FeedForward(size, activation=activation, use_bias=has_bias, dropout=rate),
    )
    return arguments, sources


def _stack(stack: Any, kind: str) -> tuple[dict[str, Any], Table]:
    for block in stack.layers:
        _kind(f"A layer of a {kind}", block, f"{kind}Layer")
    _require_alike("A stack's layers", list(stack.layers))
    arguments, each = _block(stack.layers[0], kind)
    final_norm = False if stack.norm is None else _norm(stack.norm)
    arguments.update(layer_count=len(stack.layers), position=None, final_norm=final_norm)
    arguments["input_dropout"] = 0.0
    sources = weights.blocks(each, len(stack.layers), "blocks", "layers")
    return arguments, sources | weights.table({"final_norm": "norm"})


def _require_alike(what: str, modules: list[Any]) -> None:
    """One template makes them all here, so all their options must be the same."""

    def options(module: Any) -> list[Any]:
        public = ({k: x for k, x in vars(part).items() if k[0] != "_"} for part in module.modules())
        return [*map(type, module.modules()), *(x | {"training": None} for x in public)]

    for index, module in enumerate(modules):
        if options(module) != options(modules[0]):
            raise ValueError(f"{what} must have the same options, but 0 and {index} differ.")
