"""One decoding loop, and the strategies and rules that choose its tokens. It knows no layer."""

from keras_attention.decoding.beam import Beam
from keras_attention.decoding.loop import generate, generate_candidates
from keras_attention.decoding.one_of import OneOf
from keras_attention.decoding.prefix_cache import PrefixCache
from keras_attention.decoding.rules import (
    Force,
    MinLength,
    NoRepeatNgram,
    RepetitionPenalty,
    Rule,
    Suppress,
    Text,
)
from keras_attention.decoding.sample import Sample
from keras_attention.decoding.search import Generation
from keras_attention.decoding.strategy import Choice, Greedy, Strategy

__all__ = [
    "Beam",
    "Choice",
    "Force",
    "Generation",
    "Greedy",
    "MinLength",
    "NoRepeatNgram",
    "OneOf",
    "PrefixCache",
    "RepetitionPenalty",
    "Rule",
    "Sample",
    "Strategy",
    "Suppress",
    "Text",
    "generate",
    "generate_candidates",
]
