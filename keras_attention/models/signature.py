"""`Signature`: all that serving knows of one of this package's models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from keras_attention.backend.types import Shape, Tensor
from keras_attention.generation.inputs import Input


class Output(NamedTuple):
    """One output of an export. Along an axis of free size, it has an entry for each token."""

    compute: Callable[[Tensor], Tensor] = lambda x: x  # From what the model returns.
    padding: float = 0  # Its value at padding.
    names: Sequence[str] | None = None  # It is an index into these, and -1 stands for "".


@dataclass(frozen=True)
class Signature:
    # By their names in the model's dict. Outputs for each token follow the last input.
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    # From that dict to the model's result. The flag promises no row wider than `max_length`.
    call: Callable[[dict[str, Tensor], bool], Tensor]
    is_of_prompts: bool = False  # Whether its texts are continued, so that none may be cut.
    max_length: int | None = None  # The model's learned positions.
    token_type_count: int | None = None
    # Further floats in that dict, which a request sends as they are, also beside a text.
    row_inputs: dict[str, Shape] = field(default_factory=dict)
    answers: str = ""  # "classes", "entities", "span", "masks" or "embedding", for a task.
    # `call` in two parts, to states for each token and from any of those to logits.
    in_two: (
        tuple[Callable[[dict[str, Tensor], bool], Tensor], Callable[[Tensor], Tensor]] | None
    ) = None


@runtime_checkable
class HasSignature(Protocol):
    def _signature(self) -> Signature: ...
