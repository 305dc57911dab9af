"""Models for a task: a backbone, and a small head that reads its states."""

from keras_attention.models.tasks.classifiers import Classifier, TokenClassifier
from keras_attention.models.tasks.sentence_encoder import SentenceEncoder
from keras_attention.models.tasks.span_extractor import SpanExtractor

__all__ = ["Classifier", "SentenceEncoder", "SpanExtractor", "TokenClassifier"]
