"""The errors that trainkit raises, and the wording that they share."""

import difflib
import os
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path

MAX_GROUPS = 8  # rows of a report, however many ranks the job has


class InputError(ValueError):
    """An argument, setting or file that can't be used. A job prints its message without a traceback."""


class RankMismatch(RuntimeError):
    """The ranks met in different collectives. Raised on every rank."""


def _closest(word: str, names: list[str]) -> list[str]:
    swapped = [name for name in names if sorted(name.lower()) == sorted(word.lower())]  # difflib misses some of these
    return swapped or difflib.get_close_matches(word, names, n=3)


def suggest(word: object, choices: Iterable[object], prefix: str = "") -> str:
    """A sentence that offers the closest choices, or lists them where none is close."""
    names = [str(choice) for choice in choices]
    close = [prefix + name for name in _closest(str(word), names)]
    if close:
        others = f" (or {', '.join(close[1:])})" if close[1:] else ""
        return f"Did you mean {close[0]}{others}?"
    return f"The choices are: {', '.join(names[:20])}{', ...' * (len(names) > 20)}." if names else ""


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 0`, or `ranks 1-3, 7`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(spans) > MAX_GROUPS:
        spans[MAX_GROUPS:] = [f"... ({len(ordered)} in all)"]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"


def group_ranks(texts: Mapping[int, str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank in sorted(texts):
        groups.setdefault(texts[rank], []).append(rank)
    return groups


def rank_table(texts: Mapping[int, str]) -> str:
    """A line for each distinct text, behind the ranks that gave it. A long table keeps its rarest rows."""
    groups = group_ranks(texts)
    kept = set(sorted(groups, key=lambda text: len(groups[text]))[:MAX_GROUPS])
    rows = [(name_ranks(ranks), text) for text, ranks in groups.items() if text in kept]
    if rest := [rank for rank, text in texts.items() if text not in kept]:
        rows.append((name_ranks(rest), "(others)"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"  {label:<{width}}  {text}".rstrip() for label, text in rows)


def missing_path(key: str, path: Path) -> InputError:
    """Names the closest path that exists, where one step of this one is mistyped."""
    absent = next((step for step in reversed([path, *path.parents]) if not step.exists()), path)
    siblings = os.listdir(absent.parent) if os.access(absent.parent, os.R_OK) and absent.parent.is_dir() else []
    close = [absent.parent / name / path.relative_to(absent) for name in _closest(absent.name, siblings)[:1]]
    return InputError(f"{key}: {path} doesn't exist." + "".join(f" Did you mean {other}?" for other in close))
