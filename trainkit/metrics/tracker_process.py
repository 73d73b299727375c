"""Sends a run's config and records to MLflow or Weights & Biases. trackers.py starts it, and it imports no trainkit.

Its input is a line of JSON, and at the job's end a line with the status. If that never comes, the job has failed.
tracker.json holds the tracker's id for the run and the last record that was sent, so that a later job goes on there.
"""

import collections
import contextlib
import fcntl
import itertools
import json
import math
import os
import re
import sys
import threading
import time
import traceback
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

SLOW = 30.0  # seconds for one request, before the job is told. Four times as long after the job's end, it gives up
RETRY = 10.0  # seconds after a request has failed
BATCH = 500  # records

Record = tuple[int, dict[str, float]]  # its step, and its values


def _lock(file: TextIO) -> None:
    """Wait for the lock, which lasts until the file is closed. A file system may have none."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


class MLflow:
    def __init__(self, folder: Path, run_id: str | None, uri: str | None, experiment: str | None) -> None:
        import mlflow

        uri = uri or mlflow.get_tracking_uri()
        with contextlib.ExitStack() as files:
            if uri.startswith("sqlite:///"):  # two processes that set up a new database at once would ruin it
                path = Path(uri.removeprefix("sqlite:///").partition("?")[0] + ".lock")
                path.parent.mkdir(parents=True, exist_ok=True)
                _lock(files.enter_context(path.open("a")))
            self.client = mlflow.MlflowClient(uri)
            if run_id is None or not self._has_run(run_id):
                name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "trainkit"
                run_id = self.client.create_run(self._experiment(name), run_name=_name_of(folder)).info.run_id
        self.id: str = run_id

    def _has_run(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return self.client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _experiment(self, name: str) -> str:
        """Find or make the experiment. One that was deleted keeps its name, so the next takes a number."""
        for candidate in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
            found = self.client.get_experiment_by_name(candidate)
            if found is None or found.lifecycle_stage == "active":
                break
        return found.experiment_id if found else self.client.create_experiment(candidate)

    def begin(self, config: dict[str, Any]) -> None:
        """Send the config. A parameter can't change in MLflow, so one that a resume has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        known = self.client.get_run(self.id).data.params
        values = {name: str(config[key]) for key, name in _for_mlflow(config).items()}
        new = [Param(key, value) for key, value in values.items() if key not in known]
        changed = [RunTag(key, value) for key, value in values.items() if known.get(key, value) != value]
        self.client.log_batch(self.id, params=new, tags=changed)
        self.client.update_run(self.id, "RUNNING")

    def log(self, records: list[Record], keys: Iterable[str]) -> None:
        from mlflow.entities import Metric

        now, names = int(1000 * time.time()), _for_mlflow(keys)
        metrics = [Metric(names[key], value, now, step) for step, values in records for key, value in values.items()]
        self.client.log_batch(self.id, metrics)

    def end(self, status: str) -> None:
        self.client.set_terminated(self.id, {"finished": "FINISHED", "stopped": "KILLED"}.get(status, "FAILED"))


class WandB:
    def __init__(self, folder: Path, run_id: str | None, project: str | None, **options: Any) -> None:
        import wandb

        self.id = run_id or uuid.uuid4().hex[:12]
        project = project or os.environ.get("WANDB_PROJECT") or "trainkit"
        self.run = wandb.init(project=project, id=self.id, name=_name_of(folder), dir=folder, resume="allow", **options)

    def begin(self, config: dict[str, Any]) -> None:
        """Send the config, and plot by our step. W&B's own may never repeat, and an evaluation repeats a step."""
        self.run.config.update(config, allow_val_change=True)
        self.run.define_metric("*", step_metric="step")

    def log(self, records: list[Record], keys: Iterable[str]) -> None:
        for step, values in records:
            self.run.log({"step": step, **values})

    def end(self, status: str) -> None:
        self.run.finish(exit_code=int(status not in ("finished", "stopped")))


def _name_of(folder: Path) -> str:
    """Name the run after its folder. A sweep's trial has only a number, so it gets the sweep's name too."""
    return f"{folder.parent.name}/{folder.name}" if folder.name.isdigit() else folder.name


def _for_mlflow(keys: Iterable[str]) -> dict[str, str]:
    """Give each key a name of its own. MLflow takes few signs in one, and none that would leave a folder."""
    keys_by_name: dict[str, str] = {}
    for key in keys:
        parts = re.sub(r"[^\w\-. :/]", "_", key).split("/")
        name = "/".join(part if part.strip(".") else "_" for part in parts)[:250]
        if name in keys_by_name:
            name = f"{name[:241]}-{zlib.crc32(key.encode(errors='backslashreplace')):08x}"
        keys_by_name[name] = key
    return {key: name for name, key in keys_by_name.items()}


class Follower:
    """Reads metrics.jsonl as it grows. A record's position is its step, and how many of that step came before it."""

    def __init__(self, file: TextIO, sent: list[int]) -> None:
        self.file = file
        self.sent = sent
        self.keys: dict[str, object] = {}  # of all records so far, in the order in which they first came
        self._counts: collections.Counter[int] = collections.Counter()
        self._unfinished = ""

    def batches(self) -> Iterator[list[Record]]:
        """Yield the new records that are there now. A job that resumes makes some steps again, which were sent."""
        batch = []
        for line in iter(self.file.readline, ""):
            self._unfinished += line
            if not line.endswith("\n"):
                break
            values, self._unfinished = json.loads(self._unfinished), ""
            step = values.pop("step")
            self.keys.update(values)
            self._counts[step] += 1
            if [step, self._counts[step]] > self.sent:
                self.sent = [step, self._counts[step]]
                batch.append((step, {key: math.nan if value is None else value for key, value in values.items()}))
            if len(batch) == BATCH:
                yield batch
                batch = []
        if batch:
            yield batch


class Sender:
    def __init__(self) -> None:
        self._to_the_job = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # what a library prints goes to the log
        self.request = json.loads(input())
        self._lock_file = Path(self.request["folder"], ".tracker.lock").open("a")  # noqa: SIM115, until the process ends
        self.status = "failed"
        self.has_ended = threading.Event()  # the job
        threading.Thread(target=self._wait_for_the_status, daemon=True).start()

    def _wait_for_the_status(self) -> None:
        self.status = sys.stdin.readline().strip() or "failed"
        self.has_ended.set()

    def say(self, line: str) -> None:
        """Send the job a line. It hears only the first, and may be gone."""
        with contextlib.suppress(OSError, ValueError), self._to_the_job:
            print(" ".join(line.split())[:300].rstrip("."), file=self._to_the_job)

    def patiently(self, request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make a request, and try it again for as long as the job runs."""
        while True:
            is_answered = threading.Event()
            threading.Thread(target=self._watch, args=(is_answered,), daemon=True).start()
            try:
                return request(*args, **kwargs)
            except Exception as error:
                traceback.print_exc()
                is_absent = isinstance(error, ModuleNotFoundError)
                self.say(f'{error}; pip install ".[{self.request["library"]}]" adds it' if is_absent else repr(error))
                if is_absent or self.has_ended.is_set():
                    sys.exit(1)
            finally:
                is_answered.set()
            self.has_ended.wait(RETRY)

    def _watch(self, is_answered: threading.Event) -> None:
        if not is_answered.wait(SLOW):
            self.say(f"it hasn't answered for {SLOW:.0f} s")
            self.has_ended.wait()
            if not is_answered.wait(4 * SLOW):
                os._exit(1)

    def run(self) -> None:
        folder, library, options = Path(self.request["folder"]), self.request["library"], self.request["options"]
        path = folder / "tracker.json"
        self.patiently(_lock, self._lock_file)  # an earlier job's may still be at work
        known = json.loads(path.read_bytes()) if path.is_file() else {}
        if self.request["is_new"] or known.get("where") != [library, options]:
            known = {"where": [library, options], "id": None}

        def remember(**changes: object) -> None:
            known.update(changes)
            path.with_suffix(".partial").write_text(json.dumps(known), encoding="ascii")
            path.with_suffix(".partial").replace(path)

        tracker = self.patiently({"mlflow": MLflow, "wandb": WandB}[library], folder, known["id"], **options)
        remember(id=tracker.id, sent=known["sent"] if tracker.id == known["id"] else [-1, 0])
        self.patiently(tracker.begin, self.request["config"])
        with open(folder / "metrics.jsonl", encoding="utf-8") as file:
            follower = Follower(file, known["sent"])
            is_last_round = False
            while not is_last_round:
                is_last_round = self.has_ended.wait(1)
                for batch in follower.batches():
                    self.patiently(tracker.log, batch, follower.keys)
                    remember(sent=follower.sent)
        self.patiently(tracker.end, self.status)
        self.say("done")


if __name__ == "__main__":
    Sender().run()
