"""Position schemes: pass one as `position=` to an attention layer, a stack or a model."""

from keras_attention.core.position_bias import PositionBias
from keras_attention.positions.absolute import Learned, Sinusoidal
from keras_attention.positions.grid import RelativeGrid
from keras_attention.positions.relative import Alibi, RelativeBuckets
from keras_attention.positions.relative_vectors import RelativeVectors
from keras_attention.positions.rotary import Rotary
from keras_attention.positions.rotary_scaling import LinearScaling, Llama3Scaling, YarnScaling
from keras_attention.positions.scheme import PositionScheme

__all__ = [
    "Alibi",
    "Learned",
    "LinearScaling",
    "Llama3Scaling",
    "PositionBias",
    "PositionScheme",
    "RelativeBuckets",
    "RelativeGrid",
    "RelativeVectors",
    "Rotary",
    "Sinusoidal",
    "YarnScaling",
]
