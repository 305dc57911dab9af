"""XLA's custom calls for cuDNN's flash attention, on tensors `[B,heads,L,H]` of static shapes.

No pass of XLA makes these calls by itself. Its `cudnn_custom_call_compiler.cc` reads them, and the
tests compare them with those that JAX emits.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_attention.backend.types import Tensor

# For each product of a pass, the axis that it sums over in its left and in its right factor.
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {
    "bmm1_grad_gemm1": (2, 2),
    "bmm1_grad_gemm2": (3, 2),
    "bmm2_grad_gemm1": (2, 2),
    "bmm2_grad_gemm2": (3, 3),
}


class Kernel(NamedTuple):
    """One variant. `lengths` is empty, or `[B]` for the queries and for the keys."""

    scale: float
    causal: bool
    left: int | None  # How many keys before its own a query sees.

    def forward(self, heads: Sequence[Tensor], lengths: Sequence[Tensor]) -> list[Tensor]:
        """The context, and the softmax's statistics `[B,N,F]`. `heads` are query, key and value."""
        results = [tf.TensorSpec.from_tensor(heads[0]), tf.TensorSpec(heads[0].shape[:3])]
        config = self._config(heads, lengths, _FORWARD)
        return custom_call("__cudnn$fmhaSoftmax", [*heads, *lengths], results, config)

    def backward(self, tensors: Sequence[Tensor], lengths: Sequence[Tensor]) -> list[Tensor]:
        """The heads' gradients, from the heads, the statistics, the upstream and the context."""
        results = [*map(tf.TensorSpec.from_tensor, tensors[:3])]
        config = self._config(tensors, lengths, _BACKWARD)
        return custom_call("__cudnn$fmhaSoftmaxBackward", [*tensors, *lengths], results, config)

    def _config(
        self,
        heads: Sequence[Tensor],
        lengths: Sequence[Tensor],
        products: dict[str, tuple[int, int]],
    ) -> str:
        query, key = heads[:2]
        masks = ["PADDING"] * bool(lengths) + ["CAUSAL"] * self.causal
        fields = {
            "fmha_scale": self.scale,
            "mask_type": "_".join(masks) or "NO_MASK",
            "sliding_window_length": 0 if self.left is None else self.left + 1,
            "is_flash_attention": True,
            "max_seg_per_batch": 1,
            "intermediate_tensor_shape": {
                "element_type": "BF16" if query.dtype == tf.bfloat16 else "F16",
                "dimensions": [*query.shape[:3], key.shape[2]],
                "is_dynamic_dimension": [False] * 4,
                "layout": {"minor_to_major": [3, 2, 1, 0]},
            },
        }
        for name, axes in products.items():
            fields[f"{name}_dot_dimension_numbers"] = {
                f"{side}_{kind}_dimensions": value
                for side, axis in zip(("lhs", "rhs"), axes, strict=True)
                for kind, value in (("contracting", [axis]), ("batch", [0, 1]))
            }
        return json.dumps({"cudnn_fmha_backend_config": fields})


def custom_call(
    target: str, operands: list[Tensor], results: list[tf.TensorSpec], config: str
) -> list[Tensor]:
    from tensorflow.compiler.tf2xla.python import xla

    workspace = tf.TensorSpec((0,), tf.uint8)  # XLA sets its size.
    return list(xla.custom_call_v2(target, operands, [*results, workspace], config)[:-1])
