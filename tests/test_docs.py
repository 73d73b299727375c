"""The manual's examples run, and it names every key and public name."""

import re
import runpy
import shlex

import pytest

import trainkit
import trainkit_recipes
from tests.ranks import ROOT, Job, metrics, run_on
from tests.test_config import configure

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


SCRIPTS = {f"{page.stem}-{k}": code for page in PAGES for k, code in enumerate(blocks(page, "python"))}


def run_script(path):
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("name", SCRIPTS)
def test_examples_run_on_two_ranks(tmp_path, name):
    (tmp_path / "example.py").write_text(SCRIPTS[name])
    run_on(2, run_script, tmp_path / "example.py")


@pytest.mark.slow
def test_the_two_file_recipe_trains_and_verifies(tmp_path):
    page = ROOT / "docs/recipes.md"
    (tmp_path / "conf/recipe").mkdir(parents=True)
    for text in blocks(page, "python") + blocks(page, "yaml"):
        (tmp_path / re.search(r"^# (\S+)$", text, re.M)[1]).write_text(text)  # a comment gives each file's name
    train, verify = (
        Job(tmp_path, *shlex.split(line), env={"PYTHONPATH": ""}).finish().output
        for line in blocks(page, "sh")[0].splitlines()
    )
    (out,) = (path.parent for path in tmp_path.glob("runs/*/model.pt"))
    assert metrics(out, "val/accuracy")[-1][1] > 0.9, train
    assert "PASSED" in verify


def test_every_key_and_name_is_in_the_manual():
    keys = (ROOT / "docs/config.md").read_text()
    for recipe in (ROOT / "configs/recipe").glob("*.yaml"):
        settings = configure(f"+recipe={recipe.stem}")
        for section in ("train", "features", "optimizer", "scheduler", "recipe"):
            assert [key for key in settings[section] if key[0] != "_" and f"`{section}.{key}`" not in keys] == []
    api = (ROOT / "docs/api.md").read_text()
    assert [name for name in trainkit.__all__ if not re.search(rf"`(with )?{name}\b", api)] == []
    recipes = (ROOT / "docs/recipes.md").read_text()
    assert [name for name in trainkit_recipes.__all__ if not re.search(rf"`{name}\b", recipes)] == []


def test_the_architecture_page_names_every_file_once():
    package = ROOT / "trainkit"
    files = [str(path.relative_to(package)) for path in package.rglob("*.py") if path.name != "__init__.py"]
    page = (ROOT / "docs/architecture.md").read_text()
    assert sorted(re.findall(r"`([\w/]+\.py)`", page.partition("## Contributing")[0])) == sorted(files)
