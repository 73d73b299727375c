"""What a run's folder says of the run: its settings, its scores, and how far it has come.

`trainkit compare` and a sweep read it, also while the run goes on. The scores come from metrics.jsonl. status.json adds
what that doesn't show: whether the run has finished, and which score it follows.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.errors import InputError, missing_path
from trainkit.metrics.best import Monitored, monitored, sign_of

STATUS = "status.json"


class Run(NamedTuple):
    folder: Path
    settings: dict[str, Any]  # by dotted key
    status: str  # finished, stopped, failed, or unfinished: it is running, or was killed
    steps: int
    monitor: Monitored | None
    scores: dict[int, dict[str, Any]]  # of each evaluation, by step

    def curve(self, monitor: Monitored) -> list[float]:
        return [values[monitor.name] for values in self.scores.values() if values.get(monitor.name) is not None]

    def last(self, monitor: Monitored) -> float | None:
        return next(reversed(self.curve(monitor)), None)

    def best(self, monitor: Monitored) -> float | None:
        curve = self.curve(monitor) if monitor.sign else []
        return max(curve, key=lambda score: monitor.sign * score, default=None)


def write_status(folder: Path, status: str, monitor: Monitored | None) -> None:
    """Replace status.json. A failure is ignored, since a full disk is for the checkpoint to report."""
    with contextlib.suppress(OSError):
        partial = folder / f"{STATUS}.partial"
        partial.write_text(json.dumps({"status": status, "monitor": monitor}), encoding="ascii")
        partial.replace(folder / STATUS)


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a config to dotted keys, as in `{"train.seed": 0}`. A list stays one value."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{below}": leaf for below, leaf in flattened(value).items()}
        else:
            flat[str(key)] = value
    return flat


def is_run(folder: Path) -> bool:
    """Tell whether trainkit has written the folder. Other tools have files of the same names."""
    if _text(folder / STATUS).startswith('{"status": ') and '"monitor": ' in _text(folder / STATUS):
        return True
    if not any((folder / name).is_file() for name in ("metrics.jsonl", "failure.txt")):
        return False
    if any(" INFO trainkit " in _text(path) for path in folder.glob("*.log")):
        return True
    with contextlib.suppress(InputError):
        return {"mode", "train.batch_size", "train.sync_bn"} <= settings_in(folder).keys()
    return False


def settings_in(folder: Path) -> dict[str, Any]:
    import yaml

    try:
        config = yaml.safe_load(_text(folder / "config.yaml"))
    except (ValueError, yaml.YAMLError):
        raise InputError(f"{folder} has a damaged config.yaml.") from None
    return flattened(config) if isinstance(config, dict) else {}


def read(folder: Path) -> Run:
    try:
        stored = json.loads(_text(folder / STATUS) or "{}")
    except ValueError:
        raise InputError(f"{folder} has a damaged {STATUS}.") from None
    settings = settings_in(folder)
    steps, scores = 0, {}
    for record in _records(folder / "metrics.jsonl"):
        steps = record.pop("step")
        if "train/loss" not in record:
            scores[steps] = record

    status = stored.get("status") or _status_in_the_log(folder)
    if status == "unfinished" and _has_failed_since(folder, folder / STATUS):
        status = "failed"
    monitor = Monitored(*stored["monitor"]) if stored.get("monitor") else None
    if monitor is None and scores and scores[max(scores)]:
        monitor = monitored(settings.get("train.monitor"), next(iter(scores[max(scores)])))
    is_told = "train.monitor" not in settings or str(settings["train.monitor"]).startswith(("+", "-"))
    if monitor and not is_told and not sign_of(monitor.name):  # a stored sign may have been a guess
        monitor = monitor._replace(sign=0)
    return Run(folder, settings, status, steps, monitor, scores)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records, but of the steps only the last, since there may be millions. A line may be half written."""
    lines = _text(path).split("\n")
    for number, line in enumerate(lines):
        if '"train/loss"' not in line or number >= len(lines) - 3:
            with contextlib.suppress(ValueError):
                record = json.loads(line)
                if isinstance(record, dict) and isinstance(record.get("step"), int):
                    yield record


def _status_in_the_log(folder: Path) -> str:
    """Tell the status of a run without a status.json by its last job's lines."""
    last_job = (_text(folder / "train.log") or _text(folder / "eval.log")).rpartition(" INFO trainkit ")[2]
    if " INFO Done: " in last_job:
        return "finished"
    return "stopped" if " INFO Saved and stopped " in last_job else "unfinished"


def _has_failed_since(folder: Path, start: Path) -> bool:
    failure = folder / "failure.txt"
    return failure.is_file() and (not start.is_file() or failure.stat().st_mtime >= start.stat().st_mtime)


def find(folder: Path) -> list[Path]:
    """List the folder itself if it is a run's, and else the runs below it, with numbers in their order."""
    if not folder.exists():
        raise missing_path("compare", folder)
    if folder.is_file():  # as a shell's * gives beside a sweep's trials
        return []
    if is_run(folder):
        return [folder]
    inner = [path for path in folder.iterdir() if path.is_dir() and not (path.is_symlink() and not is_run(path))]
    inner.sort(key=lambda path: (len(path.name) if path.name.isdigit() else 0, path.name))
    return [run for path in inner if not path.name.startswith(".") for run in find(path)]
