"""`trainkit compare DIR...`: a table of runs, with the settings in which they differ. A sweep ends with it too."""

from collections.abc import Sequence
from pathlib import Path

from trainkit.errors import InputError, printable
from trainkit.metrics import runs
from trainkit.metrics.best import Monitored
from trainkit.metrics.runs import Run

USAGE = "usage: trainkit compare DIR...\n\nEach DIR is a run's folder, or holds runs, as a sweep's does."
_NOT_COMPARED = ("out", "train.stop_at")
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
    """Each score that one of the runs follows has two columns."""
    keys = [key for key in dict.fromkeys(key for run in found for key in run.settings) if _differs(key, found)]
    monitors = list(dict.fromkeys(run.monitor for run in found if run.monitor))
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


def _differs(key: str, found: Sequence[Run]) -> bool:
    """A key that a run lacks, as one from an earlier release may, counts only where it is the recipe's own."""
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
    bests = {run.folder: best for run in found if run.status != "failed" and (best := run.best(monitor)) is not None}
    if not bests:
        return ""
    folder = max(bests, key=lambda folder: monitor.sign * bests[folder])
    word = "highest" if monitor.sign > 0 else "lowest"
    return printable(f"The best run is {folder}, with the {word} {monitor.name}: {bests[folder]:.4g}.")
