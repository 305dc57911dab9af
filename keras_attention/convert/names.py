"""The class of transformers that one of our models is, and what it calls each sublayer."""

from typing import Any, NamedTuple

import keras

from keras_attention.convert import weights
from keras_attention.convert.families.family import Head, as_encoder
from keras_attention.convert.files import Tensors
from keras_attention.convert.origin import Origin
from keras_attention.convert.tasks import TASKS
from keras_attention.convert.weights import Table
from keras_attention.layers.projection import Projection
from keras_attention.models.image_encoder import ImageEncoder
from keras_attention.models.language_model import LanguageModel
from keras_attention.models.token_encoder import TokenEncoder

_PLAIN_DENSE = (keras.layers.Dense, Projection)


def task_of(model: keras.Model) -> str | None:
    return next((name for name, x in TASKS.items() if isinstance(model, x.model)), None)


class Names(NamedTuple):
    class_name: str
    task: str | None
    body: Table  # With the names as that class stores them. The paths start at the model.
    head: Table

    @classmethod
    def of(cls, model: keras.Model, origin: Origin, any_head: bool = False) -> "Names":
        """With `any_head`, one that transformers does not have is left out and not refused."""
        family, backbone = origin.family, getattr(model, "backbone", model)
        task = task_of(model)
        if task is not None:
            suffix = TASKS[task].suffix
        elif isinstance(model, LanguageModel):
            suffix = "ForCausalLM"
        else:
            suffix = (
                "Model"
                if isinstance(model, TokenEncoder | ImageEncoder)
                else "ForConditionalGeneration"
            )
        name = family.class_name(suffix)
        config = origin.read_config(task, dropout=0.0).changed(architectures=[name])
        recipe = kind, _, sources = family.recipe(config, Tensors())
        if kind is LanguageModel and isinstance(backbone, TokenEncoder):
            kind, _, sources = as_encoder(recipe)
        if not isinstance(backbone, kind):
            raise ValueError(
                f"{name} has no place for the {type(backbone).__name__} of this model."
            )

        ours = "" if model is backbone else "backbone."
        logits = {"output_projection": sources.pop("output_projection", "lm_head")}
        body = weights.table(sources, ours, family.prefix_in(suffix))
        body |= weights.table(logits) if task is None else {}
        if task in (None, "embedding"):
            return cls(name, task, body, {})
        head = family.heads(config).get(task)
        misfit = f"transformers has no {name}." if head is None else _misfit(model, head, name)
        if misfit and not any_head:
            raise ValueError(misfit)
        if misfit or head is None:
            return cls(name, task, body, {})
        return cls(name, task, body, weights.table(head.modules))


def check_maths(model: keras.Model, origin: Origin, names: Names) -> None:
    """Refuse a model that computes otherwise than its config says, though its weights fit."""
    backbone = getattr(model, "backbone", model)
    for part in (model, backbone):
        owner = next(kind for kind in type(part).__mro__ if "call" in vars(kind))
        if not owner.__module__.startswith("keras_attention."):
            raise ValueError(
                f"{owner.__name__} overrides call, which {names.class_name} would not run. Save "
                "the model as a .keras file."
            )
    _, stated, _ = origin.family.recipe(origin.read_config(names.task, dropout=0.0), Tensors())
    for name, default in {"logit_scale": 1.0, "scale_embeddings": False}.items():
        wanted = stated.get(name, default)
        if (value := getattr(backbone, name, wanted)) != wanted:
            raise ValueError(
                f"{names.class_name} has {name}={wanted!r}, but this model has {value!r}. Save "
                "it as a .keras file."
            )


def _misfit(model: keras.Model, head: Head, name: str) -> str | None:
    """The task model may be the user's own, around a backbone from `from_huggingface`."""

    def maths(x: Any) -> Any:
        if not isinstance(x, keras.Layer):
            return x
        kept = ("units", "activation", "use_bias", "epsilon", "center", "scale", "rms_scaling")
        return "Dense" if type(x) in _PLAIN_DENSE else type(x).__name__, {
            key: value for key, value in x.get_config().items() if key in kept
        }

    own = {part: getattr(model, part, None) for part in ("pooling", "hidden", "norm")}
    own["use_bias"] = model.head.use_bias
    for argument, value in own.items():
        wanted = head.arguments.get(argument, True if argument == "use_bias" else None)
        if maths(value) != maths(wanted):
            return (
                f"The head of {name} has {argument}={maths(wanted)!r}, but this model's has "
                f"{maths(value)!r}. Save it as a .keras file, or train the head that "
                "from_huggingface(..., task=...) makes by default."
            )
    return None
