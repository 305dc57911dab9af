"""What counts as public: the names in each `__all__`, and the members we gave their classes."""

import inspect

import keras

import keras_attention
from keras_attention.generation.inputs import Input

# Members that the package's own modules share, and that users are not promised.
INTERNAL = {
    "block_class",
    "causal",
    "check_conditions",
    "for_pairs",
    "head_axes",
    "optional_inputs",
    "scale_for",
    "sequence",
    "sequences",
    "size_name",
    "slowed_share",
    "table",
    "uses_positions",
}
KERAS_OWN = set(dir(keras.Model)) - {"call", "compile", "export"} | {"distribute_strategy"}


def public_objects(module=keras_attention, prefix="ka"):
    """Every public class and function by its dotted name, the top level's first."""
    members = {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    found = {name: x for name, x in members.items() if not inspect.ismodule(x)}
    for name, x in members.items():
        if inspect.ismodule(x):
            found |= public_objects(x, name)
    return found


def public_members(cls):
    """The methods and attributes of a class, as its own classes define them."""
    if issubclass(cls, Input):  # Users only construct these.
        return {}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("keras_attention")]
    found = {name: x for base in reversed(ours) for name, x in vars(base).items()}
    hidden = INTERNAL | KERAS_OWN
    return {
        name: getattr(x, "__func__", x)
        for name, x in sorted(found.items())
        if not name.startswith("_") and name not in hidden
    }


def signature(function):
    """A function's or a constructor's signature, without `self` and without annotations."""
    if function.__module__ == "keras_attention.drop_in" and inspect.isclass(function):
        return inspect.signature(lambda *args, **kwargs: None)  # Keras's, of whichever version.
    if inspect.isclass(function) and issubclass(function, keras.Layer):
        function = function.__init__  # Keras's `__new__` takes anything.
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    )
