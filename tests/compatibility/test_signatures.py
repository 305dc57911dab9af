"""The public API may grow, but a call that worked goes on working unless the changelog says so."""

import importlib.metadata

import pytest

import keras_attention as ka
from tests.compatibility.signatures import breaks, unannounced_breaks

OLD = {"f": "(a, b=1, *, c='x', **kwargs)"}


def test_no_public_signature_has_broken():
    assert unannounced_breaks() == []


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


@pytest.mark.parametrize(
    ("changelog", "is_named"),
    [
        ('- `ka.f` now has\n  `c="y"`.', True),
        ('| `f` | `c="y"` |', True),
        ('- `ka.f` now has `c="z"`.', False),
        ('- `ka.elf` now has `c="y"`.', False),
        ('- `ka.f` is faster.\n- `ka.g` now has `c="y"`.', False),
    ],
)
def test_a_default_may_change_when_the_changelog_names_it(changelog, is_named):
    assert (breaks(OLD, {"f": "(a, b=1, *, c='y', **kwargs)"}, changelog) == []) == is_named


def test_a_removed_name_is_a_break():
    assert breaks(OLD, {}) == ["f is gone"]


def test_the_version_is_that_of_the_installed_package():
    assert ka.__version__ == importlib.metadata.version("keras-attention")
