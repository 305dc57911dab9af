"""From conversations to texts in which only the chat template's own special tokens count."""

import dataclasses
import re
import time
from datetime import date, timedelta

import tensorflow as tf

from keras_attention.text import strings
from keras_attention.text.chat_template import (
    DATES,
    END,
    ROLES,
    START,
    ChatFormat,
    dated,
    format_of,
)
from keras_attention.text.encoding import Encoder
from keras_attention.text.strings import checked

# It goes before each special token of the template. Unicode keeps it out of any exchanged text.
_MARK = "\U0010ffff"
_STATES = (*ROLES, START, END)
_EPOCH, _LAST_DAY, _SECONDS_PER_DAY = date(1970, 1, 1), date(2099, 12, 31), 86_400


def chat_of(encoder: Encoder) -> "Chat":
    recipe, origin = encoder.recipe, encoder.recipe.files.folder.name
    if not (template := recipe.files.chat_template):
        raise ValueError(f"The tokenizer of {origin} has no chat_template.")
    variables = {f"{role}_token": recipe.pieces[token] for role, token in recipe.roles.items()}
    with tf.init_scope():  # The first use may be in a graph, which cannot make tables.
        return Chat(format_of(template, variables, origin), encoder, origin)


class Chat:
    """`encoder` tokenizes what `texts` gives, and reads a special token in a message as text."""

    def __init__(self, found: ChatFormat, plain: Encoder, origin: str) -> None:
        recipe, fixed = plain.recipe, "\0".join(found.between.values())
        controls = {
            token: x
            for token, x in recipe.added.items()
            if x.special or (x.content in fixed and not x.content.isspace())
        }
        marked = {k: dataclasses.replace(x, content=_MARK + x.content) for k, x in controls.items()}
        # A unigram model would find such a token among its own pieces.
        ids = {
            piece: token for piece, token in recipe.vocabulary.ids.items() if token not in controls
        }
        own = dataclasses.replace(
            recipe,
            vocabulary=dataclasses.replace(recipe.vocabulary, ids=ids),
            added=recipe.added | marked,
            single=[("A", 0)],
            prompt="",
            settings=recipe.settings | {"split_special_tokens": False},
        )
        is_safe = recipe.is_byte_level or recipe.vocabulary.kind == "WordPiece"  # They split it.
        self.encoder = Encoder(own, plain.encode_words if is_safe else None)

        names = sorted((x.content for x in controls.values()), key=len, reverse=True)
        pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")
        between = {pair: pattern.sub(_MARK + r"\g<0>", x) for pair, x in found.between.items()}
        pairs = [(first, second) for first in _STATES for second in _STATES]
        self._between = tf.constant([between.get(pair, "") for pair in pairs])
        self._may_follow = tf.constant([pair in between for pair in pairs])
        self._dates = {form: _each_day(form) for form in sorted(set(DATES.findall(fixed)))}
        self._format, self._origin = found, origin

    def texts(self, roles: tf.Tensor, contents: tf.Tensor) -> tf.Tensor:
        """`[B]`, from `[B,M]`. A conversation ends before its first empty role."""
        is_real = tf.equal(tf.cumsum(tf.cast(tf.equal(roles, ""), tf.int32), axis=1), 0)
        is_role = tf.equal(roles[:, :, None], ROLES)
        message = f"Each role must be one of {ROLES}."
        is_real = checked(is_real, tf.reduce_any(is_role, 2) | ~is_real, message)
        start, end = _STATES.index(START), _STATES.index(END)
        states = tf.where(is_real, tf.argmax(tf.cast(is_role, tf.int32), 2, tf.int32), end)
        before = tf.pad(states, [[0, 0], [1, 0]], constant_values=start)
        pairs = before * len(_STATES) + tf.pad(states, [[0, 0], [0, 1]], constant_values=end)
        allowed = ", ".join(f"{first} to {second}" for first, second in self._format.between)
        message = (
            f"The chat_template of {self._origin} does not take this order of roles. A "
            f"conversation may go only from {allowed}."
        )
        pairs = checked(pairs, tf.gather(self._may_follow, pairs) | tf.equal(before, end), message)

        contents = strings.replace(
            strings.valid_utf8(tf.where(is_real, contents, "")), _MARK, "\ufffd"
        )
        for number, role in enumerate(ROLES):
            contents = tf.where(
                tf.equal(states, number),
                self._edited(role, contents, tf.equal(states, number)),
                contents,
            )
        parts = tf.gather(self._between_today(), pairs) + tf.pad(
            contents, [[0, 0], [0, 1]], constant_values=""
        )
        return tf.strings.reduce_join(parts, axis=1)

    def _between_today(self) -> tf.Tensor:
        if not self._dates:
            return self._between
        # Under op determinism, TensorFlow's clock is an error.
        now = time.time() if tf.executing_eagerly() else tf.timestamp()
        between, today = self._between, tf.cast(now // _SECONDS_PER_DAY, tf.int32)
        for form, days in self._dates.items():
            between = tf.strings.regex_replace(between, strings.literal(dated(form)), days[today])
        return between

    def _edited(self, role: str, contents: tf.Tensor, is_own: tf.Tensor) -> tf.Tensor:
        if refused := self._format.refused[role]:
            pattern = "|".join(f".*{strings.literal(x)}.*" if x else "" for x in refused)
            message = (
                f"The chat_template of {self._origin} has a rule of its own for a message of the "
                f"{role} that holds one of {refused}, which cannot be run as TensorFlow ops."
            )
            contents = checked(contents, ~(is_own & strings.matches(contents, pattern)), message)
        for pattern in self._format.removed[role]:
            contents = strings.replace(contents, pattern.replace(r"\Z", r"\z"), "")
        return contents


def _each_day(form: str) -> tf.Tensor:
    """Each date from the Unix epoch on, as a regex's replacement: TensorFlow has no calendar."""
    days = (_EPOCH + timedelta(x) for x in range((_LAST_DAY - _EPOCH).days + 1))
    return tf.constant([day.strftime(form).replace("\\", r"\\") for day in days])
