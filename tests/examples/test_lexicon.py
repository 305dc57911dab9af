import re
import unicodedata

import pytest

from pronunciation.lexicon import hold_out, parse_lexicon, read_lexicon

CLEAN = "CAFÉ\tK AE F EY\nO'HARA\tOW HH EH R AH\nREAD\tR IY D\nREAD\tR EH D\n"
EXPECTED = {
    "café": [("K", "AE", "F", "EY")],
    "o'hara": [("OW", "HH", "EH", "R", "AH")],
    "read": [("R", "IY", "D"), ("R", "EH", "D")],
}
SAVED_FORMS = {
    "clean": CLEAN,
    "one space": CLEAN.replace("\t", " "),
    "aligned with spaces": CLEAN.replace("\t", "    "),
    "only tabs": CLEAN.replace(" ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "trailing tabs": CLEAN.replace("\n", " \t\n"),
    "indented": "  " + CLEAN.replace("\n", "\n\t"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "comment lines": ";;; A lexicon\n# of three words\n" + CLEAN,
    "comments after entries": CLEAN.replace("\n", " # name, irish\n"),
    "lower case": CLEAN.lower(),
    "title case": CLEAN.title(),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "curly apostrophe": CLEAN.replace("'", "\u2019"),
    "numbered variants": CLEAN.replace("READ\tR EH", "READ(2)\tR EH"),
    "stress marks": CLEAN.replace("AE", "AE0").replace("EY", "EY1").replace("OW", "OW2"),
    "repeated but for stress": CLEAN + "READ(3)\tR EH2 D\n",
    "quoted cells": re.sub(r"[^\t\n]+", r'"\g<0>"', CLEAN),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form, tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes(SAVED_FORMS[form].encode())
    assert read_lexicon(path) == EXPECTED


def test_a_word_before_a_tab_may_hold_spaces():
    assert parse_lexicon("LA PAZ\tL AA P AA Z", "file") == {"la paz": [("L", "AA", "P", "AA", "Z")]}


def test_other_alphabets_keep_their_case_and_digits():
    assert parse_lexicon("chasse S a s\nfeu f 2\nchat ʃ a", "file") == {
        "chasse": [("S", "a", "s")],
        "feu": [("f", "2")],
        "chat": [("ʃ", "a")],
    }


IPA = "chat\tʃ a\ntache\tt a ʃ\nchoux\tʃ u\ntout\tt u\n"
SWAPPED = re.sub(r"(.*)\t(.*)", r"\2\t\1", IPA)


@pytest.mark.parametrize("marks", ["//", "[]"])
def test_marks_around_a_pronunciation_are_no_phonemes(marks):
    enclosed = re.sub(r"\t(.*)", rf"\t{marks[0]}\1{marks[1]}", IPA)
    assert parse_lexicon(enclosed, "file") == parse_lexicon(IPA, "file")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("word\tipa\n" + IPA, "header row"),
        ("mot\tprononciation\n" + IPA, "header row"),
        ("Lexique du français\n" + IPA.replace("\t", " "), "title"),
        ("слово\tтранскрипция\n" + IPA, "header row"),
        ("単語\t発音\n" + IPA, "header row"),
        ("chat\t/ʃ a/ /ʃ a t/\n" + IPA, "further columns"),
        ("Lexicon v2\n" + IPA, "title"),
        (SWAPPED, "first column holds phonemes"),
        (SWAPPED.replace("\t", " "), "first column holds phonemes"),
        (re.sub(r"\t(.*)", r"\t/\1/", IPA.replace(" ", "")), "spaces between them"),
    ],
)
def test_an_ipa_file_in_another_layout_is_refused(text, cause):
    with pytest.raises(ValueError, match=f"file:1: .*{cause}"):
        parse_lexicon(text, "file")


def test_long_symbols_throughout_and_markers_are_no_header():
    assert parse_lexicon("<unk>\tspn\n" + IPA, "file")["<unk>"] == [("spn",)]
    assert len(parse_lexicon("中国\tzhong1 guo2\n中\tzhong1\n国王\tguo2 wang2", "file")) == 3


@pytest.mark.parametrize(
    "line",
    [
        "CAT",
        "CAT\t# K AE T",
        "CAT,K AE T",
        "CAT;K AE T",
        "CAT\tK AE T\tnoun",
        "CAT 0.9 K AE T",
        "CAT\tK AEE T",
        "word\tpronunciation",
        "LA PAZ L AA P AA Z",
    ],
)
def test_a_bad_line_is_named_by_file_and_number(line, tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes(f"# Comments and blank lines count.\r\n\r\n{line}\r\n{CLEAN}".encode())
    with pytest.raises(ValueError, match=re.escape(f"{path}:3: expected")):
        read_lexicon(path)


def test_swapped_columns_are_refused():
    with pytest.raises(ValueError, match="file:1: expected the word first"):
        parse_lexicon("K AE T\tCAT\nD AO G\tDOG", "file")


@pytest.mark.parametrize(("encoding", "number"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_named(encoding, number, tmp_path):
    path = tmp_path / "words.txt"
    path.write_text("A\tAH\n" + CLEAN, encoding=encoding)
    with pytest.raises(ValueError, match=f"words.txt:{number}: not UTF-8"):
        read_lexicon(path)


def test_a_file_without_entries_is_refused():
    with pytest.raises(ValueError, match=r"file: .* found none"):
        parse_lexicon("# Nothing yet.\n", "file")


def test_a_word_is_held_out_whatever_the_other_words_are():
    lexicon = {f"word{number}": [("W",)] for number in range(4000)}
    kept, held = hold_out(lexicon, 0.25, "test")
    assert kept | held == lexicon and not kept.keys() & held.keys()
    assert len(held) == pytest.approx(1000, abs=100)

    some = dict(list(lexicon.items())[::-3])
    assert hold_out(some, 0.25, "test")[1].keys() == held.keys() & some.keys()
    assert len(hold_out(kept, 0.25, "validation")[1]) == pytest.approx(750, abs=100)
