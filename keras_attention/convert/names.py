"""The class of transformers that one of our models is, and what it calls each sublayer."""

from typing import Any, NamedTuple

import keras

from keras_attention.convert import weights
from keras_attention.convert.config import OWN_PADDING
from keras_attention.convert.families.family import Head, as_encoder
from keras_attention.convert.files import Tensors
from keras_attention.convert.origin import Origin
from keras_attention.convert.tasks import TASKS
from keras_attention.convert.weights import Table
from keras_attention.layers.projection import Projection
from keras_attention.models.image_encoder import ImageEncoder
from keras_attention.models.language_model import LanguageModel
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.support.configured import builtin_class
from keras_attention.support.overrides import is_overridden


def task_of(model: keras.Model) -> str | None:
    return next((name for name, x in TASKS.items() if isinstance(model, x.model)), None)


class Names(NamedTuple):
    class_name: str
    task: str | None
    body: Table  # With the names as that class stores them. The paths start at the model.
    head: Table
    arguments: dict[str, Any]  # of the backbone, as transformers reads them from the config

    @classmethod
    def of(cls, model: keras.Model, origin: Origin, any_head: bool = False) -> "Names":
        """With `any_head`, one that transformers does not have is left out and not refused."""
        family, backbone = origin.family, getattr(model, "backbone", model)
        task = task_of(model)
        if task is not None:
            suffix = TASKS[task].suffix
        elif isinstance(model, LanguageModel):
            suffix = "ForCausalLM"
        elif isinstance(model, TokenEncoder | ImageEncoder):
            suffix = "Model"
        else:
            suffix = "ForConditionalGeneration"
        name = family.class_name(suffix)
        config = origin.read_config(task, dropout=0.0)
        config = config.changed(architectures=[name], **{OWN_PADDING: None})
        recipe = kind, arguments, sources = family.recipe(config, Tensors())
        if kind is LanguageModel and isinstance(backbone, TokenEncoder):
            kind, _, sources = as_encoder(recipe)
        if not isinstance(backbone, kind):
            found = type(backbone).__name__
            raise ValueError(f"{name} has no place for the {found} of this model.")

        ours = "" if model is backbone else "backbone."
        logits = {"output_projection": sources.pop("output_projection", "lm_head")}
        body = weights.table(sources, ours, family.prefix_in(suffix))
        body |= weights.table(logits) if task is None else {}
        modules = {}
        if task is not None and task != "embedding":
            head = family.heads(config).get(task)
            mismatch = _mismatch(model, head, name) if head else f"transformers has no {name}."
            if mismatch and not any_head:
                raise ValueError(mismatch)
            modules = head.modules if head and not mismatch else {}
        return cls(name, task, body, weights.table(modules), arguments)


def check_maths(model: keras.Model, names: Names) -> None:
    """Refuse a model that computes otherwise than its config says, though its weights fit."""
    backbone = getattr(model, "backbone", model)
    for part in (model, backbone):
        if is_overridden(part, builtin_class(part), "call"):
            raise ValueError(
                f"{type(part).__name__} overrides call, which {names.class_name} would not run. "
                "Save the model as a .keras file."
            )
    for name, default in {"logit_scale": 1.0, "scale_embeddings": False}.items():
        wanted = names.arguments.get(name, default)
        if (value := getattr(backbone, name, wanted)) != wanted:
            raise ValueError(
                f"{names.class_name} has {name}={wanted!r}, but this model has {value!r}. Save "
                "it as a .keras file."
            )


def _mismatch(model: keras.Model, head: Head, name: str) -> str | None:
    """The task model may be the user's own, around a backbone from `from_huggingface`."""

    def maths(x: Any) -> Any:
        if not isinstance(x, keras.Layer):
            return x
        kept = ("units", "activation", "use_bias", "epsilon", "center", "scale", "rms_scaling")
        options = {key: value for key, value in x.get_config().items() if key in kept}
        return "Dense" if type(x) in (keras.layers.Dense, Projection) else type(x).__name__, options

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
