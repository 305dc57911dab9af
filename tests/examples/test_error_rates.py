import pytest

from pronunciation.error_rates import edit_distance, error_rates


@pytest.mark.parametrize(
    ("first", "second", "distance"),
    [("kitten", "sitting", 3), ("flaw", "lawn", 2), ("ab", "ba", 2), ("", "abc", 3), ("a", "a", 0)],
)
def test_edit_distance(first, second, distance):
    assert edit_distance(first, second) == edit_distance(second, first) == distance


def test_each_word_is_scored_against_its_nearest_pronunciation():
    lexicon = {
        "read": [("R", "IY", "D"), ("R", "EH", "D")],
        "often": [("AO", "F", "AH", "N"), ("AO", "F", "T", "AH", "N")],
        "a": [("AH",)],
    }
    answers = {"read": ("R", "EH", "D"), "often": ("AO", "F", "T", "EH", "N"), "a": ()}
    rates = error_rates(answers, lexicon)
    assert rates.word == pytest.approx(2 / 3)
    assert rates.phoneme == pytest.approx((0 + 1 + 1) / (3 + 5 + 1))
