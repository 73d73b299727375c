"""Sweeps, under the `trainkit` command and in ranks that are running already, and `trainkit compare`."""

import json
import signal

import pytest
import yaml

import trainkit
from tests.cli.test_hydra import Curious, inside, run, stored
from tests.cli.test_run import TOY
from tests.metrics.test_trackers import mlflow_runs
from tests.ranks import Job, metrics, on_ranks, run_on, torchrun
from tests.toy import Toy
from trainkit import InputError
from trainkit.cli import compare
from trainkit.run import main

slow = pytest.mark.slow
DIVERGING = ["--multirun", "optimizer=sgd", "optimizer.lr=0.01,1e300,0.1"]


def rows_of(text):
    titles, *rows = (line.split("  ") for line in text.splitlines() if "  " in line)
    titles, *rows = ([cell.strip() for cell in row if cell] for row in [titles, *rows])
    return [dict(zip(titles, row, strict=True)) for row in rows]


def assert_the_second_failed(root):
    rows = rows_of((root / "scores.txt").read_text())
    assert [(row["optimizer.lr"], row["status"]) for row in rows] == [
        ("0.01", "finished"),
        ("1e+300", "failed"),
        ("0.1", "finished"),
    ]
    for number in (0, 2):
        errors = [error for _, error in metrics(root / str(number), "val/error")]
        assert float(rows[number]["best val/error"]) == pytest.approx(min(errors), rel=1e-3)
        assert float(rows[number]["last val/error"]) == pytest.approx(errors[-1], rel=1e-3)
    assert (root / "1/failure.txt").read_text().startswith("InputError")


@on_ranks(1, 2)
def test_in_running_ranks_a_failed_job_ends_no_others(tmp_path):
    assert main([*TOY, *DIVERGING, f"out={tmp_path}"]) == 1
    assert_the_second_failed(tmp_path)


@slow
def test_in_running_ranks_a_failure_of_one_rank_still_ends_the_job_with_its_report(tmp_path):
    job = torchrun(tmp_path, 2, "-m", "trainkit.run", *TOY, "-m", "recipe.fault=raise,null", "out=s").finish(40)
    assert job.code == 1 and "Rank 1 failed at step 3" in job.output and not (tmp_path / "s/1").exists(), job.output


@on_ranks(2)
def test_hydras_names_and_folders_in_running_ranks(tmp_path):
    habits = ["+hydra.sweeper.params={recipe.samples:'9,10'}", "+hydra.job.env_set.HABIT=${hydra.job.num}"]
    habits += ["hydra.sweep.dir=h/${recipe.samples}", "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    habits += [
        "hydra.job.config.override_dirname.exclude_keys=[recipe,recipe._target_,recipe.noise,train.precision,train.steps]"
    ]
    run(tmp_path, "-m", f"recipe._target_={Curious.__module__}.Curious", "optimizer.eps=0.1", *habits)
    assert Curious.seen["variable"] == "1"
    assert [stored(tmp_path / f"h/{n}/optimizer.eps=0.1,recipe.samples={n}")["recipe"]["samples"] for n in (9, 10)] == [
        9,
        10,
    ]
    run(tmp_path, "-r", "out=single")
    assert len(metrics(tmp_path / "single")) == 2


@slow
@pytest.mark.exhaustive
def test_under_the_command_a_failed_trial_ends_no_others_and_a_second_sweep_resumes(tmp_path):
    command = [
        "trainkit",
        "--nproc-per-node=2",
        *TOY,
        *DIVERGING,
        "out=my sweep",
        "+hydra.job.env_set.X=${hydra.job.num}",
    ]
    first = Job(tmp_path, *command, "train.stop_at=4").finish(200)
    assert first.code == 1 and first.output.count("2 ranks on cpu") == 3 and "Traceback" not in first.output, (
        first.output
    )
    second = Job(tmp_path, *command, name="second").finish(200)
    assert second.code == 1 and second.output.count("Resuming after step 4") == 2, second.output
    assert_the_second_failed(tmp_path / "my sweep")
    assert second.output.endswith((tmp_path / "my sweep/scores.txt").read_text())


class Accurate(Toy):
    """Its first score is its best. Above a quality of 0.8 it diverges afterwards."""

    def __init__(self, quality: float = 0.0, **arguments):
        super().__init__(**arguments | {"fault": "nan" if quality > 0.8 else None, "at": 4})
        self.quality = quality

    def score(self, predictions):
        return {"accuracy": self.quality / self.global_step, "error": -self.quality / self.global_step}


OPTUNA = [*TOY, "-m", "hydra/sweeper=optuna", f"recipe._target_={__name__}.Accurate", "out=sweep"]


@slow
@pytest.mark.exhaustive
def test_optuna_finds_the_best_of_six_trials_of_which_one_diverges_and_mlflow_has_them_all(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    grid = ["hydra/sweeper/sampler=grid", "recipe.quality=choice(0.1,0.2,0.3,0.4,0.6,0.9)", "hydra.sweeper.n_trials=6"]
    job = Job(tmp_path, "trainkit", "--nproc-per-node=2", *OPTUNA, *grid, "tracker=mlflow", f"tracker.uri={uri}")
    assert job.finish(400).code == 1 and "Traceback" not in job.output, job.output
    rows = {row["recipe.quality"]: row for row in rows_of((tmp_path / "sweep/scores.txt").read_text())}
    assert [row["status"] for _, row in sorted(rows.items())] == ["finished"] * 5 + ["failed"]
    assert f"The best run is {rows['0.6']['run']}, with the highest val/accuracy: 0.2." in job.output
    results = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert results["best_params"] == {"recipe.quality": 0.6} and results["best_value"] == pytest.approx(0.2)

    tracked = mlflow_runs(uri)
    assert sorted(each.status for each in tracked) == ["FAILED"] + ["FINISHED"] * 5
    for each in tracked:
        assert each.curves["train/loss"] == metrics(tmp_path / rows[each.params["recipe.quality"]]["run"]) != []


@slow
def test_optuna_minimises_an_error_and_draws_the_same_trials_again(tmp_path):
    command = ["trainkit", *OPTUNA, "recipe.quality=interval(0,0.7)", "hydra.sweeper.n_trials=2", "train.monitor=error"]
    assert Job(tmp_path, *command).finish(200).code == 0
    again = Job(tmp_path, *command, name="again").finish(200)
    assert again.code == 0 and again.output.count("This run is finished") == 2, again.output
    highest = max(stored(tmp_path / f"sweep/{number}")["recipe"]["quality"] for number in (0, 1))
    results = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert results["best_params"] == {"recipe.quality": highest} and results["best_value"] == pytest.approx(
        -highest / 3
    )


@slow
@pytest.mark.exhaustive(but=["train.seed=0-1"])
@pytest.mark.parametrize(("setting", "trials"), [("train.monitor=accuracy", 0), ("train.seed=0", 1)])
def test_a_direction_against_the_scores_stops_the_sweep_early(tmp_path, setting, trials):
    search = ["recipe.quality=interval(0,0.7)", "hydra.sweeper.direction=minimize"]
    job = Job(tmp_path, "trainkit", *OPTUNA, *search, setting).finish()
    assert job.code == 1 and "a higher val/accuracy is better" in job.output and "Traceback" not in job.output, (
        job.output
    )
    assert job.output.count("trainkit train:") == trials


@slow
def test_under_the_command_a_trial_may_die_in_any_way(tmp_path):
    faults = ["-m", "recipe.fault=SIGKILL,null", "hydra.sweep.dir=s", "hydra.job.chdir=true"]
    job = Job(tmp_path, "trainkit", "--nproc-per-node=2", *TOY, *faults).finish()
    assert job.code != 0 and [row["status"] for row in rows_of((tmp_path / "s/scores.txt").read_text())] == [
        "failed",
        "finished",
    ], job.output


@slow
def test_a_mistake_stops_a_sweep_before_its_first_trial(tmp_path):
    job = Job(tmp_path, "trainkit", *TOY, "-m", "train.epochs=1,0").finish()
    assert job.code == 1 and job.output.startswith("InputError: train.epochs can't be 0"), job.output


@slow
def test_a_signal_saves_the_trial_and_ends_the_sweep(tmp_path):
    job = Job(tmp_path, "trainkit", *TOY, "-m", "train.seed=1,2", "recipe.samples=4000", "recipe.pause=0.1", "out=s")
    job.until(lambda: "parameters" in job.output)
    job.process.send_signal(signal.SIGTERM)
    assert job.finish().code == 0 and "Saved and stopped" in job.output and not (tmp_path / "s/1").exists(), job.output
    assert "-m train.seed=1,2" in job.output and job.output.rstrip().endswith("out=s")


class Sized(Toy):
    def __init__(self, samples, secret=None):
        super().__init__(samples)
        self.token = secret


def fit(out, samples, **settings):
    trainkit.fit(Sized(samples, "hush"), out, batch_size=4, epochs=2, **settings)


def test_compare_shows_runs_of_fit_and_of_an_earlier_release(tmp_path, capsys):
    run_on(1, fit, tmp_path / "runs/a", 8)
    run_on(1, fit, tmp_path / "runs/b", 12, seed=3, stop_at=4)
    capsys.readouterr()
    with inside(tmp_path):
        assert compare.main(["runs"]) == 0
        table = capsys.readouterr().out
        for name in "ab":
            (tmp_path / "runs" / name / "status.json").unlink()
        with open("runs/b/metrics.jsonl", "a") as file:
            file.write(json.dumps({"step": 5, "train/loss": 1.0})[:-4])  # as a job that is writing leaves it
        assert compare.main(["runs/a", "runs/b"]) == 0 and capsys.readouterr().out == table
        with pytest.raises(InputError, match=r"Did you mean runs\?"):
            compare.main(["rusn"])
    columns = ["run", "train.seed", "recipe.samples", "steps", "status"]
    assert [[row[column] for column in columns] for row in rows_of(table)] == [
        ["runs/a", "0", "8", "4", "finished"],
        ["runs/b", "3", "12", "4", "stopped"],
    ]
    assert len(rows_of(table)[0]) == 7 and "hush" not in (tmp_path / "runs/a/config.yaml").read_text()


def test_fit_leaves_a_config_of_the_users_own_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1\n")
    run_on(1, fit, tmp_path, 8)
    assert (tmp_path / "config.yaml").read_text() == "mine: 1\n"


@on_ranks(2)
def test_a_sweep_of_evaluations_shows_their_own_scores(tmp_path):
    sweep = [*TOY, "-m", "train.seed=1,2", f"out={tmp_path}"]
    assert main(sweep) == main([*sweep, "mode=eval", "split=test", "train.monitor=+samples"]) == 0
    rows = rows_of((tmp_path / "scores.txt").read_text())
    assert [(row["run"], row["best test/samples"]) for row in rows] == [(f"{tmp_path}/{k}/eval", "7") for k in (0, 1)]


@slow
@pytest.mark.exhaustive
def test_a_trial_of_verify_gets_two_ranks_in_a_folder_that_is_named_by_the_time(tmp_path):
    job = Job(
        tmp_path, "trainkit", *TOY, "-m", "mode=verify", "train.seed=1,2", "hydra.sweep.dir=s/${now:%S.%f}"
    ).finish()
    assert job.code == 0 and job.output.count("PASSED") == 2, job.output
    (root,) = (tmp_path / "s").iterdir()
    assert (root / "scores.txt").exists() and (root / "1/verify.log").exists()


def assert_each_trial_has_its_folder(root, sweep):
    """`sweep(*overrides)` runs one. The last has the first's rates, and a setting that makes them other runs."""
    sweep("optimizer.lr=0.003,0.03", "train.epochs=1")
    first_losses = metrics(root / "0")
    sweep("optimizer.lr=0.001,0.003,0.03", "train.epochs=2")
    rows = rows_of((root / "scores.txt").read_text())
    assert [(row["optimizer.lr"], row["status"]) for row in rows] == [
        (lr, "finished") for lr in ("0.001", "0.003", "0.03")
    ]
    assert metrics(root / "0")[:3] == first_losses and len(metrics(root / "0")) == 6
    sweep("optimizer.lr=0.003,0.03", "train.epochs=1", "train.seed=1")
    assert [stored(root / str(n))["optimizer"]["lr"] for n in range(5)] == [0.003, 0.03, 0.001, 0.003, 0.03]
    assert "optimizer.lr=0.003" in (root / "0/.hydra/overrides.yaml").read_text()
    assert "train.seed" not in (root / "0/.hydra/overrides.yaml").read_text() and not list(root.glob("*/failure.txt"))


@on_ranks(2)
def test_a_sweep_with_further_values_in_running_ranks(tmp_path):
    def sweep(*overrides):
        assert main([*TOY, "-m", "train.steps=null", *overrides, f"out={tmp_path}"]) == 0

    assert_each_trial_has_its_folder(tmp_path, sweep)


@slow
def test_a_sweep_with_further_values_under_the_command(tmp_path):
    def sweep(*overrides):
        job = Job(tmp_path, "trainkit", *TOY, "-m", "train.steps=null", *overrides, "out=sweep").finish(200)
        assert job.code == 0, job.output

    assert_each_trial_has_its_folder(tmp_path / "sweep", sweep)
