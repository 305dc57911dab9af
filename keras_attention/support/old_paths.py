"""The module paths of earlier releases, which programs import and pickles name."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

PACKAGE = "keras_attention"

# An old module, and the modules that now hold its names.
MOVED = {
    "convert.architectures": ["convert.families", "convert.families.family"],
    "core.backend": ["backend"],
    "core.backend.compilation": ["backend.compilation"],
    "core.backend.on_jax": ["backend.on_jax"],
    "core.backend.on_tensorflow": ["backend.on_tensorflow"],
    "core.backend.on_torch": ["backend.on_torch"],
    "core.backend.scan": ["backend.scan"],
    "core.checks": ["support.checks", "core.arguments"],
    "core.configured": ["support.configured"],
    "core.dense": ["core.paths.dense"],
    "core.extras": ["support.extras"],
    "core.fused": ["core.paths.kernels"],
    "core.keras_masks": ["support.keras_masks"],
    "core.layout": ["core.scope", "core.token_positions"],
    "core.problem": ["core.call", "core.position_bias", "core.grouped_heads"],
    "core.sublayers": ["support.sublayers"],
    "core.tensors": ["support.tensors"],
    "core.tiled": ["core.paths.tiled"],
    "core.tiles": ["core.paths.tile_grid"],
    "core.types": ["backend.types"],
    "layers.attention_input": [
        "layers.multi_head.attention_input",
        "layers.multi_head.matrix_forms",
    ],
    "layers.blocks": ["layers.transformer.blocks"],
    "layers.broadcasting": ["layers.soft.broadcasting"],
    "layers.cache": ["cache.full"],
    "layers.conditions": ["core.arguments"],
    "layers.leading_axes": ["layers.transformer.leading_axes"],
    "layers.multi_head_parts": ["layers.multi_head.attention"],
    "layers.recurrent_decoder": ["layers.soft.recurrent_decoder"],
    "layers.shumai_attention": ["layers.transformer.attention"],
    "layers.soft_attention": ["layers.soft.attention"],
    "layers.soft_multi_headed": ["layers.soft.multi_headed"],
    "layers.soft_scores": ["layers.soft.scores"],
    "layers.stacks": ["layers.transformer.stacks"],
    "layers.templates": ["layers.transformer.templates"],
    "layers.transformer_base": ["layers.transformer.base"],
}
RENAMED = {
    "ARCHITECTURES": "FAMILIES",
    "Architecture": "Family",
    "Form": "InputForm",
    "Layout": "Scope",
    "MultiHeadParts": "MultiHeadAttention",
    "Problem": "AttentionCall",
}


class _OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes an old module when it is imported, so that one for another backend costs nothing."""

    def find_spec(self, fullname: str, *_: Any) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
        package, _dot, path = fullname.partition(".")
        if package != PACKAGE or path not in MOVED:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        names = {}
        for path in MOVED[module.__name__.partition(".")[2]]:
            names.update(vars(importlib.import_module(f"{PACKAGE}.{path}")))
        names.update({old: names[new] for old, new in RENAMED.items() if new in names})
        vars(module).update({k: x for k, x in names.items() if not k.startswith("__")})


def install() -> None:
    sys.meta_path.append(_OldPaths())


def attribute_reader(package: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for a package whose old modules were also its attributes."""

    def read(name: str) -> ModuleType:
        if f"{package}.{name}".partition(".")[2] not in MOVED:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return read
