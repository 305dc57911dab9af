"""Which kind of answers a model gives."""

from keras_attention.models.signature import Signature
from keras_attention.serving.answers.base import Answers
from keras_attention.serving.answers.classes import Classes
from keras_attention.serving.answers.entities import Entities
from keras_attention.serving.answers.masks import Masks
from keras_attention.serving.answers.spans import Spans
from keras_attention.text import Tokenizer

_KINDS = {"classes": Classes, "entities": Entities, "span": Spans, "masks": Masks}


def answers_for(signature: Signature, tokenizer: Tokenizer) -> Answers:
    return _KINDS.get(signature.answers, Answers)(signature, tokenizer)
