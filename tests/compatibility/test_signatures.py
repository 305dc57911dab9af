"""The public API may grow, but a call that worked must go on working."""

import json

import pytest

from tests.compatibility.signatures import SNAPSHOT, breaks, current

OLD = {"f": "(a, b=1, *, c='x', **kwargs)"}


def test_no_public_signature_has_broken():
    assert breaks(json.loads(SNAPSHOT.read_text()), current()) == []


@pytest.mark.parametrize(
    "new",
    [
        "(a, b=1, d=2, *, c='x', **kwargs)",
        "(a, b=1, *, d=None, c='x', **kwargs)",
        "(a=0, b=1, c='x', **kwargs)",
    ],
)
def test_growth_is_no_break(new):
    assert breaks(OLD, {"f": new, "g": "(a)"}) == []


@pytest.mark.parametrize(
    "new",
    [
        "(z, b=1, *, c='x', **kwargs)",
        "(a, d=2, b=1, *, c='x', **kwargs)",
        "(a, *, b=1, c='x', **kwargs)",
        "(a, b=2, *, c='x', **kwargs)",
        "(a, b, *, c='x', **kwargs)",
        "(a, b=1, *, c='x', d, **kwargs)",
        "(a, b=1, **kwargs)",
        "(a, b=1, *, c='x')",
        None,
    ],
)
def test_a_break_is_found(new):
    assert breaks(OLD, {"f": new})


def test_a_removed_name_is_a_break():
    assert breaks(OLD, {}) == ["f is gone"]
