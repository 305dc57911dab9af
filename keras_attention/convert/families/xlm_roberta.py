"""XLM-R checkpoints, which are RoBERTa's under another name."""

from dataclasses import replace

from keras_attention.convert.families import roberta

FAMILY = replace(roberta.FAMILY, stem="XLMRoberta")
