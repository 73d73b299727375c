"""Reads the data into records, or generates some. A record's data is a text or a `Chat`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainkit import InputError, SharedDataset
from trainkit_recipes import Reading, Record, by_split

from . import files
from .columns import Columns, Fields
from .files import Source

Reader = Callable[[Source, Columns, Reading], list[Record]]


def records_of(source: Source, columns: Columns, reading: Reading) -> list[Record]:
    rows = files.rows_of(source, columns)
    fields, records = Fields((row for _, row in rows), columns, source.is_table), []
    for where, row in rows:
        SharedDataset.keep_waiting()
        try:
            data = fields.read(row)
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from None
        if data:
            records.append(Record(where, [], 0, data))
        else:
            reading.dropped[f"rows of {source.path.name} dropped for having no text, prompt or answer"] += 1
    if not records:
        raise InputError(f"{source.path} has no text, chat, or row with both a prompt and an answer.")
    unused = [f"not used: {', '.join(map(repr, sorted(fields.unused)[:20]))}"] if fields.unused else []
    reading.notes.append(f"{source.path}: {'; '.join([*sorted(fields.uses), *unused])}")
    return records


def read(root: Path, columns: Columns, wanted: str = "val", reader: Reader = records_of) -> Reading:
    sources = {source.path: source for source in files.sources(root)}
    reading = Reading([], split=wanted)
    train, val = by_split(((path, source.split) for path, source in sources.items()), reading.dropped, wanted)
    reading.train = [record for path in train for record in reader(sources[path], columns, reading)]
    if val is not None:
        reading.val = [record for path in val for record in reader(sources[path], columns, reading)]
    return reading


def generate(count: int = 4000) -> Reading:
    random = np.random.RandomState(0)
    parts = ["the cat|a dog|my friend|the robot", "sees|likes|finds|paints", "a tree|the moon|some bread|an old boat"]
    records = []
    for _ in range(count):
        sentences = [" ".join(random.choice(part.split("|")) for part in parts) for _ in range(random.randint(1, 3))]
        records.append(Record("generated", [], 0, " and ".join(sentences) + "."))
    return Reading(records, notes=["These are generated texts; recipe.data=PATH reads your own."])
