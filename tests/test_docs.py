"""The manual's code runs, its links lead somewhere, and the API reference is current."""

import re
import runpy
from pathlib import Path

import keras
import pytest

from tests.distribution.processes import launch
from tools import api_reference

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def program(page):
    """The page's `python` blocks, each line where the page has it, so that tracebacks are right."""
    text, code = read(page), ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.download] * (page.stem == "recipes"))
        for page in PAGES
        if "```python" in read(page)
    ],
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    script, empty = tmp_path / f"page_{page.stem}.py", tmp_path / "empty"
    script.write_text(program(page), encoding="utf-8")
    empty.mkdir()
    if "set_logical_device_configuration" in program(page):  # It must precede the first operation.
        launch([script], tmp_path, cwd=empty)
        return
    monkeypatch.chdir(empty)
    keras.backend.clear_session()  # So that layers get the names that a new process gives them.
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        keras.backend.clear_session()  # A page may have set a dtype policy.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", read(page)))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} does not exist."
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), f"{target.name} has no heading for #{anchor}."


def test_each_architecture_takes_at_most_30_lines():
    recipes = read(ROOT / "docs/building.md").split("\n### ")[1:]
    assert len(recipes) == 5
    for recipe in recipes:
        code = "".join(block[2] for block in FENCE.finditer(recipe))
        assert len(code.splitlines()) <= 30 and "._" not in code.replace(".__init__", "")


def test_each_recipe_takes_at_most_20_lines():
    blocks = FENCE.finditer(read(ROOT / "docs/recipes.md"))
    assert max(len(block[2].splitlines()) for block in blocks) <= 20


def test_the_api_reference_is_current():
    is_current = read(api_reference.PAGE) == api_reference.page()
    assert is_current, "Run `python -m tools.api_reference`."
