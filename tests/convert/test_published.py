"""Published checkpoints against transformers in float32. With `-s`, the figures are printed."""

import subprocess
import sys

import numpy as np
import pytest

import keras_attention as ka
from tests.convert.peers import assert_same_continuations, relative_error, torch, transformers
from tests.helpers import to_numpy

pytestmark = pytest.mark.download

CHECKPOINTS = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}
TEXTS = [
    "The river rose overnight, and by morning the old bridge to the market was under water, so",
    "Hello!",
    "translate English to German: A café on the corner sells 3 kinds of bread for $2.50 each.",
]


def tokenized(name, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(*texts, padding=True, return_tensors="pt")


def assert_near(name, found, expected, share):
    error = np.abs(found - expected).max() / np.abs(expected).max()
    print(f"\n{name}: relative error {error:.1e}")
    assert error < share


@pytest.mark.manual
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_outputs_and_greedy_continuations(name):
    model = ka.from_huggingface(name)
    peer = getattr(transformers, CHECKPOINTS[name]).from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = list(TEXTS)
    if tokenizer.chat_template:  # Such a prompt holds the token that the config calls padding.
        chat = [{"role": "user", "content": "Name a colour."}]
        texts.append(
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        )
    side = "left" if isinstance(model, ka.LanguageModel) else "right"
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="np")
    tokens, real = batch["input_ids"], batch["attention_mask"].astype(bool)
    assert not np.isin(tokens[real], [model.pad_token]).any()

    error = relative_error(model, peer, tokens, real)
    print(f"\n{name}: relative error {error:.1e}")
    assert error < 1e-4
    if peer.can_generate():
        assert_same_continuations(model, peer, tokens, real, count=24)


@pytest.mark.manual
@pytest.mark.parametrize(
    ("name", "task", "suffix"),
    [
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "classification",
            "SequenceClassification",
        ),
        ("dslim/bert-base-NER", "token_classification", "TokenClassification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "span", "QuestionAnswering"),
    ],
)
def test_task_heads_and_their_labels(name, task, suffix):
    model = ka.from_huggingface(name, task=task)
    peer = getattr(transformers, f"AutoModelFor{suffix}").from_pretrained(name)
    batch = tokenized(name, TEXTS, ["Who went to Paris?"] * 3)
    found, expected = to_numpy(model(batch)), peer(**batch)
    if task == "span":
        found, expected = found.swapaxes(1, 2), torch.stack(expected[:2], -1)
    else:
        assert dict(enumerate(model.class_names)) == peer.config.id2label
        expected = expected.logits
    rows = batch["attention_mask"].bool().numpy() if found.ndim == 3 else ...
    assert_near(name, found[rows], expected.detach().numpy()[rows], 1e-4)


@pytest.mark.manual
@pytest.mark.parametrize(
    ("name", "is_normalized"),
    [("all-mpnet-base-v2", True), ("paraphrase-multilingual-MiniLM-L12-v2", False)],
)
def test_sentence_embeddings(name, is_normalized):
    """The second's config calls the token that starts each text padding."""
    name = f"sentence-transformers/{name}"
    batch = tokenized(name, TEXTS)
    states = transformers.AutoModel.from_pretrained(name)(**batch)[0].detach().numpy()
    expected = states.mean(axis=1, where=batch["attention_mask"].bool().numpy()[..., None])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True) if is_normalized else 1
    model = ka.from_huggingface(name, task="embedding")
    assert_near(name, to_numpy(model(batch["input_ids"].numpy())), expected, 1e-4)


@pytest.mark.manual
@pytest.mark.tensorflow
def test_long_passages_get_the_embeddings_of_sentence_transformers(tmp_path):
    tf = pytest.importorskip("tensorflow")
    pytest.importorskip("tensorflow_text")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer(name)
    words = np.random.default_rng(0).choice(TEXTS[0].replace(",", "").split(), 998)
    texts = [*TEXTS, *(" ".join(words[-count:]) for count in (254, 255, 998))]
    assert len(peer.tokenizer(texts[-1])["input_ids"]) == 1000
    model = ka.from_huggingface(name, task="embedding")
    tokenizer = ka.text.Tokenizer.from_huggingface(name)
    served = tf.saved_model.load(ka.export_saved_model(model, tmp_path, tokenizer=tokenizer))
    answer = served.signatures["serving_default"](text=tf.constant(texts))["embeddings"]
    expected = peer.encode(texts)
    for where, found in {"in Python": model(tokenizer(texts)), "served": answer}.items():
        assert_near(f"{name}, {where}", to_numpy(found), expected, 1e-4)


@pytest.mark.manual
def test_t5_under_mixed_float16_is_close_to_float32():
    name = "google/flan-t5-small"
    batch = tokenized(name, TEXTS)
    tokens, real = batch["input_ids"].numpy(), batch["attention_mask"].bool().numpy()
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    error = relative_error(ka.from_huggingface(name, dtype="mixed_float16"), peer, tokens, real)
    print(f"\n{name}: relative error {error:.1e} in float16")
    assert error < 0.01


MEASURE = """
import re, sys
import huggingface_hub.file_download, safetensors, keras_attention as ka

def used(kind):
    with open("/proc/self/status") as status:
        return 1024 * int(re.search(kind + r":\\s*(\\d+)", status.read())[1])

before = used("VmRSS")
model = ka.from_huggingface(sys.argv[1])
print(4 * model.count_params(), used("VmHWM") - before)
"""


@pytest.mark.manual
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_peak_memory_of_loading(name):
    from huggingface_hub import hf_hub_download

    hf_hub_download(name, "model.safetensors")  # The download is not measured.
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, name], text=True)
    weights, peak = map(int, printed.split()[-2:])
    print(f"\n{name}: weights {weights / 1e6:.0f} MB, peak {peak / weights:.2f} times that")
    assert peak <= 2.5 * weights
