"""Importing the optional dependencies."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs `{module}`, which comes with the `{extra}` extra. In a checkout of "
            f'keras_attention, run: pip install ".[{extra}]"'
        ) from error
