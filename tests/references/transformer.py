"""Shumai's Transformer layers and stacks, with the modern options."""

from dataclasses import dataclass, field, replace

import numpy as np

from tests.references.basics import dense, layer_norm, relu, softmax
from tests.references.multi_head import MultiHead, dot_score
from tests.references.positions import NoPosition, Sinusoidal


def dot_product_attention(query, key, value, allowed=True):
    return softmax(dot_score(None, query, key), allowed) @ value


def feed_forward(w, x, activation=relu, gated=False):
    hidden = dense(w["hidden_projection"], x)
    hidden = activation(dense(w["gate_projection"], x)) * hidden if gated else activation(hidden)
    return dense(w["output_projection"], hidden)


@dataclass
class Block:
    """An encoder layer; with a causal attention, a decoder layer."""

    attention: MultiHead
    cross_attention: MultiHead | None = None
    feed_forward: object = feed_forward
    norm: object = layer_norm
    norm_first: bool = False
    norm_outputs: bool = False
    attention_norm: bool = True

    def __call__(self, w, x, encoder_output=None, *, cross_allowed=True, **options):
        def residual(name, x, *arguments, **options):
            def norm(x):
                is_left_out = name == "attention" and not self.attention_norm
                return x if is_left_out else self.norm(w[f"{name}_norm"], x)

            sublayer = getattr(self, name)
            change = sublayer(w[name], norm(x) if self.norm_first else x, *arguments, **options)
            if self.norm_outputs:
                change = self.norm(w[f"{name}_output_norm"], change)
            return x + change if self.norm_first else norm(x + change)

        x = residual("attention", x, **options)
        if self.cross_attention:
            x = residual("cross_attention", x, encoder_output, allowed=cross_allowed)
        return residual("feed_forward", x)


@dataclass
class Stack:
    """Blocks under one position scheme, which reaches self-attention only."""

    block: Block
    position: NoPosition = field(default_factory=Sinusoidal)
    input_norm: bool = False
    final_norm: bool = False

    def __call__(self, w, x, encoder_output=None, *, positions=None, **options):
        positions = np.arange(x.shape[-2]) if positions is None else positions
        block = replace(self.block, attention=replace(self.block.attention, position=self.position))
        x = self.position.add(w.get("position"), x, positions)
        if self.input_norm:
            x = block.norm(w["input_norm"], x)
        for own in w["blocks"]:
            shared = {**own, "attention": {**own["attention"], "position": w.get("position")}}
            x = block(shared, x, encoder_output, positions=positions, **options)
        return block.norm(w["final_norm"], x) if self.final_norm else x
