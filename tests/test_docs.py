"""The manual's examples run, and it names every key and public name."""

import os
import re
import runpy

import pytest
import torch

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


def microbatch_loop_equals_one_process():
    script = {}
    exec(next(code for code in SCRIPTS.values() if "minibatch_collate" in code), script)
    torch.manual_seed(0)
    clouds = [(torch.rand(k, 3), torch.randn(k, 2)) for k in range(5, 11)]
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in trainkit.RankSampler(6, 5, rank=0, world_size=1):
        optimizer.zero_grad()
        for microbatch in filter(None, (batch[part::3] for part in range(3))):  # each rank's first, second, third
            rows = torch.cat([clouds[k][1] for k in microbatch])
            (model(rows).sum() / sum(len(clouds[k][1]) for k in batch)).backward()
        optimizer.step()
    torch.testing.assert_close(list(script["layers"].parameters()), list(model.parameters()))


def test_the_loop_over_microbatches_is_right_with_unlike_numbers_of_them_and_a_filler():
    run_on(2, microbatch_loop_equals_one_process)
