"""The manual's examples run, and it names every key and public name."""

import os
import re
import runpy

import pytest

import trainkit
import trainkit_recipes
from tests.cli.test_config import configure
from tests.ranks import ROOT, run_on

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def save_files(folder, texts):
    for text in texts:
        path = folder / re.search(r"^# (\S+)$", text, re.M)[1]  # a comment gives each file's name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


SCRIPTS = {f"{page.stem}-{k}": code for page in PAGES for k, code in enumerate(blocks(page, "python"))}


def run_script(path):
    """In its own folder, so that it doesn't resume the run of an earlier test."""
    before = os.getcwd()
    os.chdir(path.parent)
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        os.chdir(before)


@pytest.mark.parametrize("name", SCRIPTS)
def test_examples_run_on_two_ranks(tmp_path, name):
    (tmp_path / "example.py").write_text(SCRIPTS[name])
    run_on(2, run_script, tmp_path / "example.py")


def test_every_key_and_name_is_in_the_manual():
    keys = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("config", "built-in-recipes", "language-models"))
    for recipe in (ROOT / "configs/recipe").glob("*.yaml"):
        settings = configure(f"+recipe={recipe.stem}")
        for section in ("train", "features", "optimizer", "scheduler", "recipe"):
            assert [key for key in settings[section] if key[0] != "_" and f"`{section}.{key}`" not in keys] == []
    api = (ROOT / "docs/api.md").read_text()
    assert [name for name in trainkit.__all__ if not re.search(rf"`(with )?{name}\b", api)] == []
    recipes = (ROOT / "docs/recipes.md").read_text()
    assert [name for name in trainkit_recipes.__all__ if not re.search(rf"`{name}\b", recipes)] == []


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)]
            if not target.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
