"""Tiny random checkpoints that transformers writes, and comparisons with its models."""

import json

import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

_WIDE = {"hidden_size": 24, "intermediate_size": 14, "num_attention_heads": 4}
_BERT = {**_WIDE, "num_hidden_layers": 2, "max_position_embeddings": 19}
_LLAMA = {**_WIDE, "num_hidden_layers": 2, "num_key_value_heads": 2}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
_SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {
    "bart": {"d_model": 12, "encoder_layers": 2, "decoder_layers": 1, "max_position_embeddings": 19}
    | {f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")}
    | {f"{stack}_ffn_dim": 14 for stack in ("encoder", "decoder")},
    "bert": _BERT,
    "deberta-v2": _BERT
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4}
    | {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
    "distilbert": {"dim": 24, "hidden_dim": 14, "n_heads": 4, "n_layers": 2},
    "gemma3_text": _LLAMA
    | {"head_dim": 8, "query_pre_attn_scalar": 5, "sliding_window": 3, "sliding_window_pattern": 2},
    "gpt2": {"n_embd": 24, "n_head": 4, "n_layer": 2, "n_positions": 19},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 3},
    "modernbert": _BERT
    | _SPECIAL
    | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2, "global_attn_every_n_layers": 2},
    "mpnet": _BERT,
    "qwen2": _LLAMA | _WINDOWED,
    "qwen3": _LLAMA | _WINDOWED | {"head_dim": 8},
    "roberta": _BERT,
    "t5": {"d_model": 10, "d_kv": 3, "d_ff": 14, "num_heads": 4, "num_layers": 2},
    "xlm-roberta": _BERT,
}
# The class of each family that has no task head.
CLASSES = {
    "bart": "BartForConditionalGeneration",
    "bert": "BertModel",
    "deberta-v2": "DebertaV2Model",
    "distilbert": "DistilBertModel",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "modernbert": "ModernBertModel",
    "mpnet": "MPNetModel",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "roberta": "RobertaModel",
    "t5": "T5ForConditionalGeneration",
    "xlm-roberta": "XLMRobertaModel",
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


def load(peer, folder, **options):
    peer.save_pretrained(folder)
    return ka.from_huggingface(folder, **options)


def reloaded(peer, folder, unused=()):
    """The checkpoint in `folder` as `peer`'s class, for which it must have just the right names."""
    model, report = type(peer).from_pretrained(folder, output_loading_info=True)
    missing = [
        name
        for name in report["missing_keys"]
        if not name.startswith("pooler.") and not name.endswith(unused)
    ]
    assert not (missing or report["unexpected_keys"] or report["mismatched_keys"])
    assert json.loads((folder / "config.json").read_text())["architectures"] == [
        type(peer).__name__
    ]
    return model


def shake_lora(model):
    """Give each LoRA factor, and each other trainable weight, a value that matters."""
    generator = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(0.3 * generator.normal(size=weight.shape))


def task_error(model, peer):
    """As `relative_error`, for a task model, on a tokenizer's dict. Each text has an end token."""
    ends = np.arange(11) == REAL.sum(1, keepdims=True) - 1
    tokens = np.where(ends, np.ravel(peer.config.eos_token_id or 2)[0], TOKENS)
    inputs = {"input_ids": np.where(REAL, tokens, peer.config.pad_token_id), "attention_mask": REAL}
    with torch.no_grad():
        expected = peer(**{name: torch.tensor(x).long() for name, x in inputs.items()})
    found = to_numpy(model(inputs))
    if "start_logits" in expected:
        found, expected = found.transpose(0, 2, 1), np.stack(expected[:2], axis=-1)
    else:
        expected = expected.logits.numpy()
    rows = REAL if found.ndim == 3 else ...
    assert found.shape == expected.shape
    return np.abs(found - expected)[rows].max() / np.abs(expected[rows]).max()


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


def tensor_names(folder):
    from safetensors.numpy import load_file

    return set(load_file(folder / "model.safetensors"))
