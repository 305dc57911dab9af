"""One decoding loop, and the strategies that choose its tokens. It knows no layer."""

from keras_attention.decoding.beam import Beam
from keras_attention.decoding.loop import Generation, generate, generate_candidates
from keras_attention.decoding.sample import Sample
from keras_attention.decoding.strategy import Choice, Greedy, Strategy

__all__ = [
    "Beam",
    "Choice",
    "Generation",
    "Greedy",
    "Sample",
    "Strategy",
    "generate",
    "generate_candidates",
]
