"""Tiny random checkpoints that transformers writes, and comparisons with its models."""

import json

import numpy as np
import pytest

from tests.helpers import to_numpy

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

_WIDE = {"hidden_size": 24, "intermediate_size": 14, "num_attention_heads": 4}
SIZES = {
    "bert": {**_WIDE, "num_hidden_layers": 2, "max_position_embeddings": 19},
    "gpt2": {"n_embd": 24, "n_head": 4, "n_layer": 2, "n_positions": 19},
    "llama": {**_WIDE, "num_hidden_layers": 2, "num_key_value_heads": 2},
    "t5": {"d_model": 10, "d_kv": 3, "d_ff": 14, "num_heads": 4, "num_layers": 2},
}
TOKENS = np.random.default_rng(0).integers(3, 31, (3, 11))
REAL = np.arange(11) < np.array([[11], [4], [7]])


def random_peer(class_name, **config):
    """A model of transformers in which every parameter matters, biases and norms too."""
    kind = getattr(transformers, class_name)
    sizes = SIZES[kind.config_class.model_type]
    torch.manual_seed(0)
    peer = kind(kind.config_class(**{"vocab_size": 31, **sizes, **config})).eval()
    for name, parameter in peer.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.3)
    return peer


def edit_json(path, **changes):
    """Set keys of a JSON file; `...` removes one."""
    values = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: x for key, x in values.items() if x is not ...}))


def edit_tensors(folder, change):
    from safetensors.numpy import load_file, save_file

    path = folder / "model.safetensors"
    save_file({name: x.copy() for name, x in change(load_file(path)).items()}, path)


def relative_error(model, peer, tokens=TOKENS, real=REAL, token_types=None):
    """The largest difference at real tokens, as a share of the peer's largest output."""
    ours = {"tokens": tokens, "padding_mask": real}
    theirs = {"input_ids": tokens, "attention_mask": real.astype("int64")}
    if token_types is not None:
        ours["token_types"] = theirs["token_type_ids"] = token_types
    if hasattr(model, "decoder_embedding"):
        # Each row's decoder reads the start token and then another row's text.
        decoded, decoded_real = np.roll(tokens, 1, (0, 1))[:, :-2], np.roll(real, 1, 0)[:, :-2]
        decoded[:, 0] = model.start_token
        ours = {f"encoder_{name}": x for name, x in ours.items()}
        ours.update(decoder_tokens=decoded, decoder_padding_mask=decoded_real)
        theirs.update(decoder_input_ids=decoded, decoder_attention_mask=decoded_real)
        real = decoded_real
    elif peer.can_generate():
        theirs["position_ids"] = np.maximum(real.cumsum(axis=1) - 1, 0)
    with torch.no_grad():
        expected = peer(**{name: torch.tensor(x) for name, x in theirs.items()})[0].numpy()[real]
    return np.abs(to_numpy(model(ours))[real] - expected).max() / np.abs(expected).max()


def assert_same_continuations(model, peer, tokens, real, count, **options):
    """Greedy decoding, up to each row's end token. A language model's padding is on the left."""
    result = model.generate(tokens, padding_mask=real, max_new_tokens=count, **options)
    expected = peer.generate(
        torch.tensor(tokens),
        attention_mask=torch.tensor(real.astype("int64")),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
    ).numpy()[:, tokens.shape[1] if model.continues_prompt else 1 :]
    ends = np.atleast_1d(peer.generation_config.eos_token_id)
    for row, length, wanted in zip(*map(to_numpy, result[:2]), expected, strict=True):
        stops = np.flatnonzero(np.isin(wanted, ends))
        assert row[:length].tolist() == wanted[: stops[0] + 1 if len(stops) else count].tolist()
