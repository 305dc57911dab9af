"""Each architecture and its variants against transformers, on tiny random checkpoints."""

import shutil

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.convert import peers
from tests.convert.peers import (
    REAL,
    TOKENS,
    edit_json,
    edit_tensors,
    load,
    random_peer,
    relative_error,
)

pytestmark = pytest.mark.slow  # `make test` does not install the peer.

T5 = "T5ForConditionalGeneration"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def rope(**parameters):
    parameters = {"rope_theta": 50.0, **parameters}
    return {"head_dim": 16, "max_position_embeddings": 256, "rope_parameters": parameters}


VARIANTS = {
    "gpt2": ("GPT2LMHeadModel", {}),
    "gpt2 untied": (
        "GPT2LMHeadModel",
        {"tie_word_embeddings": False, "n_inner": 7, "layer_norm_epsilon": 0.1},
    ),
    "gpt2 scores": (
        "GPT2LMHeadModel",
        {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    ),
    "llama": ("LlamaForCausalLM", {}),
    "llama biases": (
        "LlamaForCausalLM",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "rms_norm_eps": 0.1,
        },
    ),
    "llama linear": ("LlamaForCausalLM", rope(rope_type="linear", factor=3.0)),
    "llama 3": ("LlamaForCausalLM", rope(**LLAMA3, original_max_position_embeddings=32)),
    "llama yarn": ("LlamaForCausalLM", rope(**YARN)),
    "llama yarn tuned": (
        "LlamaForCausalLM",
        rope(**YARN, beta_fast=4.0, beta_slow=2.0, mscale=2.0, mscale_all_dim=0.5),
    ),
    "t5": (T5, {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 7}),
    "t5 gated": (
        T5,
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1},
    ),
    "t5 encoder": ("T5EncoderModel", {"feed_forward_proj": "gated-silu"}),
    "llama body": ("LlamaModel", {}),
    "bart scaled": ("BartForConditionalGeneration", {"scale_embedding": True}),
    "distilbert sinusoidal": (
        "DistilBertModel",
        {"sinusoidal_pos_embds": True, "activation": "relu"},
    ),
    "gemma3 both ways": (
        "Gemma3TextModel",
        {"use_bidirectional_attention": True, "sliding_window": 5, "attention_bias": True},
    ),
    "mistral unbounded": ("MistralForCausalLM", {"sliding_window": None, "head_dim": 4}),
    "modernbert biases": (
        "ModernBertModel",
        {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "num_hidden_layers": 3},
    ),
    "qwen2 unbounded": ("Qwen2ForCausalLM", {"use_sliding_window": False, **rope(**YARN)}),
    "qwen3 biases": ("Qwen3ForCausalLM", {"attention_bias": True, "max_window_layers": 0}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_match_transformers(variant, tmp_path):
    class_name, config = VARIANTS[variant]
    peer = random_peer(class_name, **config)
    model = load(peer, tmp_path)
    assert relative_error(model, peer) < 1e-5
    unused = 2 * 2 * model.model_size if "Bart" in class_name else 0  # Its positions start at 2.
    assert model.count_params() == peer.num_parameters() - unused


@pytest.mark.parametrize("config", [{}, {"is_decoder": True, "layer_norm_eps": 0.1}], ids=str)
def test_bert_with_token_types_and_without_its_pooler(config, tmp_path):
    peer = random_peer("BertModel", type_vocab_size=3, **config)
    model = load(peer, tmp_path)
    assert type(model) is ka.TokenEncoder
    assert relative_error(model, peer, token_types=TOKENS % 3) < 1e-5


def test_every_activation_is_the_one_that_transformers_means():
    from keras_attention.convert.config import _ACTIVATIONS
    from tests.helpers import to_numpy

    x = np.linspace(-8, 8, 65, dtype="float32")
    for name, activation in _ACTIVATIONS.items():
        expected = peers.transformers.activations.ACT2FN[name](peers.torch.tensor(x))
        actual = keras.activations.get(activation)(keras.ops.convert_to_tensor(x))
        np.testing.assert_allclose(to_numpy(actual), expected, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("class_name", ["GPT2LMHeadModel", "LlamaForCausalLM", T5])
def test_greedy_continuations_match_transformers(class_name, tmp_path):
    peer = random_peer(class_name, eos_token_id=[1, 2], decoder_start_token_id=0)
    real = REAL if class_name == T5 else REAL[:, ::-1]
    model = load(peer, tmp_path)
    peers.assert_same_continuations(model, peer, TOKENS, real, 6, jit_compile=False)


@pytest.mark.parametrize(
    "class_name",
    [
        "BertForPreTraining",
        "BertForQuestionAnswering",
        "LlamaForSequenceClassification",
        "T5ForTokenClassification",
    ],
)
def test_without_a_task_the_body_loads(class_name, tmp_path):
    peer = random_peer(class_name)
    model = load(peer, tmp_path)
    assert relative_error(model, peer.base_model) < 1e-5


def test_a_second_head_beside_the_language_model_is_left_out(tmp_path):
    peer = random_peer("GPT2DoubleHeadsModel")
    assert relative_error(load(peer, tmp_path), peer) < 1e-5


def test_old_bert_names(tmp_path):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    peer = random_peer("BertModel")
    peer.save_pretrained(tmp_path)
    stray = {"bert.embeddings.position_ids": np.arange(19)[None]}
    edit_tensors(tmp_path, lambda found: {old(name): x for name, x in found.items()} | stray)
    assert relative_error(ka.from_huggingface(tmp_path), peer) < 1e-5


def test_rope_settings_as_transformers_4_wrote_them(tmp_path):
    peer = random_peer("LlamaForCausalLM", **rope(rope_type="linear", factor=3.0))
    peer.save_pretrained(tmp_path)
    old = {
        "rope_parameters": ...,
        "rope_theta": 50,
        "rope_scaling": {"type": "linear", "factor": 3},
    }
    edit_json(tmp_path / "config.json", **old)
    assert relative_error(ka.from_huggingface(tmp_path), peer) < 1e-5


@pytest.mark.parametrize("old_config", [False, True])
def test_t5_with_a_head_of_its_own(old_config, tmp_path):
    peer = random_peer(T5, tie_word_embeddings=False)
    peer.lm_head.weight = peers.torch.nn.Parameter(peers.torch.randn(31, 10))
    peer.save_pretrained(tmp_path)
    if old_config:
        edit_json(tmp_path / "config.json", tie_word_embeddings=False, scale_decoder_outputs=...)
    model = ka.from_huggingface(tmp_path)
    assert not model.tie_embeddings
    assert relative_error(model, peer) < 1e-5


@pytest.mark.parametrize("names", [["lm_head"], ["shared", "encoder.embed_tokens", "lm_head"]])
def test_a_tied_embedding_under_any_of_its_names(names, tmp_path):
    def rename(found):
        shared = found.pop("shared.weight")
        return found | {f"{name}.weight": shared for name in names}

    peer = random_peer(T5, num_layers=1)
    peer.save_pretrained(tmp_path)
    edit_tensors(tmp_path, rename)
    model = ka.from_huggingface(tmp_path)
    assert model.tie_embeddings
    assert relative_error(model, peer) < 1e-5


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_shards_in_half_precision(stored, tmp_path):
    peer = random_peer("LlamaForCausalLM")
    for parameter in peer.parameters():  # Not the rotary frequencies, which are not stored.
        parameter.data = parameter.data.to(getattr(peers.torch, stored))
    peer.save_pretrained(tmp_path, max_shard_size=4000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = ka.from_huggingface(str(tmp_path))
    shutil.rmtree(tmp_path)
    assert {weight.dtype for weight in model.weights} == {"float32"}
    assert relative_error(model, peer.float()) < 1e-5


def test_special_tokens(tmp_path):
    peer = random_peer("LlamaForCausalLM", num_hidden_layers=1, pad_token_id=5, eos_token_id=2)
    model = load(peer, tmp_path)
    assert (model.pad_token, model.end_token) == (5, 2)
    # A chat model's prompts hold its end token, which must not be masked as padding.
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 5])
    model = ka.from_huggingface(tmp_path)
    assert (model.pad_token, model.end_token) == (None, (2, 5))
    model = ka.from_huggingface(tmp_path, pad_token=9, end_token=None)
    assert (model.pad_token, model.end_token) == (9, None)


def test_dropout_rates_and_dtype(tmp_path):
    peer = random_peer("GPT2LMHeadModel", n_layer=1, resid_pdrop=0.2, attn_pdrop=0.3)
    decoder = load(peer, tmp_path).decoder
    block = decoder.blocks[0]
    assert decoder.input_dropout == 0.1
    assert (block.dropout, block.attention.attention_dropout_probability) == (0.2, 0.3)
    model = ka.from_huggingface(tmp_path, dropout=0.0, dtype="bfloat16")
    block = model.decoder.blocks[0]
    assert (block.dropout, block.attention.attention_dropout_probability) == (0, 0)
    assert {weight.dtype for weight in model.weights} == {"bfloat16"}
    assert relative_error(model, peer) < 0.05


@pytest.mark.parametrize(
    ("class_name", "old"),
    [
        (
            "Gemma3ForCausalLM",
            {"rope_theta": 30, "rope_local_base_freq": 5, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 3}},
        ),
        ("ModernBertModel", {"global_rope_theta": 30, "local_rope_theta": 5}),
        ("Qwen2ForCausalLM", {"rope_theta": 30}),
    ],
)
def test_layers_and_their_rotary_settings_as_transformers_4_wrote_them(class_name, old, tmp_path):
    peer = random_peer(class_name)
    peer.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=..., layer_types=..., **old)
    assert relative_error(ka.from_huggingface(tmp_path), peer.from_pretrained(tmp_path)) < 1e-5


@pytest.mark.parametrize(
    "class_name", ["GPT2LMHeadModel", "DistilBertModel", "BartForConditionalGeneration"]
)
def test_another_name_for_a_config_key_is_followed(class_name, tmp_path):
    peer = random_peer(class_name)
    peer.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_attention_heads=2, decoder_attention_heads=2)
    model = ka.from_huggingface(tmp_path)
    assert relative_error(model, peer) > 1e-3
    assert relative_error(model, peer.from_pretrained(tmp_path)) < 1e-5


@pytest.mark.parametrize(
    ("class_name", "large"), [(T5, "DenseReluDense.wo"), ("Gemma3ForCausalLM", "post_feedforward")]
)
def test_states_beyond_float16_stay_in_float32_also_after_saving(class_name, large, tmp_path):
    peer = random_peer(class_name)
    for name, parameter in peer.named_parameters():
        if large in name:
            parameter.data *= 1e5
    load(peer, tmp_path, dtype="mixed_float16").save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.decoder.blocks[0].feed_forward.hidden_projection.compute_dtype == "float16"
    assert relative_error(model, peer) < 0.01


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "vocab.txt": "[CLS]\n[UNK]\n[PAD]\n",
                "tokenizer_config.json": '{"pad_token": "[PAD]"}',
            },
            2,
        ),
        (
            {"vocab.txt": "<s>\n", "special_tokens_map.json": '{"bos_token": {"content": "<s>"}}'},
            None,
        ),
        ({"tokenizer_config.json": '{"do_lower_case": true}'}, 0),
    ],
)
def test_the_tokenizers_files_say_what_padding_is(files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert load(random_peer("BertForMaskedLM", pad_token_id=0), tmp_path).pad_token == expected
