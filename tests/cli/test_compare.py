"""`trainkit compare` on evaluations, on scores without a direction, and among other tools' files."""

import json
import shutil

import trainkit
from tests.cli.test_sweeps import inside, rows_of
from tests.ranks import on_ranks
from tests.toy import Toy
from trainkit.cli import compare
from trainkit.cli.main import main
from trainkit.metrics import runs


def table_of(*folders):
    return compare.table([runs.read(run) for folder in folders for run in runs.find(folder)])


@on_ranks(1)
def test_an_evaluation_shows_the_settings_of_its_weights(tmp_path):
    with inside(tmp_path):
        for name, epochs in (("a", 2), ("b", 3)):
            trainkit.fit(Toy(), f"runs/{name}", epochs=epochs, batch_size=4)
            trainkit.evaluate(Toy(), f"runs/{name}", out=f"scored/{name}")
    table = table_of(tmp_path / "scored")
    assert [row["train.epochs"] for row in rows_of(table)] == ["2", "3"] and "best run" not in table
    table = table_of(tmp_path / "runs/a", tmp_path / "scored/b")
    assert "train.batch_size" not in table and f"The best run is {tmp_path / 'runs/a'}" in table


class Ranked(Toy):
    def score(self, predictions):
        return {"mean_rank": self.samples}


@on_ranks(1)
def test_other_tools_files_are_passed_over_and_no_direction_is_guessed(tmp_path):
    for samples in (8, 9):
        trainkit.fit(Ranked(samples), tmp_path / str(samples))
    (tmp_path / "8/status.json").write_text(json.dumps({"status": "finished", "monitor": ["val/mean_rank", 1]}))
    for folder in (tmp_path, tmp_path / "theirs"):
        folder.mkdir(exist_ok=True)
        (folder / "metrics.jsonl").write_text('{"step": 1, "name": "text"}\n')
        (folder / "status.json").write_text("[]")
        (folder / "config.yaml").write_text("a: !!python/tuple [1]\n")
    assert runs.find(tmp_path) == [tmp_path / "8", tmp_path / "9"]
    assert "best run" not in table_of(tmp_path) and "train.monitor=-mean_rank" in table_of(tmp_path)
    for samples in (8, 9):
        trainkit.fit(Ranked(samples), tmp_path / str(samples), monitor="-mean_rank")
    assert f"The best run is {tmp_path / '8'}" in table_of(tmp_path)


@on_ranks(1)
def test_a_command_resumes_with_the_shape_of_weights_that_have_gone(tmp_path):
    command = ["+recipe=graph", "train.steps=2", "train.eval_every=0"]
    main([*command, "recipe.width=8", f"out={tmp_path / 'a'}"])
    main([*command, f"weights={tmp_path / 'a'}", f"out={tmp_path / 'b'}", "train.stop_at=1"])
    shutil.rmtree(tmp_path / "a")
    assert main([*command, f"out={tmp_path / 'b'}"]) == 0
