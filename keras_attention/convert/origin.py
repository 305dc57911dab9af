"""What a model remembers of its checkpoint, so that it can be written back under its names."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_attention.convert.config import Config
from keras_attention.convert.families import FAMILIES
from keras_attention.convert.families.family import Family
from keras_attention.convert.generation_fields import TOKENS


@dataclass
class Origin:
    """It is saved in `.keras` files, so its fields can only be added to."""

    name: str
    config: dict[str, Any]
    generation_config: dict[str, Any] = field(default_factory=dict)
    # Files of sentence-transformers, by the task that they are for and then by their names.
    sentence_files: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: keras.Layer) -> "Origin | None":
        """That of `model`, or of its backbone; None if `from_huggingface` made neither."""
        text = getattr(getattr(model, "backbone", model), "_origin", None)
        return cls(**json.loads(text)) if text else None

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def family(self) -> Family:
        config = Config(self.config, f"{self.name}/config.json")
        return FAMILIES[config.choice("model_type", None, *FAMILIES)]

    def read_config(self, task: str | None, dropout: float | None = None) -> Config:
        values, generation = dict(self.config), self.generation_config
        values |= {
            key: values[alias] for alias, key in self.family.aliases.items() if alias in values
        }
        values |= {key: generation[key] for key in TOKENS if generation.get(key) is not None}
        config = Config(values, f"{self.name}/config.json", dropout)
        config.require(auto_map={}, quantization_config=None, pruned_heads={}, per_layer_config={})
        config.require(transformers_weights=None)  # It names another file of weights to read.
        config.task = task
        return config
