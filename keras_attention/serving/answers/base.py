"""What all kinds of answers share."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from keras_attention.models.signature import Signature
from keras_attention.text import Tokenizer, strings
from keras_attention.text.rows import Encoded

Tensors: TypeAlias = dict[str, tf.Tensor]
# By the keys of a pipeline's dicts. Each has the texts on axis 0, and is ragged if a text has any
# number of answers.
Fields: TypeAlias = dict[str, tf.Tensor | tf.RaggedTensor]


class Answers:
    """This base adds nothing to the outputs, as for an embedding."""

    prefix = ""  # of the fields' names in an export
    in_windows = False  # Whether a long text is read whole, and its tokens have offsets.
    keeps_outputs = True  # Whether an export also gives the outputs of `signature`.
    width: int | None = None  # By default, the most answers to one text in an export.

    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None:
        self.signature, self.tokenizer = signature, tokenizer

    def __call__(self, outputs: Tensors, encoded: Encoded, texts: tf.Tensor) -> Fields:
        """`outputs` have a row for each of `encoded`. `texts` are the second ones of pairs."""
        return {}

    def wanted(self, encoded: Encoded) -> tf.Tensor | None:
        """For each token, whether its outputs are read. A call may then get those alone, flat."""
        return None

    def _class_names(self, count: int) -> Sequence[str]:
        labels = self.signature.outputs.get("labels")
        return labels.names if labels and labels.names else [f"LABEL_{x}" for x in range(count)]


def for_each_text(fields: Tensors, owners: tf.Tensor, texts: tf.Tensor) -> Fields:
    """From entries in the order of the texts. `owners` holds the text of each."""
    splits = tf.searchsorted(owners, tf.range(tf.size(texts, tf.int64) + 1), out_type=tf.int64)
    return {name: strings.ragged(x, splits) for name, x in fields.items()}
