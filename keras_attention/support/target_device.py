"""`tuned_for`: the kind of device that the program being traced will run on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.support import checks

DEVICES = ("cpu", "gpu", "tpu", "portable")

# The open blocks of all threads, the latest last, each under a key of its own.
_open: dict[object, tuple[threading.Thread, str | None]] = {}


@contextmanager
def tuned_for(device: str) -> Iterator[None]:
    """Compute attention as suits `device`, in all that this thread runs or traces in the block.

    Outside such a block, the backend's default device decides. The choice moves no work to the
    device, and changes results by rounding only, though dropout may draw other masks.

    Args:
        device: `"cpu"`, `"gpu"`, `"tpu"`, or `"portable"`, which uses only ops that LiteRT and ONNX
            have. With no GPU present, `"gpu"` assumes an NVIDIA card of the Ampere generation,
            and a program that then takes cuDNN can be compiled for a card but not run.

    Example:
        >>> layer = ka.MultiHeadAttention(2, 8, name="attention")
        >>> with ka.tuned_for("tpu"):
        ...     path, reason = ka.attention_paths(layer, np.ones((1, 1100, 4)))["attention"]
        >>> path
        'strips'
    """
    with targeting(checks.choice("device", device, *DEVICES)):
        yield


@contextmanager
def targeting(device: str | None) -> Iterator[None]:
    """Make `target_device` give `device`, as for work that runs again after its block has ended."""
    key = object()
    _open[key] = threading.current_thread(), device
    try:
        with backend.traces_apart(device):
            yield
    finally:
        del _open[key]


def target_device() -> str | None:
    """The device of the innermost `tuned_for` block; None outside any."""
    blocks = list(_open.copy().values())  # Another thread may open or close one meanwhile.
    own = [device for thread, device in blocks if thread is threading.current_thread()]
    if blocks and not own and backend.may_be_replica_thread():
        return blocks[-1][1]  # A strategy traces each replica in a thread of its own.
    return own[-1] if own else None


def device_for(x: Tensor) -> str:
    """The kind of device that work on `x` should suit."""
    return target_device() or backend.device_of(x)


def device_integer() -> str:
    """The dtype for arithmetic on many integers. Without XLA, TensorFlow does int32 on the host."""
    dtype = backend.GPU_INTEGER
    return dtype if dtype != "int32" and device_for(None) == "gpu" else "int32"


def on_device(x: Tensor) -> Tensor:
    """An int32 tensor as `device_integer()`; any other as it is."""
    dtype = device_integer()
    is_moved = dtype != "int32" and ops.is_tensor(x) and checks.dtype_of(x) == "int32"
    return ops.cast(x, dtype) if is_moved else x


def is_portable() -> bool:
    """Whether only ops that LiteRT and ONNX have may be used."""
    return target_device() == "portable"
