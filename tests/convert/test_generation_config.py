"""Every field of `generation_config.json` against transformers, on tiny random checkpoints."""

import json
import random

import keras
import numpy as np
import pytest

import keras_attention as ka
from keras_attention.convert import generation_config, generation_fields
from keras_attention.convert.origin import Origin
from keras_attention.decoding import (
    Beam,
    Force,
    Greedy,
    MinLength,
    NoRepeatNgram,
    RepetitionPenalty,
    Sample,
    Suppress,
)
from tests.convert.peers import edit_json, load, random_peer, torch, transformers
from tests.decoding.toy import rows
from tests.helpers import to_numpy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:transformers")]

ON_JAX = keras.backend.backend() == "jax"  # There a first call is quicker with XLA than without.
SIZE, END = 9, 2  # So few tokens that texts end and repeat.
TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": END}
PROMPTS = np.random.default_rng(0).integers(3, SIZE, (8, 3))
FOLLOWED = {
    "max_new_tokens": [5, 9],
    "max_length": [8, 12],
    "min_length": [5, 7],
    "min_new_tokens": [0, 4],
    "num_beams": [2, 3, 4],
    "length_penalty": [-1.0, 0.0, 2.0],
    "early_stopping": [True, "never"],
    "repetition_penalty": [0.7, 1.8],
    "no_repeat_ngram_size": [2, 3],
    "bad_words_ids": [[[4], [END], [5, 5]], [[3, 7], [6, 6, 6], [8, END]]],
    "suppress_tokens": [[6], [7, 99]],
    "begin_suppress_tokens": [[3, 4, 5, 8], [4, 7, 99]],
    "forced_bos_token_id": [0, 5],
    "forced_eos_token_id": [END],
    "renormalize_logits": [True],
    "eos_token_id": [[END, 8], None],
    # Without do_sample, these must do nothing.
    "temperature": [0.3],
    "top_k": [1],
    "top_p": [0.1],
    "min_p": [0.9],
    "remove_invalid_values": [True],
}
REFUSED = {  # The field, its value, and those beside which it acts.
    "do_sample": (True, {"num_beams": 2}),
    "min_p": (0.1, {"do_sample": True}),
    "top_h": (0.5, {"do_sample": True}),
    "typical_p": (0.5, {"do_sample": True}),
    "epsilon_cutoff": (0.1, {"do_sample": True}),
    "eta_cutoff": (0.1, {"do_sample": True}),
    "num_return_sequences": (2, {"num_beams": 2}),
    "num_beam_groups": (2, {"num_beams": 2, "diversity_penalty": 1.0}),
    "penalty_alpha": (0.6, {}),
    "constraints": ([], {}),
    "force_words_ids": ([[3]], {}),
    "dola_layers": ("high", {}),
    "assistant_ensemble_weight": (0.5, {"assistant_early_exit": 1}),
    "sequence_bias": ([[[3], 1.0]], {}),
    "encoder_repetition_penalty": (1.5, {}),
    "encoder_no_repeat_ngram_size": (2, {}),
    "exponential_decay_length_penalty": ([2, 1.5], {}),
    "guidance_scale": (2.0, {}),
    "watermarking_config": ({"bias": 2.0}, {}),
    "token_healing": (True, {}),
    "max_time": (1.0, {}),
    "is_assistant": (True, {}),
    "cache_implementation": ("quantized", {}),
    "stop_strings": (["\n"], {}),
    # Values that make no sense.
    "early_stopping": ("soon", {"num_beams": 2}),
    "forced_eos_token_id": (99, {}),
    "max_length": ("long", {}),
    "temperature": (-1, {"do_sample": True}),
}


class Pair:
    """A model of transformers and ours, which take the same file of settings."""

    def __init__(self, class_name, folder, favourite, **config):
        self.peer = random_peer(class_name, vocab_size=SIZE, **TOKENS, **config)
        for name, parameter in self.peer.named_parameters():
            if parameter.ndim == 2 and not name.endswith(("wte.weight", "shared.weight")):
                parameter.data *= 2  # So that what comes next depends on the text.
        table = self.peer.get_input_embeddings().weight.data
        table[[END, favourite]] = table[[favourite, END]]  # So that texts end, at various lengths.
        self.model = load(self.peer, folder)
        self.base = TOKENS | ({} if self.model.continues_prompt else {"decoder_start_token_id": 2})

    def use(self, fields):
        self.origin = Origin.of(self.model)
        self.origin.generation_config = self.base | fields
        self.model.end_token = self.origin.generation_config["eos_token_id"] or END
        self.model.pad_token = 1
        if not self.model.continues_prompt:
            self.model.start_token = self.base["decoder_start_token_id"]
        generation_config.read(self.model, self.origin)

    def written(self):
        return json.loads(json.dumps(generation_config.written(self.model, self.origin)))

    def run_peer(self, fields, prompts, **options):
        self.peer.generation_config = transformers.GenerationConfig.from_dict(dict(fields))
        tokens = torch.tensor(prompts)
        return self.peer.generate(tokens, attention_mask=torch.ones_like(tokens), **options)

    def theirs(self, fields, prompts=PROMPTS, begun=None, **options):
        start = prompts.shape[1] if self.model.continues_prompt else 1 + len(begun or ())
        if begun:
            options["decoder_input_ids"] = torch.tensor([[2, *begun]] * len(prompts))
        found = self.run_peer(fields, prompts, **options)[:, start:].numpy()
        ends = [np.flatnonzero(np.isin(x, fields.get("eos_token_id") or [])) for x in found]
        return [
            x[: n[0] + 1 if len(n) else None].tolist() for x, n in zip(found, ends, strict=True)
        ]


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    return Pair("BartForConditionalGeneration", folder, 8, encoder_layers=1)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Pair("GPT2LMHeadModel", tmp_path_factory.mktemp("gpt2"), 4, n_layer=1)


@pytest.fixture(params=["bart", "gpt2"])
def pair(request):
    return request.getfixturevalue(request.param)


def test_every_field_of_transformers_is_classed_and_tried():
    assert set(vars(transformers.GenerationConfig())) <= set(generation_fields.ALL)
    idle = {*generation_fields.WITHOUT_EFFECT, *generation_fields.TOKENS, "diversity_penalty"}
    assert set(generation_fields.ALL) - idle <= {*FOLLOWED, *REFUSED}


def check_random_settings(pair, seed):
    chance = random.Random(seed)
    fields = {name: chance.choice(x) for name, x in FOLLOWED.items() if chance.random() < 0.5}
    fields |= {"num_beams": chance.choice(FOLLOWED["num_beams"]) if seed % 3 else 1}
    has_length = {"max_length", "max_new_tokens"} & set(fields)
    options = {} if has_length and chance.random() < 0.7 else {"max_new_tokens": 7}
    prompts = PROMPTS[:, :1] if seed % 4 == 1 else PROMPTS
    begun = [5, 3] if seed % 4 == 2 and not pair.model.continues_prompt else None
    pair.use(fields)
    found = pair.model.generate(
        prompts,
        decoder_prompt=begun and [begun],
        jit_compile=ON_JAX or pair.model.continues_prompt,
        **options,
    )
    assert rows(found) == pair.theirs(pair.base | fields, prompts, begun, **options), fields
    assert pair.written() == pair.base | fields

    # From the defaults alone, as for settings that a user has made.
    pair.origin.generation_config = pair.base
    assert rows(found) == pair.theirs(pair.written(), prompts, begun, **options), fields


# torch traces nothing, so a case costs little there.
@pytest.mark.parametrize("seed", range(16 if keras.backend.backend() == "torch" else 3))
def test_random_settings_give_the_tokens_of_transformers(pair, seed):
    check_random_settings(pair, seed)


def test_each_kind_of_early_stopping(gpt2):
    answers = []
    for kind in (False, True, "never"):
        fields = {"num_beams": 3, "length_penalty": 2.0, "max_new_tokens": 9}
        gpt2.use(fields := fields | {"early_stopping": kind})
        expected = gpt2.theirs(gpt2.base | fields)
        assert expected not in answers
        assert rows(gpt2.model.generate(PROMPTS, jit_compile=ON_JAX)) == expected
        answers.append(expected)


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_followed_is_refused_when_it_would_act_and_is_written_back(bart, name):
    value, beside = REFUSED[name]
    bart.use({name: value, **beside})
    with pytest.raises(ValueError, match=f"{name}=.* not supported"):
        bart.model.generate(PROMPTS, max_new_tokens=3)
    assert bart.written() == bart.base | {name: value, **beside}


@pytest.mark.tensorflow
def test_a_refusal_is_saved_and_gives_way_to_an_argument(gpt2, tmp_path):
    gpt2.use({"do_sample": True, "min_p": 0.1, "guidance_scale": 2.0})
    gpt2.model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"min_p=0\.1"):
        ka.export_saved_model(model, tmp_path, max_new_tokens=3)
    with pytest.raises(ValueError, match="guidance_scale"):
        model.stream(PROMPTS, max_new_tokens=3, strategy=Greedy())
    found = model.generate(PROMPTS, max_new_tokens=3, strategy=Greedy(), rules=[])
    assert rows(found) == gpt2.theirs(gpt2.base, max_new_tokens=3)


def test_sampling_draws_from_the_distribution_of_transformers(gpt2):
    fields = {"do_sample": True, "temperature": 2.5, "top_k": 6, "top_p": 0.8}
    gpt2.use(fields := fields | {"repetition_penalty": 3.0})
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    scores = gpt2.run_peer(gpt2.base | fields, PROMPTS[:1], **options).scores[0][0]
    expected = scores.softmax(-1).numpy()
    keras.utils.set_random_seed(0)
    found = gpt2.model.generate(np.repeat(PROMPTS[:1], 2048, 0), max_new_tokens=1)
    shares = np.bincount(to_numpy(found.tokens)[:, 0], minlength=SIZE) / 2048
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.035)


@pytest.mark.tensorflow
def test_sampling_has_the_top_k_of_transformers_unless_the_file_lifts_it(gpt2):
    gpt2.use({"do_sample": True})
    expected = transformers.GenerationConfig._get_default_generation_params()["top_k"]
    assert gpt2.model.generation_defaults["strategy"].top_k == expected
    gpt2.use({"do_sample": True, "top_k": 0})
    assert gpt2.model.generation_defaults["strategy"].top_k is None
    gpt2.use({"do_sample": True, "min_p": 0.1, "top_k": 3})
    gpt2.model.generation_defaults["strategy"] = Sample(0.5)
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 0, "top_p": 1.0}
    assert gpt2.written() == gpt2.base | sampling


SUMMARY = {"num_beams": 3, "early_stopping": True, "length_penalty": 2.0, "max_length": 9}
SUMMARY |= {"min_length": 5, "no_repeat_ngram_size": 2, "repetition_penalty": 1.5}
SUMMARY |= {"bad_words_ids": [[4, 4]], "begin_suppress_tokens": [3], "renormalize_logits": True}


@pytest.mark.tensorflow
def test_an_older_config_is_followed_saved_exported_and_written_back(bart, tmp_path):
    import tensorflow as tf

    bart.peer.generation_config = transformers.GenerationConfig(**bart.base)
    bart.peer.save_pretrained(old := tmp_path / "old")
    (old / "generation_config.json").unlink()
    edit_json(old / "config.json", **SUMMARY, force_bos_token_to_be_generated=True)

    def theirs(folder, **options):
        peer = type(bart.peer).from_pretrained(folder)
        return bart.theirs(peer.generation_config.to_diff_dict(), **options)

    expected = theirs(old)
    assert expected != bart.theirs(bart.base, max_new_tokens=8)
    ka.from_huggingface(old).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert rows(model.generate(PROMPTS, jit_compile=False)) == expected
    ka.to_huggingface(model, tmp_path / "new")
    assert theirs(tmp_path / "new") == expected

    options = {"max_new_tokens": 8, "request_settings": ["max_new_tokens"], "warmup_requests": {}}
    served = tf.saved_model.load(ka.export_saved_model(model, tmp_path / "served", **options))
    request = {"tokens": PROMPTS, "lengths": [3] * 8, "max_new_tokens": [8] * 4 + [6] * 4}
    found = served.signatures["generate"](
        **{k: tf.constant(x, "int32") for k, x in request.items()}
    )
    found = ka.decoding.Generation(**found)
    assert rows(found) == expected[:4] + theirs(old, max_new_tokens=6)[4:]


@pytest.mark.tensorflow
def test_changed_defaults_and_tokens_are_written(bart):
    bart.use(SUMMARY | {"their_own": 1})
    bart.model.end_token, bart.model.pad_token = (7, 2), 6
    rules = [Force(0, 0), Force(7, -1), Suppress([3]), Suppress([4]), RepetitionPenalty(2)]
    bart.model.generation_defaults = {"max_new_tokens": 6, "rules": [*rules, MinLength(3)]}
    assert bart.written() == bart.base | {
        "their_own": 1,
        "eos_token_id": [7, 2],
        "pad_token_id": 6,
        "max_new_tokens": 6,
        "forced_bos_token_id": 0,
        "forced_eos_token_id": 7,
        "suppress_tokens": [3, 4],
        "repetition_penalty": 2.0,
        "min_new_tokens": 3,
    }


@pytest.mark.tensorflow
def test_a_model_saved_without_defaults_keeps_the_checkpoints_file(bart):
    bart.use(SUMMARY)
    config = bart.model.get_config()
    del config["generation_defaults"]
    older = type(bart.model).from_config(config)
    assert older.generation_defaults == {}
    assert generation_config.written(older, bart.origin) == bart.base | SUMMARY
    older.generation_defaults = {}
    assert generation_config.written(older, bart.origin) == bart.base


class Own(NoRepeatNgram):
    pass


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("strategy", Beam(2), "set_aside"),
        ("strategy", Sample(seed=1), "seed"),
        ("strategy", Sample(repetition_penalty=2.0), "RepetitionPenalty"),
        ("rules", [Own(2)], "Own"),
        ("rules", [Force(3, 2)], "Force"),
        ("rules", [Force(3, -1), Suppress([3])], "suppressed"),
        ("rules", [Force(3, 0), Suppress([4], step_count=1)], "a step later"),
        ("rules", [NoRepeatNgram(2), NoRepeatNgram(3)], "no_repeat_ngram_size"),
        ("rules", [MinLength(2), MinLength(3, counts_prompt=True)], "keep one"),
        ("stop_sequences", [[3, 4]], "stop_sequences"),
        ("decoder_prompt", [[3]], "decoder_prompt"),
    ],
)
def test_what_the_file_cannot_say_is_refused(bart, key, value, named):
    bart.use({})
    bart.model.generation_defaults[key] = value
    with pytest.raises(ValueError, match=named):
        bart.written()


@pytest.mark.tensorflow
def test_without_a_start_token_the_file_starts_from_its_bos_token(bart):
    bart.use(fields := {"decoder_start_token_id": None, "max_new_tokens": 5})
    expected = bart.theirs(bart.base | fields)
    assert expected != bart.theirs(bart.base, max_new_tokens=5)
    assert rows(bart.model.generate(PROMPTS, jit_compile=False)) == expected


@pytest.mark.tensorflow
def test_whisper_has_its_own_length_and_never_samples(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 7}
    sizes = {f"{stack}_{key}": x for stack in ("encoder", "decoder") for key, x in sizes.items()}
    sizes |= {"d_model": 8, "num_mel_bins": 5, "max_source_positions": 4, "max_target_positions": 9}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=SIZE, **sizes, **TOKENS, decoder_start_token_id=3, init_std=0.5
    )
    peer = transformers.WhisperForConditionalGeneration(config).eval()
    inputs = {"input_features": torch.randn(2, 5, 8)}
    for max_length, count in (4, 4), (9, 8):
        fields = {"suppress_tokens": [1, END], "begin_suppress_tokens": [4, 5, 6, 220]}
        peer.generation_config.update(**fields, max_length=max_length, do_sample=True)
        expected = peer.generate(**inputs).tolist()
        assert len(expected[0]) == count
        assert rows(load(peer, tmp_path).generate(inputs, jit_compile=False)) == expected


@pytest.mark.tensorflow
def test_generate_takes_what_a_hugging_face_tokenizer_gives(gpt2):
    gpt2.use({"max_new_tokens": 3})
    inputs = {"input_ids": [[3, 4, 5], [8, 8, 6]], "attention_mask": [[1, 1, 1], [0, 0, 1]]}
    expected = [
        gpt2.theirs(gpt2.base, np.array([x]), max_new_tokens=3)[0] for x in ([3, 4, 5], [6])
    ]
    for kind in (None, "np", "pt"):
        encoded = transformers.BatchEncoding(dict(inputs), tensor_type=kind)
        assert rows(gpt2.model.generate(encoded)) == expected
