import itertools

import numpy as np
import pytest

from pronunciation.batches import Batches, choose_bucket_limits, decoder_tokens
from pronunciation.vocabulary import Vocabulary


@pytest.mark.parametrize("bucket_count", [1, 2, 3, 4])
def test_bucket_limits_pad_as_little_as_any_others(bucket_count):
    lengths = np.random.default_rng(0).poisson(5, 200) + 1

    def padded(limits):
        return sum(min(limit for limit in limits if limit >= length) for length in lengths)

    others = itertools.combinations(range(1, max(lengths)), bucket_count - 1)
    limits = choose_bucket_limits(lengths.tolist(), bucket_count)
    assert len(limits) == bucket_count
    assert padded(limits) == min(padded([*other, max(lengths)]) for other in others)


def test_a_pass_holds_every_pronunciation_in_one_shape_per_bucket():
    words = ["".join(word) for size in range(1, 7) for word in itertools.product("ab", repeat=size)]
    lexicon = {word: [tuple(word.upper()), ("X",)] for word in words}
    vocabulary = Vocabulary.from_lexicon(lexicon)
    batches = Batches(lexicon, vocabulary, batch_tokens=50, bucket_count=3, seed=0)

    first, second = list(batches), list(batches)
    assert len(first) == len(batches)
    assert len({(inputs["encoder_tokens"].shape, labels.shape) for inputs, labels in first}) == 3
    seen = {
        ("".join(vocabulary.letters[t] for t in letters if t), vocabulary.decode_phonemes(row))
        for inputs, labels in first
        for letters, row in zip(inputs["encoder_tokens"], labels, strict=True)
    }
    assert seen == {(word, phonemes) for word in lexicon for phonemes in lexicon[word]}
    assert [labels.tolist() for _, labels in first] != [labels.tolist() for _, labels in second]


def test_the_decoder_reads_the_labels_one_step_late():
    labels = np.array([[5, 6, 2], [7, 2, 0]])
    assert decoder_tokens(labels).tolist() == [[1, 5, 6], [1, 7, 0]]


def test_a_letter_that_the_lexicon_lacks_becomes_its_base_or_is_left_out():
    vocabulary = Vocabulary.from_lexicon({"née": [("N", "EY")]})
    assert vocabulary.letters[3:] == ("e", "n", "é")
    assert vocabulary.encode_word("éè-ñ") == [5, 3, 4]
