"""The exceptions that trainkit raises, and helpers that word all its messages alike."""

import difflib
import os
import shlex
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path

MAX_GROUPS = 8  # rows of a report, however many ranks the job has


class InputError(ValueError):
    """An argument, setting or file that can't be used. A job prints its message without a traceback."""


class Damaged(InputError):
    """A file is missing, or its bytes were read and are wrong. One that couldn't be read isn't damaged."""


class RankMismatch(RuntimeError):
    """The ranks met in different collectives. Raised on every rank."""


class RemoteError(RuntimeError):
    """Another rank raised on its way into a collective. `headline` is that rank's own report, with its traceback."""

    def __init__(self, message: str, headline: str = "") -> None:
        super().__init__(message)
        self.headline = headline


def add_note(error: BaseException, note: str) -> None:
    """Add a line below another's error, whose type stays as it is. Python shows it from 3.11 on."""
    vars(error).setdefault("__notes__", []).append(note)


def abbreviate(items: Iterable[object], limit: int) -> str:
    """List the first `limit` items, as in `a, b, c, ...`."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words[limit:] = ["..."]
    return ", ".join(words)


def printable(name: str) -> str:
    """Escape the control characters in a name from a user's file, which a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def override(key: str, value: object) -> str:
    """Write `key=value` for a remedy, so that it stays text when it is pasted into a shell."""
    return f"{key}={shlex.quote(str(value))}"


def closest(word: str, names: list[str]) -> list[str]:
    swapped = [name for name in names if sorted(name.lower()) == sorted(word.lower())]  # difflib misses some of these
    return swapped or difflib.get_close_matches(word, names, n=3)


def suggest(word: object, choices: Iterable[object], prefix: str = "") -> str:
    """Write a sentence that offers the closest choices, or lists them where none is close."""
    names = [str(choice) for choice in choices]
    close = [prefix + name for name in closest(str(word), names)]
    if len(close) > 1:
        return f"Did you mean {close[0]} (or {', '.join(close[1:])})?"
    if close:
        return f"Did you mean {close[0]}?"
    if names:
        return f"The choices are: {abbreviate(names, limit=20)}."
    return ""


def missing_path(key: str, path: Path) -> InputError:
    """Make the error for a missing path. It names the closest that exists, where one step of this one is mistyped."""
    message = f"{key}: {path} doesn't exist."
    absent = path
    while not absent.parent.exists():
        absent = absent.parent
    if absent.parent.is_dir() and os.access(absent.parent, os.R_OK):
        close = closest(absent.name, os.listdir(absent.parent))
        if close:
            message += f" Did you mean {absent.parent / close[0] / path.relative_to(absent)}?"
    return InputError(message)


def name_ranks(ranks: Iterable[int]) -> str:
    """Name the ranks, as in `rank 0` or `ranks 1-3, 7`."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(spans) > MAX_GROUPS:
        spans[MAX_GROUPS:] = [f"... ({len(ordered)} in all)"]
    return f"ranks {', '.join(spans)}"


def group_ranks(texts: Mapping[int, str]) -> dict[str, list[int]]:
    """List the ranks that gave each distinct text."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(texts):
        groups.setdefault(texts[rank], []).append(rank)
    return groups


def rank_table(texts: Mapping[int, str]) -> str:
    """Write a line for each distinct text, behind the ranks that gave it. A long table keeps its rarest rows."""
    groups = group_ranks(texts)
    rarest_first = sorted(groups, key=lambda text: len(groups[text]))
    kept = set(rarest_first[:MAX_GROUPS])
    rows = [(name_ranks(ranks), text) for text, ranks in groups.items() if text in kept]
    others = [rank for rank, text in texts.items() if text not in kept]
    if others:
        rows.append((name_ranks(others), "(others)"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"  {label:<{width}}  {text}".rstrip() for label, text in rows)


def at_step(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def headline_of(error: BaseException, rank: int, step: int | None) -> str:
    """Give what a job prints if this is its first error."""
    if isinstance(error, (InputError, RankMismatch)):
        return f"{'InputError' if isinstance(error, Damaged) else type(error).__name__}: {error}"
    if isinstance(error, RemoteError):
        return error.headline
    return f"Rank {rank} failed{at_step(step)}:\n{traceback_of(error).rstrip()}"
