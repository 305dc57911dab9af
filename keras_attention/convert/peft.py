"""LoRA updates as the files of Hugging Face's PEFT.

PEFT's update is `scale * B @ A` on a weight `[out, in]`; Keras's is `scale * a @ b` on `[in, out]`.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attention.convert import weights
from keras_attention.convert.config import Config
from keras_attention.convert.files import Tensors, recover, weight_files, write_files
from keras_attention.convert.names import Names
from keras_attention.convert.origin import Origin
from keras_attention.convert.weights import Source, Table
from keras_attention.files import drafts
from keras_attention.files.hub import Folder, Location, read_json
from keras_attention.layers import lora
from keras_attention.layers.low_rank import LowRank
from keras_attention.layers.projection import Projection
from keras_attention.models.tasks.base import HeadedTask
from keras_attention.support import sublayers

CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_TASK_TYPES = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
}
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
    "monteclora_config",
)
_Parts = list[tuple[Projection, Source]]  # of one module of PEFT's


class _Modules(NamedTuple):
    """A model as PEFT sees it. Several of our projections may be parts of one of its modules."""

    projections: dict[str, _Parts]
    head: Table
    class_name: str
    origin: Origin | None

    @classmethod
    def of(cls, model: keras.Layer) -> "_Modules":
        lora.check_built(model)
        origin, class_name = Origin.of(model), ""
        body: Table = {}
        head: Table = {}
        if origin:
            class_name, _, body, head, _ = Names.of(model, origin, any_head=True)
        if isinstance(model, HeadedTask) and not head:  # A head that transformers lacks.
            parts = (part for part in ("hidden", "norm", "head") if getattr(model, part))
            head, class_name = weights.table({part: part for part in parts}), ""
        if isinstance(model, HeadedTask):  # A tied head's bias is not trained.
            head = {k: x for k, x in head.items() if getattr(model, k) in [*model._head_layers]}
        found = defaultdict(list)
        outside_head = ((path, x) for path, x, _ in sublayers.walk(model) if path not in head)
        own = ((x, weights.module(path)) for path, x in outside_head)
        for layer, source in weights.sublayers_in(model, body) if origin else own:
            if isinstance(layer, Projection):
                name = origin.family.module_name(source.module) if origin else source.module
                found[name].append((layer, source))
        return cls(dict(found), head, class_name, origin)

    @property
    def task_type(self) -> str | None:
        if self.class_name.startswith("Whisper"):  # PEFT's task would pass it input_ids.
            return None
        return next((x for end, x in _TASK_TYPES.items() if self.class_name.endswith(end)), None)


def save_lora(model: keras.Layer, directory: Location) -> None:
    """Write a model's LoRA update, and a task model's head, as an adapter that PEFT loads.

    It is written whole or not at all. For PEFT to find its layers, the model must come from
    `from_huggingface` and have transformers' head; any other's adapter is for `load_lora` alone.

    Args:
        model: one with `enable_lora` or `load_lora`.
        directory: is made if need be. Files of other names in it stay. A model in it must be the
            adapter's base, since whoever loads that model gets the update too.

    Example:
        >>> model = ka.LanguageModel(20, model_size=8, head_count=2, layer_count=1)
        >>> ka.enable_lora(model, rank=2)
        >>> ka.save_lora(model, "adapter")
    """
    modules = _Modules.of(model)
    projections = modules.projections.items()
    adapted = {name: parts for name, parts in projections if any(x.lora_enabled for x, _ in parts)}
    if not adapted:
        raise ValueError(f"model must have LoRA, but {model.name!r} has none: call enable_lora.")
    _check_nothing_else_changed(model, modules)
    folder = drafts.local_folder("directory", directory)
    drafts.recover(folder)
    has_weights = any([*folder.glob("model.safetensors*"), *folder.glob("pytorch_model.bin*")])
    has_model = has_weights and (folder / "config.json").exists()
    if has_model and not _holds_base(folder, model, modules.origin):
        raise ValueError(
            f"{folder} holds a model other than this adapter's base, and whoever loads it would "
            "get the update on top. Write the adapter to a folder of its own."
        )
    tensors, ranks, alphas = weights.stored_tensors(model, modules.head), {}, {}
    for name, parts in adapted.items():
        a, b, scale = _joined(parts)
        tensors |= {f"{name}.lora_A.weight": a.T.copy(), f"{name}.lora_B.weight": b.T.copy()}
        ranks[name], alphas[name] = len(b), len(b) * scale
    rank, alpha = (min(x.values()) for x in (ranks, alphas))
    # PEFT saves a module with all that is below it.
    heads = {x.module for x in modules.head.values()}
    if "head" in modules.head:  # Else a tied table would be below it.
        heads = {re.sub(r"\.(dense|out_proj|norm)$", "", x) for x in heads}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": modules.task_type,
        "base_model_name_or_path": modules.origin and modules.origin.name,
        "target_modules": [*adapted],
        "modules_to_save": sorted(heads) or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x for name, x in ranks.items() if x != rank},
        "alpha_pattern": {name: x for name, x in alphas.items() if x != alpha},
        "fan_in_fan_out": next(iter(adapted.values()))[0][1].inputs_first,
    }
    write_files(folder, {_WEIGHTS: {_PREFIX + k: x for k, x in tensors.items()}, CONFIG: config})


def _holds_base(folder: Path, model: keras.Layer, origin: Origin | None) -> bool:
    """Whether the checkpoint in `folder` has the weights that the update is added to."""
    if origin is None or any(x.quantization_mode for x in sublayers.all_layers(model)):
        return False
    prefix = origin.family.any_prefix
    tensors = Tensors(weight_files(Folder(folder, None)), prefix)
    without_prefix = partial(re.sub, f"^({prefix})", "")
    adapted = {
        path: replace(x, weight=without_prefix(x.weight), bias=without_prefix(x.bias))
        for path, x in Names.of(model, origin, any_head=True).body.items()
        if any(getattr(y, "lora_enabled", False) for y, _ in weights.sublayers_in(model, {path: x}))
    }
    return weights.are_stored(model, adapted, tensors.shapes, tensors.read)


def _check_nothing_else_changed(model: keras.Layer, modules: _Modules) -> None:
    layers = [x for parts in modules.projections.values() for x, _ in parts]
    saved = [y for x in layers if x.lora_enabled for y in (x.lora_kernel_a, x.lora_kernel_b)]
    saved += [x for layer, _ in weights.sublayers_in(model, modules.head) for x in layer.weights]
    saved_ids = set(map(id, saved))
    if others := [x.path for x in model.trainable_weights if id(x) not in saved_ids]:
        raise ValueError(
            f"An adapter cannot hold the trainable weights {weights.listed(others)}. Save the "
            "whole model, or freeze them if they have not been trained."
        )
    if any(x.holds_an_update for x in layers):
        raise ValueError(
            "This model's weights may hold an earlier LoRA update, from merge_lora or from a file "
            "that kept none apart, and an adapter would leave it out. Save the whole model, with "
            "model.save or to_huggingface."
        )


def _joined(parts: _Parts) -> tuple[np.ndarray, np.ndarray, float]:
    """`a`, `b` and the scale of one module. Parts with an `a` of their own add up their ranks."""
    parts = [(x, source) for x, source in parts if x.lora_enabled]
    scale = parts[0][0].lora_alpha / parts[0][0].lora_rank
    factors: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
    for x, source in parts:
        update = LowRank.of(x)
        a, b = update.a.astype("float32"), update.b.astype("float32")
        count = 1 if source.part is None else source.part_count
        wide = np.zeros((len(b), count * x.units), "float32")
        wide = factors.setdefault(a.tobytes(), (a, wide))[1]
        share = update.scale / scale / source.scale
        np.split(wide, count, axis=1)[source.part or 0][...] = b * share
    all_a, all_b = zip(*factors.values(), strict=True)
    return np.concatenate(all_a, axis=1), np.concatenate(all_b), scale


def load_lora(
    model: keras.Layer,
    directory: Location,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: Location | None = None,
) -> None:
    """Give a built model the LoRA update of an adapter from `save_lora` or PEFT, and its head.

    The model is then as after `enable_lora`. An update that it had is replaced. An adapter that
    does not fit is named in a `ValueError`, and leaves the model as it was.

    Args:
        model: it must have the weights that the adapter was trained on.
        directory: holds the adapter. It may also be a name on the hub.
        revision, subfolder, token, cache_dir: as in `from_huggingface`.

    Example:
        >>> tuned, other = (ka.TokenEncoder(20, 8, 2, 1, seed=0) for _ in range(2))
        >>> ka.enable_lora(tuned, rank=2)
        >>> ka.save_lora(tuned, "adapter")
        >>> ka.load_lora(other, "adapter")
        >>> len(other.trainable_weights)
        8
    """
    folder = Folder(directory, revision, subfolder, token, cache_dir)
    recover(folder)
    load_adapter(model, folder)


def load_adapter(model: keras.Layer, folder: Folder, unused: str = "") -> None:
    """The tensors whose names match `unused` are left out."""
    modules = _Modules.of(model)
    config = Config(read_json(folder.require(CONFIG)), f"{folder.name}/{CONFIG}")
    config.require(peft_type="LORA", bias="none")
    config.require(**{key: None for key in _UNSUPPORTED if config.get(key)})
    # The other ways to start an adapter change the model's own weights too.
    config.choice("init_lora_weights", True, True, False, "gaussian", "eva", "orthogonal")

    # The class that the adapter was trained in may put another prefix before the body's names.
    body = f"^({modules.origin.family.any_prefix})" if modules.origin else "^"
    tensors = Tensors([folder.require(_WEIGHTS)], re.escape(_PREFIX))
    renamed = modules.origin.family.module_name if modules.origin else str
    stored = {renamed(re.sub(body, "", name)): name for name in tensors.shapes}
    stored = {name: x for name, x in stored.items() if not re.fullmatch(unused, name)}
    updates: list[lora.Update] = []
    # PEFT may update a head's hidden layer, which is otherwise trained and saved whole.
    in_head = weights.sublayers_in(model, modules.head)
    in_head_too = {y.module: [(x, y)] for x, y in in_head if isinstance(x, Projection)}
    for name, parts in (modules.projections | in_head_too).items():
        names = [f"{re.sub(body, '', name)}.lora_{factor}.weight" for factor in "AB"]
        if all(x in stored for x in names):
            module = stored[names[0]].removesuffix(".lora_A.weight")
            a, b = (tensors.read(stored.pop(x)).T.astype("float32") for x in names)
            updates += _split(a, b, _scale(config, module, len(b)), parts, module)
    head = {path: weights.module(re.sub(body, "", x.module)) for path, x in modules.head.items()}
    head = {path: x for path, x in head.items() if x.weight in stored}
    known = {name for x in head.values() for name in (x.weight, x.bias)}
    if (others := [x for x in stored if x not in known]) or not updates:
        raise ValueError(
            f"The adapter {folder.name} does not fit this model, which has no place for "
            f"{weights.listed(others) or 'an adapter without LoRA'}."
        )
    if head and modules.task_type:
        config.choice("task_type", None, None, modules.task_type)
    lora.check_adaptable([projection for projection, _ in updates])
    shapes = {name: tensors.shapes[x] for name, x in stored.items()}
    values = {name: tensors.read(x) for name, x in stored.items()}
    weights.fill(model, head, shapes, values.__getitem__, f"the model for {folder.name}", False)
    lora.replace_updates(model, updates)


def _scale(config: Config, module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern", {}).items()
    own = (x for key, x in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = config.changed(lora_alpha=next(own, config.get("lora_alpha"))).positive("lora_alpha", 8)
    return alpha / (rank**0.5 if config.flag("use_rslora", False) else rank)


def _split(
    a: np.ndarray, b: np.ndarray, scale: float, parts: _Parts, module: str
) -> list[lora.Update]:
    first = parts[0][0]
    wanted = first.input_spec.axes[-1], sum(x.units for x, _ in parts)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b) or (len(a), b.shape[1]) != wanted:
        raise ValueError(
            f"The update of {module} must be from {wanted[0]} to {wanted[1]} features. "
            f"Received lora_A of shape {a.T.shape} and lora_B of shape {b.T.shape}."
        )
    columns = np.split(b, len(parts), axis=1)
    return [(x, LowRank(a, columns[y.part or 0] * y.scale, scale)) for x, y in parts]
