"""The three models, on one unpadded sequence of tokens, and their loss."""

from dataclasses import dataclass

import numpy as np

from tests.references.basics import dense, softmax
from tests.references.positions import Sinusoidal
from tests.references.transformer import Stack


@dataclass
class Model:
    encoder: Stack | None = None
    decoder: Stack | None = None
    scale_embeddings: bool | None = None
    logit_scale: float = 1.0

    def _embed(self, table, tokens, stack):
        scaled = self.scale_embeddings
        scaled = isinstance(stack.position, Sinusoidal) if scaled is None else scaled
        return table["embeddings"][tokens] * table["embeddings"].shape[1] ** (0.5 * scaled)

    def _logits(self, w, table, states):
        if "output_projection" in w:
            return self.logit_scale * dense(w["output_projection"], states)
        return self.logit_scale * states @ table["embeddings"].T

    def token_encoder(self, w, tokens, token_types=None):
        x = self._embed(w["embedding"], tokens, self.encoder)
        if token_types is not None:
            x = x + w["token_type_embedding"]["embeddings"][token_types]
        return self.encoder(w["encoder"], x)

    def language_model(self, w, tokens):
        states = self.decoder(w["decoder"], self._embed(w["embedding"], tokens, self.decoder))
        return self._logits(w, w["embedding"], states)

    def seq2seq(self, w, encoder_tokens, decoder_tokens):
        x = self._embed(w["encoder_embedding"], encoder_tokens, self.encoder)
        y = self._embed(w["decoder_embedding"], decoder_tokens, self.decoder)
        states = self.decoder(w["decoder"], y, self.encoder(w["encoder"], x))
        return self._logits(w, w["decoder_embedding"], states)


def cross_entropy(logits, labels):
    """The loss of each label."""
    return -np.log(np.take_along_axis(softmax(logits), labels[..., None], -1)[..., 0])
