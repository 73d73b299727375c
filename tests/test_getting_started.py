"""Follows docs/getting-started.md as a reader would: it saves the page's files, and runs the page's commands."""

import json
import re
import shlex

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.ranks import ROOT, Job, metrics
from tests.test_docs import blocks, save_files

PAGE = ROOT / "docs/getting-started.md"


def without_numbers(text):
    """They depend on the machine and on the version of torch."""
    return re.sub(r"\d[\d.]*(e[+-]\d+)?", "#", text)


def run(folder, command, shown):
    """The command must print the lines that the page shows, in their order."""
    job = Job(folder, *shlex.split(command)).finish()
    lines = iter(without_numbers(job.output).splitlines())
    for expected in without_numbers(shown).splitlines():
        assert any(line.startswith(expected.removesuffix("...")) for line in lines), f"{expected}\n{job.output}"
    return job


@pytest.mark.slow
def test_the_page_from_a_new_recipe_to_a_resumed_model(tmp_path):
    train, curves, verify, stop, resume, use = blocks(PAGE, "sh")
    _install, trained, passed, failed, stopped, resumed, predicted = blocks(PAGE, "text")
    wrong_loss, mended_line, script = blocks(PAGE, "py")
    (recipe,) = blocks(PAGE, "python")
    save_files(tmp_path, [recipe, *blocks(PAGE, "yaml"), script])
    first, second = tmp_path / "runs/first", tmp_path / "runs/second"

    assert run(tmp_path, train, trained).code == 0
    assert metrics(first, "val/accuracy")[-1][1] > 0.9

    assert first.parent == tmp_path / curves.split()[-1]
    drawn = EventAccumulator(str(first)).Reload().Tags()["scalars"]
    for record in map(json.loads, blocks(PAGE, "json")[0].splitlines()):
        for key in record.keys() - {"step"}:
            assert key in drawn and record["step"] in dict(metrics(first, key))

    assert run(tmp_path, verify, passed).code == 0
    mended_loss = "".join([*wrong_loss.splitlines(keepends=True)[:-1], mended_line])
    for loss, shown, code in ((wrong_loss, failed, 1), (mended_loss, passed, 0)):
        save_files(tmp_path, [recipe + loss])  # a later method replaces an earlier one
        assert run(tmp_path, verify, shown).code == code
    save_files(tmp_path, [recipe])

    assert run(tmp_path, stop, stopped).code == 0
    assert metrics(second)[-1][0] == 75
    assert run(tmp_path, resume, resumed).code == 0
    torch.testing.assert_close(torch.load(second / "model.pt"), torch.load(first / "model.pt"), rtol=0, atol=0)

    assert predicted in run(tmp_path, use, predicted).output
