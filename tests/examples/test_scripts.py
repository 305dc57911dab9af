"""Each example runs from its command line, at a small size."""

import itertools
import json
import re

import keras
import numpy as np
import pytest

pytestmark = pytest.mark.tensorflow

SOUNDS = {"b": "B", "a": "AE1", "d": "D", "é": "EY0", "x": "K S"}
WORDS = ["".join(word) for size in (2, 3, 4) for word in itertools.product(SOUNDS, repeat=size)]


def figure(name, output):
    return float(re.search(rf"^{name} ([-\d.e+]+)%?$", output, re.MULTILINE)[1])


@pytest.fixture
def lexicon_path(tmp_path):
    path = tmp_path / "words.tsv"
    lines = (f"{word.upper()}\t{' '.join(map(SOUNDS.get, word))}\n" for word in WORDS)
    path.write_text("".join(lines), encoding="utf-8")
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--buckets 1 --no-xla",
        "--model rnn --no-xla --buckets 1 --dropout 0.02",
        pytest.param("--buckets 1 --no-xla --rescore", marks=pytest.mark.manual),
    ],
)
def test_pronounce_learns_a_regular_spelling_and_serves_it(flags, lexicon_path, tmp_path, capsys):
    import pronounce
    from pronunciation.export import ask_export

    sizes = "--size 24 --layers 1 --decoder-layers 1 --epochs 10 --batch-tokens 160"
    paths = ["--train", str(lexicon_path), "--output", str(tmp_path)]
    pronounce.main([*flags.split(), *sizes.split(), "--learning-rate", "0.015", *paths])

    output = capsys.readouterr().out
    assert figure("PER", output) <= figure("WER", output) <= 10
    assert re.search(r"same answers for (\d+) of \1 words", output)
    assert not list(tmp_path.glob("checkpoint-*"))
    assert (tmp_path / "alignment.png").read_bytes().startswith(b"\x89PNG")
    phonemes = json.loads((tmp_path / "vocabulary.json").read_text(encoding="utf-8"))["phonemes"]
    assert phonemes[3:] == ["AE", "B", "D", "EY", "K", "S"]
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.input_vocabulary_sizes["decoder_tokens"] == len(phonemes)

    served = ask_export(str(tmp_path / "export" / "1"), ["BÉX", "bàd", "b-ad", ""])
    assert served["BÉX"] == ("B", "EY", "K", "S")
    assert served["bàd"] == served["b-ad"] == ("B", "AE", "D")


@pytest.mark.slow
def test_an_interrupted_run_goes_on_where_it_stopped(lexicon_path, tmp_path, monkeypatch):
    import pronounce

    flags = "--size 8 --layers 1 --decoder-layers 1 --epochs 3 --buckets 1 --batch-tokens 400"
    flags = [*flags.split(), "--train", str(lexicon_path), "--output", str(tmp_path)]
    steps = []

    def begin(callback, epoch, logs=None):
        steps.append((epoch, int(callback.model.optimizer.iterations)))
        if len(steps) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(keras.callbacks.History, "on_epoch_begin", begin)
    for more in ([], [], ["--seed", "1"]):
        with pytest.raises(KeyboardInterrupt):
            pronounce.main([*flags, *more])
    assert steps == [(0, 0), steps[1], steps[1], (0, 0)] and min(steps[1]) > 0


def test_a_saved_model_has_its_vocabulary_before_the_second_is_trained(
    lexicon_path, tmp_path, monkeypatch
):
    import pronounce

    def learn(options, vocabulary, lexicon):
        if (tmp_path / "model.keras").exists():
            raise KeyboardInterrupt
        return pronounce.build_model(options, vocabulary)

    monkeypatch.setattr(pronounce, "learn", learn)
    with pytest.raises(KeyboardInterrupt):
        pronounce.main(["--rescore", "--train", str(lexicon_path), "--output", str(tmp_path)])
    assert "AE" in json.loads((tmp_path / "vocabulary.json").read_bytes())["phonemes"]


def test_one_beam_is_refused_for_rescoring(capsys):
    from pronunciation.options import parse_options

    with pytest.raises(SystemExit):
        parse_options(None, ["--rescore", "--beam-size", "1"])
    assert "--beam-size of 2 or more" in capsys.readouterr().err


def test_the_second_model_scores_each_row_mirrored():
    import keras_attention as ka
    from pronunciation.rescoring import mirrored_scores
    from tests.references.compare import randomize

    model = ka.Seq2SeqTransformer(9, 9, 8, 2, 1)
    model.build()
    found = mirrored_scores(randomize(model), np.int32([[3, 4, 0]]), np.int32([[5, 6, 2, 0]]))
    logits = model({"encoder_tokens": np.int32([[4, 3]]), "decoder_tokens": np.int32([[1, 6, 5]])})
    expected = np.array(keras.ops.log_softmax(logits))[0, range(3), [6, 5, 2]].sum()
    assert float(found[0]) == pytest.approx(expected, 1e-5)


def test_the_transformer_takes_a_size_that_would_give_odd_heads():
    from pronunciation.transformer_model import new_transformer

    model, tokens = new_transformer(5, 6, 10, 1, 1, dropout=0.0), np.int32([[3, 4]])
    assert model({"encoder_tokens": tokens, "decoder_tokens": tokens}).shape == (1, 2, 6)


def test_the_recurrent_model_trains_with_its_dropout():
    from pronunciation.rnn_model import RecurrentPronouncer

    model, tokens = RecurrentPronouncer(5, 5, 2, 1, 1, dropout=0.5), np.int32([[3, 4]])
    model.build()
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    batch = {"encoder_tokens": tokens, "decoder_tokens": tokens}, np.zeros((1, 2, 5), "float32")
    assert model.train_on_batch(*batch) != pytest.approx(model.evaluate(*batch, verbose=0), 1e-4)


def test_pronounce_refuses_another_backend_before_it_trains(monkeypatch):
    import pronounce

    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(SystemExit, match="KERAS_BACKEND=tensorflow, not jax"):
        pronounce.main(["--train", "absent.txt"])


def test_pronounce_names_a_bad_line_and_a_missing_file(lexicon_path, tmp_path):
    import pronounce

    (tmp_path / "bad.txt").write_text("bad B AE D\ndab\n")
    with pytest.raises(SystemExit, match=r"bad\.txt:2: expected a word"):
        pronounce.main(["--train", str(lexicon_path), "--test", str(tmp_path / "bad.txt")])
    with pytest.raises(SystemExit, match=r"No such file.*absent\.txt"):
        pronounce.main(["--train", str(tmp_path / "absent.txt")])


@pytest.mark.parametrize("flags", ["--epochs 0", "--dropout 1", "--test a --validation 0.1"])
def test_pronounce_names_a_bad_flag(flags, capsys):
    from pronunciation.options import parse_options

    with pytest.raises(SystemExit):
        parse_options(None, flags.split())
    assert f"argument {flags.split()[-2]}:" in capsys.readouterr().err


def test_validation_words_are_neither_training_nor_test_words(lexicon_path):
    from pronunciation.splits import load_splits

    train, test = load_splits(lexicon_path, None, None)
    rest, validation = load_splits(lexicon_path, None, 0.2)
    assert sorted([*rest, *validation, *test]) == sorted([*train, *test]) == sorted(WORDS)


@pytest.mark.slow
def test_a_users_test_words_are_left_out_of_the_cmu_dictionary(tmp_path):
    from pronunciation.splits import load_splits

    (tmp_path / "test.txt").write_text("HELLO HH AH L OW\n")
    train, test = load_splits(None, tmp_path / "test.txt", None)
    assert list(test) == ["hello"] and "hello" not in train
    assert train["read"] == [("R", "EH", "D"), ("R", "IY", "D")]


@pytest.mark.slow
def test_wired_by_hand_learns_and_exports(tmp_path, capsys):
    import wired_by_hand

    wired_by_hand.main(["--output", str(tmp_path)])
    output = capsys.readouterr().out
    assert figure("Token accuracy", output) > 95
    assert figure("The export's logits differ by at most", output) < 1e-4


@pytest.mark.slow
def test_attention_pooling_learns_where_to_look(capsys):
    import attention_pooling

    attention_pooling.main([])
    output = capsys.readouterr().out
    assert figure("Accuracy", output) > 95
    assert figure("Weight before the clue", output) < 10
    assert figure("Weight on padding", output) == 0
