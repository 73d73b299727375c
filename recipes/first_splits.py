"""Finds the split of a run that stored no `History`, but only the outline of its training data.

Such a run trained on all of its training split. It validated on its test split where it had no other, and otherwise
held out single records. Only the data can tell which those were, so checkpoint/migrate.py can't.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trainkit import InputError
from trainkit_recipes.records import Reading, Record
from trainkit_recipes.splitting import History, Keyed, Splits, held_positions, keyed

Read = Callable[..., Reading | None]  # takes "val" or "test", and perhaps another `data`. None: it can't be read


def recall(
    saved: dict[str, Any], reading: Reading, train: list[Keyed], read: Read, share: float, history: History
) -> tuple[History, Splits | None]:
    """Work out the run's history, and its split too if this job has just the data that it began with."""
    own = _first_split(saved, read, share)
    known = own
    if "data" in saved:  # this job may have only the training file of that folder
        known = _first_split(saved, partial(read, data=saved["data"]), share) or own
    if known:
        history = history.after(*known)
        keys = {key for part in known for key, _ in part}
        is_same = own and len(own[0]) == len(known[0]) and all(key in keys for key, _ in train)
        return history, own if is_same else None
    classes = {name for record in reading.train + (reading.val or []) for name in record.classes}
    if "trained" in saved or (classes and classes.isdisjoint(saved["classes"])):  # that is another task's data
        return history, None
    if reading.val is None:
        raise _unknown_split(saved)
    return History({key for key, _ in train if reading.split == "val"}), None


def _first_split(saved: dict[str, Any], read: Read, share: float) -> Splits | None:
    """Give the split that the run made, if `read` gives its data: perhaps renamed, or with rows added at the end."""
    reading = read("val")
    if reading is None:
        return None
    old_name = Path(saved.get("data") or "").name
    count = _known_start(reading.train, saved["source"]) or _known_start(reading.train, saved["source"], old_name)
    if not count:
        return None
    records = reading.train[:count]
    if reading.val is not None:
        return keyed(records), keyed(reading.val, "val")
    test = read("test")
    if test is None:
        return None
    is_alone = [each[:3] for each in test.val or ()] == [each[:3] for each in reading.train]  # and so it was trained on
    if test.split == "test" and test.val and not is_alone:
        return keyed(records), keyed(test.val, "test")
    held, samples = held_positions(records, share), keyed(records)
    return [each for k, each in enumerate(samples) if k not in held], [samples[k] for k in sorted(held)]


def _known_start(records: list[Record], outline: str, name: str = "") -> int:
    """Count the first records that have this `identity.outline`, under `name` if that is given."""
    digest = hashlib.sha256()
    for count, record in enumerate(records, 1):
        described = repr((name or record.name, record.cost, record.classes))
        digest.update(f"{', ' if count > 1 else '['}{described}".encode())
        closed = digest.copy()
        closed.update(b"]")
        if closed.hexdigest()[:16] == outline:
            return count
    return 0


def _unknown_split(saved: dict[str, Any]) -> InputError:
    return InputError(
        "these weights don't list the samples that they were trained on, and their data"
        f"{' at ' + saved['data'] if saved.get('data') else ''} has changed or is gone, so this data may hold some. "
        "Put that data back as it was. Or, if you have samples that the weights never saw, keep them in a file or "
        "folder of their own: called val to train, or called test to evaluate with split=test."
    )
