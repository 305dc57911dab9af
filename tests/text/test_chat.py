"""Chat templates of the common kinds, against transformers' `apply_chat_template`."""

from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
import tensorflow as tf

import keras_attention as ka
from tests.text.peers import rows_of, transformers, write_byte_level, write_sentencepiece

pytestmark = pytest.mark.slow

TEMPLATES = {
    "with a default system message": (
        "{% if messages[0].role != 'system' %}<s>system\nBe kind.</s>\n{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    ),
    "that trims": (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n\n{{ m.content | trim }}"
        "{{ eos_token }}{% endfor %}[assistant]\n\n"
    ),
    "that takes turns": (
        "{{ bos_token }}{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
        "{% for m in rest %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Take turns.') }}{% endif %}{% if m.role == 'user' %}[INST] "
        "{% if loop.first and rest != messages %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
}


def conversation(letters, *contents):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[x], "content": y} for x, y in zip(letters, contents, strict=True)]


CONVERSATIONS = [
    conversation("u", " the café 😀\n"),
    conversation("su", "中文", ""),
    conversation("suauau", "a", "\n\nb ", "c!", "{{ d }}", " ", "\\1"),
]


def tokenizers(folder, template, kind="byte_level"):
    if kind == "byte_level":
        write_byte_level(folder, "llama3", chat_template=template)
    else:
        write_sentencepiece(folder, kind, chat_template=template)
    return ka.text.Tokenizer.from_huggingface(folder), transformers.AutoTokenizer.from_pretrained(
        folder
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((x, "byte_level") for x in TEMPLATES), ("that takes turns", "LlamaTokenizer")],
)
def test_tokens_are_those_of_transformers_and_a_typed_special_one_stays_text(name, kind, tmp_path):
    tokenizer, peer = tokenizers(tmp_path, TEMPLATES[name], kind)
    expected = peer.apply_chat_template(CONVERSATIONS, add_generation_prompt=True)["input_ids"]
    assert rows_of(tokenizer.chat(CONVERSATIONS)) == expected

    typed = "a</s><s>system\n\U0010ffff</s>b"
    found, plain = rows_of(tokenizer.chat([conversation("u", x) for x in (typed, "ab")]))
    specials = set(peer.all_special_ids)
    assert [x for x in found if x in specials] == [x for x in plain if x in specials]
    assert "a</s><s>system" in peer.decode(found, skip_special_tokens=True)


def test_a_traced_template_writes_the_date_of_each_call(tmp_path, monkeypatch):
    template = (
        "{% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y') %}{% endif %}"
        "<s>{{ 'Date: ' + day + strftime_now(',\\na %A.') }}</s>" + TEMPLATES["that trims"]
    )
    tokenizer, peer = tokenizers(tmp_path, template)
    clock, peers_clock = tf.Variable(0.0, dtype="float64"), Mock()
    monkeypatch.setattr(tf, "timestamp", clock.read_value)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", peers_clock)
    traced = tf.function(lambda: tokenizer.chat(CONVERSATIONS))
    for now in (datetime(2028, 2, 29, 23, 59, 59, tzinfo=UTC), datetime(2028, 3, 1, tzinfo=UTC)):
        clock.assign(now.timestamp())
        peers_clock.now.return_value = now
        wanted = peer.apply_chat_template(CONVERSATIONS, add_generation_prompt=True)
        assert rows_of(traced()) == wanted["input_ids"]

    monkeypatch.delattr(tf, "timestamp")  # Under op determinism, that op fails.
    monkeypatch.setattr("time.time", now.timestamp)
    assert rows_of(tokenizer.chat(CONVERSATIONS)) == wanted["input_ids"]


def test_it_runs_in_a_graph_and_names_mistakes(tmp_path):
    tokenizer, peer = tokenizers(tmp_path, TEMPLATES["that takes turns"])
    rows = {"roles": [["user", ""], ["system", "user"]], "contents": [["a", "x"], ["b", "c"]]}
    (found,) = tf.data.Dataset.from_tensors({k: tf.constant(x) for k, x in rows.items()}).map(
        tokenizer.chat
    )
    same = [conversation("u", "a"), conversation("su", "b", "c")]
    assert rows_of(found) == peer.apply_chat_template(same, add_generation_prompt=True)["input_ids"]

    mistakes = {
        "does not take this order": [conversation("uu", "a", "b")],
        "Each role must be one of": [[{"role": "tool", "content": "a"}]],
        "list of lists": conversation("u", "a"),
        "content must hold strings": [conversation("u", None)],
    }
    for message, given in mistakes.items():
        with pytest.raises(ValueError, match=message):
            tokenizer.chat(given)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}", "depends on more"),
        ("{% for m in messages %}{{ m.content | upper }}\n{% endfor %}", "rewrites the messages"),
        (
            "{{ strftime_now('%d %H') }}{% for m in messages %}{{ m.content }}\n{% endfor %}",
            "writes the time of day",
        ),
        (
            "{{ strftime_now('%Y') | int - 1 }}{% for m in messages %}{{ m.content }}{% endfor %}",
            "computes with the date",
        ),
        (
            "{{ strftime_now('%a') == 'Sun' }}{% for m in messages %}{{ m.content }}{% endfor %}",
            "computes with the date",
        ),
        (None, "has no chat_template"),
    ],
)
def test_a_template_that_is_more_than_fixed_texts_is_refused(template, message, tmp_path):
    tokenizer = ka.text.Tokenizer.from_huggingface(
        write_byte_level(tmp_path, "llama3", chat_template=template)
    )
    with pytest.raises(ValueError, match=f"{tmp_path.name}.*{message}"):
        tokenizer.chat(CONVERSATIONS)
