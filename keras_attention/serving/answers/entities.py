"""Entities: runs of whole words, each of which has the label of its first token."""

import re

import tensorflow as tf

from keras_attention.serving.answers.base import Answers, Fields, Tensors, for_each_text
from keras_attention.serving.answers.words import words_of
from keras_attention.text.rows import Encoded
from keras_attention.text.strings import begins_a_run, moved

OUTSIDE = "O"
# In BIO, BIOES and BILOU. A name without such a prefix continues an entity, as one with "I-" does.
_PLACE = re.compile("([BIESLU])-(.+)")


class Entities(Answers):
    prefix, in_windows, width = "entity", True, 512

    def __call__(self, outputs: Tensors, encoded: Encoded, texts: tf.Tensor) -> Fields:
        names = self._class_names(outputs["scores"].shape[-1])
        places, kinds = zip(*map(_place_and_kind, names), strict=True)
        words = words_of(self.tokenizer, encoded, texts)
        kept = tf.where(~words.is_blank)[:, 0]
        scores = tf.gather(encoded.flat(outputs["scores"]), tf.gather(words.first_tokens, kept))
        classes, owners = tf.argmax(scores, axis=1), tf.gather(words.owners, kept)

        kind = tf.gather([kinds.index(x) for x in kinds], classes)
        begins, ends = (tf.gather([x in some for x in places], classes) for some in ("BSU", "ELSU"))
        begins |= moved(ends, 1) | begins_a_run(kind) | begins_a_run(owners)
        runs, labels = tf.cumsum(tf.cast(begins, tf.int32)) - 1, tf.gather(kinds, kind[begins])
        is_entity = tf.not_equal(labels, OUTSIDE)
        first, last = kept[begins][is_entity], tf.math.segment_max(kept, runs)[is_entity]
        score = tf.math.segment_mean(tf.reduce_max(scores, axis=1), runs)[is_entity]
        fields = {"label": labels[is_entity], **words.cut(first, last), "score": score}
        return for_each_text(fields, tf.gather(words.owners, first), texts)


def _place_and_kind(name: str) -> tuple[str, ...]:
    return match.groups() if (match := _PLACE.fullmatch(name)) else ("I", name)
