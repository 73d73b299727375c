"""`trainkit compare DIR...`: a table of runs, with the settings in which they differ. A sweep ends with it too."""

from collections.abc import Sequence
from pathlib import Path

from trainkit.checkpoint.run_config import run_of
from trainkit.cli.inherit import BEAR_ON_SCORES
from trainkit.errors import InputError, printable
from trainkit.metrics import runs
from trainkit.metrics.best import Monitored
from trainkit.metrics.runs import Run
from trainkit.train.config import Settings

USAGE = "usage: trainkit compare DIR...\n\nEach DIR is a run's folder, or holds runs, as a sweep's does."
_NOT_COMPARED = ("out", "train.stop_at")
_OF_TRAINING = ("train", "optimizer", "scheduler")
MAX_WIDTH = 60  # of a setting's value


def main(arguments: Sequence[str]) -> int:
    if not arguments or {"-h", "--help"} & set(arguments):
        print(USAGE)
        return 0 if arguments else 2
    folders = []
    for argument in arguments:
        folders += runs.find(Path(argument).expanduser())
    if not folders:
        raise InputError(f"there is no run in {' or '.join(arguments)}.")
    print(table([runs.read(folder) for folder in dict.fromkeys(folders)]), end="")
    return 0


def table(found: Sequence[Run]) -> str:
    """Lay the runs out as a table, with two columns for each score that one of them follows."""
    found = [_with_the_weights_settings(run) if _is_evaluation(run) else run for run in found]
    keys = [key for key in dict.fromkeys(key for run in found for key in run.settings) if _differs(key, found)]
    monitors = list(dict.fromkeys(run.monitor for run in found if run.monitor))
    monitors = [each for each in monitors if each.sign or [other.name for other in monitors].count(each.name) == 1]
    titles = [f"{word} {monitor.name}" for monitor in monitors for word in ("best", "last")]
    rows = [["run", *(key.removesuffix("._target_") for key in keys), *titles, "steps", "status"]]
    for run in found:
        settings = [_shown(key, run.settings[key]) if key in run.settings else "-" for key in keys]
        scores = [score for monitor in monitors for score in (run.best(monitor), run.last(monitor))]
        shown = ["-" if score is None else f"{score:.4g}" for score in scores]
        rows.append([str(run.folder), *settings, *shown, str(run.steps), run.status])

    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(found) > 1:
        lines += filter(None, (_winner(found, monitor) for monitor in monitors))
    return "".join(f"{line}\n" for line in lines)


def _is_evaluation(run: Run) -> bool:
    return run.settings.get("mode") == "eval"


def _with_the_weights_settings(run: Run) -> Run:
    """Replace an evaluation's settings for training, which are mere defaults, by those that made its weights."""
    source = _weights_of(run)
    theirs = runs.settings_in(run_of(source)) if source and runs.is_run(run_of(source)) else {}
    own = {key: value for key, value in run.settings.items() if key.split(".")[0] not in _OF_TRAINING}
    is_a_command = "recipe._target_" in own  # it has inherited these, where a call has the defaults
    for name in BEAR_ON_SCORES:
        value = run.settings.get(f"train.{name}", getattr(Settings, name))
        if is_a_command or value != getattr(Settings, name):
            own[f"train.{name}"] = value
    return run._replace(settings=theirs | own)


def _weights_of(run: Run) -> Path | None:
    """Find an evaluation's weights. A relative path starts where its `out` does."""
    folder, out = run.folder.resolve(), Path(str(run.settings.get("out")))
    if folder.name == "eval" and runs.is_run(folder.parent):
        folder = folder.parent
    if not run.settings.get("weights"):
        return folder
    weights = Path(str(run.settings["weights"])).expanduser()
    start = folder.joinpath(*[".."] * len(out.parts)).resolve()
    return next((path for path in (start / weights, weights) if path.exists() or runs.is_run(path.parent)), None)


def _differs(key: str, found: Sequence[Run]) -> bool:
    """Tell whether the runs differ in a setting. One that an older run lacks counts only if it is the recipe's own."""
    with_key = [run for run in found if key in run.settings or (key.startswith("recipe.") and run.settings)]
    values = [run.settings.get(key) for run in with_key]
    return key not in _NOT_COMPARED and any(value != values[0] for value in values)


def _shown(key: str, value: object) -> str:
    if key.endswith("._target_"):
        return str(value).rpartition(".")[2]
    if isinstance(value, float):
        return f"{value:.6g}"
    text = str(value).lower() if isinstance(value, bool) else "null" if value is None else str(value)
    return text if len(text) <= MAX_WIDTH else f"...{text[3 - MAX_WIDTH :]}"


def _winner(found: Sequence[Run], monitor: Monitored) -> str:
    """Name the best run. Evaluations may be of other data, so they compete only with each other."""
    if not monitor.sign:
        return monitor.ask_for_the_sign()
    scored = [run for run in found if run.status != "failed" and run.curve(monitor)]
    trained = [run for run in scored if not _is_evaluation(run)]
    bests = {run.folder: best for run in trained or scored if (best := run.best(monitor)) is not None}
    if not bests:
        return ""
    folder = max(bests, key=lambda folder: monitor.sign * bests[folder])
    kind, word = "run" if trained else "evaluation", "highest" if monitor.sign > 0 else "lowest"
    return printable(f"The best {kind} is {folder}, with the {word} {monitor.name}: {bests[folder]:.4g}.")
