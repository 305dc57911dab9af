"""Cast int8 weights to float32 once, when the server loads them."""

import uuid
from typing import Any

import tensorflow as tf


class _Floats(tf.saved_model.experimental.TrackableResource):
    """Filled by the SavedModel's initializer, so the files hold only the int8 values."""

    def __init__(self, codes: tf.Variable) -> None:
        super().__init__()
        self.codes, self._name = codes, f"float_weight_{uuid.uuid4().hex}"
        self._initialize()  # For the warm-up requests, which the export runs.

    def _create_resource(self) -> tf.Tensor:
        options = {"shape": self.codes.shape, "shared_name": self._name}
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, **options)

    def _initialize(self) -> None:
        value = tf.cast(self.codes, tf.float32)
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=value)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.resource_handle, dtype=tf.float32)
        return tf.ensure_shape(value, self.codes.shape)


class FloatWeights:
    """A function from an int8 Keras variable to its float32 copy. Use it in a `with` block."""

    def __init__(self) -> None:
        self._made: dict[int, _Floats] = {}

    def __call__(self, codes: Any) -> tf.Tensor:
        if id(codes) not in self._made:
            with tf.init_scope():
                self._made[id(codes)] = _Floats(codes.value)
        return self._made[id(codes)].read()

    def __enter__(self) -> "FloatWeights":
        return self

    def __exit__(self, *_: Any) -> None:
        for each in self._made.values():  # A named resource outlives its handle.
            tf.raw_ops.DestroyResourceOp(resource=each.resource_handle)
