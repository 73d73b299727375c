"""`Recipe.on_metrics`, the gradient's norm, TensorBoard's hyper-parameters, and the real MLflow and W&B."""

import functools
import json
import socket
import time
from typing import NamedTuple

import pytest
import torch

import trainkit
from tests.cli.test_run import RUN, TOY
from tests.ranks import ROOT, Job, metrics, on_ranks, torchrun
from tests.toy import Toy
from trainkit.run import main

slow = pytest.mark.slow


@on_ranks(2)
def test_on_metrics_gets_each_record_on_rank_0_as_it_is_made(tmp_path):
    heard = []

    class Listening(Toy):
        def on_metrics(self, step, metrics):
            assert step == self.global_step
            heard.append({"step": step, **metrics})
            metrics.clear()

    trainkit.fit(Listening(), tmp_path, batch_size=4, epochs=2)
    written = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert len(written) == 8 and heard == (written if trainkit.init().is_main else [])


class Seen(Toy):
    """It keeps its first model, and takes one batch of all its samples."""

    def __init__(self, phases=False):
        super().__init__(samples=6, norm=False)
        self.phases = phases

    def parameters(self, model):
        return {"body": model.body.parameters(), "head": model.head.parameters()} if self.phases else model.parameters()


CASES = {
    "ddp": {},
    "fsdp": {"strategy": "fsdp"},
    "hsdp": {"strategy": "hsdp", "shard_ranks": 1},
    "accumulate": {"accumulate": 2},
    "virtual": {"virtual_ranks": 3},
    "fp16": {"precision": "fp16"},
    "phases": {},
}


@pytest.mark.exhaustive(but=[f"{case}-cpu" for case in CASES] + ["fp16-cuda", "fsdp-cuda"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
def test_the_gradients_norm_before_clipping_is_plain_torchs(tmp_path, case, device):
    recipe, still = Seen(phases=case == "phases"), functools.partial(torch.optim.SGD, lr=0.0)
    trainkit.fit(recipe, tmp_path, still, batch_size=6, clip_norm=1e-3, **CASES[case])
    model = trainkit.load(tmp_path, recipe)
    recipe.errors(model, recipe.collate(list(map(recipe.dataset("train").__getitem__, range(6))))).mean().backward()
    parts = {"grad_norm": model} | ({"head/grad_norm": model.head} if case == "phases" else {})
    for name, part in parts.items():
        expected = torch.nn.utils.clip_grad_norm_(part.parameters(), 1e9).item()
        assert metrics(tmp_path, f"train/{name}") == [
            (1, pytest.approx(expected, rel=1e-2 if case == "fp16" else 1e-5))
        ]


@on_ranks(1)
def test_tensorboard_gets_the_hyperparameters(tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.plugins.hparams import metadata

    main([*TOY, "optimizer.lr=0.25", f"out={tmp_path}"])
    (path,) = tmp_path.rglob("events.*")
    values = [value for event in LegacyEventFileLoader(str(path)).Load() for value in event.summary.value]
    (start,) = (value for value in values if value.tag == metadata.SESSION_START_INFO_TAG)
    found = metadata.parse_session_start_info_plugin_data(start.metadata.plugin_data.content).hparams
    assert found["optimizer.lr"].number_value == 0.25 and found["train.strategy"].string_value == "ddp"


class Tracked(NamedTuple):
    status: str
    params: dict
    curves: dict


def mlflow_runs(uri):
    import mlflow

    client = mlflow.MlflowClient(uri)
    found = []
    for run in client.search_runs([client.get_experiment_by_name("trainkit").experiment_id]):
        histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
        curves = {key: sorted((each.step, each.value) for each in history) for key, history in histories.items()}
        found.append(Tracked(run.info.status, run.data.params, curves))
    return found


class OddlyNamed(Toy):
    def score(self, predictions):
        return super().score(predictions) | {"AP/cat (wild)/..": 1.0, "F1 C++": 2.0, "F1 C##": 3.0}


@slow
def test_mlflow_has_each_record_once_though_the_run_was_killed_and_resumed(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    settings = ["tracker=mlflow", f"tracker.uri={uri}", f"recipe._target_={__name__}.OddlyNamed", "out=run"]
    settings += ["recipe.fault=SIGKILL", "recipe.at=7", "train.checkpoint_every=4", "train.strategy=fsdp"]
    job = torchrun(tmp_path, 2, "--max-restarts=1", *RUN, *settings).finish(200)
    assert job.code == 0 and "Resuming after step 4" in job.output and "tracker=" not in job.output, job.output
    (run,) = mlflow_runs(uri)
    assert run.status == "FINISHED" and run.params["train.strategy"] == "fsdp"
    for key in ("train/loss", "train/grad_norm", "lr", "val/error"):
        assert run.curves[key] == metrics(tmp_path / "run", key)
    assert len(run.curves["val/AP/cat _wild_/_"]) == 3
    assert sorted(curve[0][1] for name, curve in run.curves.items() if name.startswith("val/F1 C__")) == [2, 3]


@slow
def test_short_trials_share_a_new_database_and_a_deleted_run_is_sent_again(tmp_path):
    import mlflow

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    command = [*RUN, "-m", "tracker=mlflow", f"tracker.uri={uri}", "train.seed=0,1,2", "out=sweep"]
    expected = None
    for name in ("first", "second"):
        job = torchrun(tmp_path, 1, *command, name=name).finish(300)
        assert job.code == 0 and "isn't getting" not in job.output, job.output
        expected = expected or sorted(metrics(tmp_path / f"sweep/{number}") for number in range(3))
        assert sorted(run.curves["train/loss"] for run in mlflow_runs(uri)) == expected
        mlflow.MlflowClient(uri).delete_run(json.loads((tmp_path / "sweep/1/tracker.json").read_text())["id"])


@slow
def test_the_tracker_works_on_a_file_system_without_locks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import errno, fcntl\ndef flock(*_): raise OSError(errno.ENOLCK, 'no locks')\nfcntl.flock = flock"
    )
    settings = ["tracker=wandb", "tracker.mode=offline", "out=run"]
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    job = Job(tmp_path, "trainkit", *TOY, *settings, env=env).finish(200)
    assert job.code == 0 and json.loads((tmp_path / "run/tracker.json").read_text())["sent"][0] == 9, job.output


@slow
def test_wandb_offline_gets_the_config_and_the_records_under_one_id(tmp_path):
    from wandb.proto import wandb_internal_pb2

    quiet = {"WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for name, more in (("first", ["train.stop_at=4"]), ("second", [])):
        job = Job(
            tmp_path, "trainkit", *TOY, "tracker=wandb", "tracker.mode=offline", "out=run", *more, name=name, env=quiet
        )
        assert job.finish(200).code == 0 and "Warning" not in job.output, job.output
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name

    losses, keys = [], set()
    for path in files:
        data, position = path.read_bytes(), 7  # a header, and then LevelDB's log: a checksum, a length, a type
        while position < len(data):
            length = int.from_bytes(data[position + 4 : position + 6], "little")
            record = wandb_internal_pb2.Record.FromString(data[position + 7 : position + 7 + length])
            position += 7 + length
            keys |= {item.key for item in record.config.update}
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            losses += [(row["step"], row["train/loss"])] if "train/loss" in row else []
    assert losses == metrics(tmp_path / "run") and "optimizer.lr" in keys


@slow
@pytest.mark.parametrize("trouble", ["fails", pytest.param("hangs", marks=pytest.mark.exhaustive)])
def test_a_tracker_in_trouble_gives_one_warning_and_holds_up_no_step(tmp_path, trouble):
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        uri = f"http://127.0.0.1:{never_answers.getsockname()[1]}" if trouble == "hangs" else "nonsense://"
        job = torchrun(tmp_path, 2, *RUN, "tracker=mlflow", f"tracker.uri={uri}", "train.timeout=8", "out=run")
        job.until(lambda: "Global batch" in job.output)
        began = time.monotonic()
        job.until(lambda: "Done:" in job.output)
        assert time.monotonic() - began < 25
        assert job.finish().code == 0 and job.output.count("tracker=mlflow isn't getting the records") == 1, job.output
    assert len(metrics(tmp_path / "run")) == 9 and "Traceback" not in job.output
