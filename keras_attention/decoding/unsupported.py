"""A checkpoint's settings that nothing here can follow."""

from typing import Any

from keras_attention.support.configured import Option, register


@register
class Unsupported(Option):
    """Stands where `settings` would act in a model's `generation_defaults`, and refuses to run.

    So the model still loads, trains and is written back whole, and a caller may choose otherwise.
    """

    _config_names = ("settings",)

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = dict(settings)

    def __repr__(self) -> str:
        return f"Unsupported({self.settings!r})"


def check_supported(name: str, value: Any) -> None:
    """Refuse the argument `name` if it is, or lists, an `Unsupported`."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Unsupported):
            listed = ", ".join(f"{key}={x!r}" for key, x in item.settings.items())
            raise ValueError(
                f"The checkpoint generates with {listed}, which is not supported. To generate "
                f"otherwise, pass your own {name}=, or take the Unsupported out of "
                f'model.generation_defaults["{name}"].'
            )
