"""Reading what a dict of prompts may hold besides tokens, such as embeddings or a condition."""

from collections.abc import Mapping
from typing import Any

from keras import ops

from keras_attention import backend
from keras_attention.backend.types import Tensor
from keras_attention.core.coordinates import Coordinates
from keras_attention.generation import arguments
from keras_attention.generation.decoder import Decoder
from keras_attention.generation.inputs import Embedded, Embeddings
from keras_attention.generation.rows import Rows, lengths_of
from keras_attention.layers import scopes
from keras_attention.models.decoders import StackDecoder, StackModel
from keras_attention.models.embedding import tokens_of
from keras_attention.models.extras_decoder import Extras, ExtrasDecoder
from keras_attention.support import checks
from keras_attention.support.tensors import for_batch


def with_extras(
    model: StackModel, decoder: Decoder, prompts: Mapping[str, Any], padding_mask: Any
) -> tuple[Decoder, Rows] | None:
    """What `Decoder._with_extras` gives."""
    kind, named = decoder.prompt, decoder.prompt.with_our_names(prompts)
    found = {name: named.pop(name) for name in model._prompt_extras if name in named}
    if not found:
        return None
    extras = {name: x for name, x in found.items() if x is not None}
    if extras and not isinstance(decoder, StackDecoder):
        raise ValueError(
            f"To generate with {min(extras)}, a model must use the built-in decoding, and its "
            f"tokens must never see ahead. This {type(model).__name__} is not such a model."
        )
    scopes.refuse_unused_extras(model.decoder, extras)
    if "embeddings" in extras:
        if kind.name in named:
            raise ValueError("embeddings take the place of tokens. Received both: pass one.")
        vectors, named["embeddings"] = Embeddings(model.model_size), extras["embeddings"]
        given = arguments.unpack(vectors, named, padding_mask)
        extras["embeddings"], mask = vectors.read("embeddings", *given)
        table = model._embedding_of(model._prefixes[0])
        kind = Embedded(table.input_dim, max_length=kind.max_length)
        rows = Rows(tokens_of(table, extras["embeddings"]), mask)
    else:
        rows = kind.read(kind.name, *arguments.unpack(kind, named, padding_mask))
    extras |= _checked(extras, rows.mask, decoder.start_token is None)
    if "condition" in extras:
        sizes = None, model.condition_size
        checks.shape("condition", extras["condition"], "B, condition_size", sizes)
    if extras.keys() - {"condition"}:
        extras |= {"mask": rows.mask} | ({} if "embeddings" in extras else {"tokens": rows.values})
    return ExtrasDecoder(model, kind, decoder.start_token, extras) if extras else decoder, rows


def _checked(given: Extras, mask: Tensor, is_continued: bool) -> Extras:
    """The extras that a stack takes, each with a row for every prompt."""
    real, names = ops.convert_to_tensor(mask), ("coordinates", "prefix_lengths", "condition")
    found = scopes.checked_extras(tuple(real.shape), real, *map(given.get, names))
    if "prefix_lengths" in found:
        message = "prefix_lengths must be at most the lengths of the prompts."
        backend.check(found["prefix_lengths"] <= lengths_of(real), message)
    if is_continued and ("coordinates" in given) != ("new_coordinates" in given):
        raise ValueError(
            "coordinates are the prompt's, and new_coordinates [B, max_new_tokens] say where the "
            "new tokens will stand. Pass both or neither."
        )
    if (new := given.get("new_coordinates")) is not None:
        new = Coordinates.read("new_coordinates", new, "B, N", (real.shape[0], None), None)
        if new.axis_count != found["coordinates"].axis_count:
            raise ValueError("new_coordinates must have as many axes as coordinates.")
        found["new_coordinates"] = new
    tensors = {name: x.parts if isinstance(x, Coordinates) else x for name, x in found.items()}
    return {name: for_batch(x, real) for name, x in tensors.items()}
