"""Tiny generative models whose choices depend on their input."""

import numpy as np

import keras_attention as ka


def shaken(model, seed=0):
    """The model, built, with large random weights: fresh ones only repeat the last token."""
    model.build()
    generator = np.random.default_rng(seed)
    for weight in model.weights:
        if len(weight.shape) > 1:
            weight.assign(0.5 * generator.normal(size=weight.shape))
    return model


def language_model(**options):
    return shaken(ka.LanguageModel(13, 8, 2, 1, **{"tie_embeddings": False} | options))


def translator(**options):
    return shaken(ka.Seq2SeqTransformer(17, 7, 8, 2, 1, **{"tie_embeddings": False} | options))
