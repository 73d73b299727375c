"""Labelled texts from tables, or generated."""

import functools
import re
from collections import Counter
from pathlib import Path

import numpy as np

from trainkit import InputError
from trainkit_recipes import Reading, Record, Row, by_split, find, read_table, split_named, split_of

Column = str | int | None
SUFFIXES = {".csv", ".tsv", ".tab", ".jsonl", ".ndjson"}
_NAMES = {
    "text": ("text", "sentence", "utterance", "review", "message", "content", "body", "comment",
             "query", "question", "tweet", "document", "input", "description", "title"),
    "label": ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic", "tag", "y"),
}  # fmt: skip


_NUMBER = re.compile(r"-?[\d.]+")


class _NoLabels(InputError):
    pass


def read(root: Path, text_column: Column, label_column: Column, header: bool | None, wanted: str = "val") -> Reading:
    paths = [root] if root.is_file() else find(root, SUFFIXES)
    paths = paths or [path for path in find(root, {".txt", ".json"}) if split_named(path.name)]
    if not paths:
        raise InputError(f"{root} holds no CSV, TSV or JSON Lines file.")
    reading = Reading([], split=wanted)
    train, val = by_split(((path, split_of(path, root)) for path in paths), reading.dropped, wanted)
    columns = (text_column, label_column, header)
    reading.train = [record for path in train for record in _texts(path, *columns, reading)]
    for path in val or ():
        try:
            records = _texts(path, *columns, reading)
            if split_of(path, root) == "test" and all(record.classes == ["-1"] for record in records):
                raise _NoLabels
            reading.val = (reading.val or []) + records
        except _NoLabels:
            if split_of(path, root) != "test":  # competitions hold back the labels of their test file
                raise
            reading.dropped[f"test files without labels, such as {path}"] += 1
    return reading


def _texts(
    path: Path, text_column: Column, label_column: Column, header: bool | None, reading: Reading
) -> list[Record]:
    rows, named, delimiter = read_table(path)
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    if not widths:
        raise InputError(f"{path} needs two columns, a text and a label, parted by commas, semicolons or tabs.")
    width = widths.most_common(1)[0][0]
    asked = {"text": text_column, "label": label_column}
    known = {_fold(name) for role in _NAMES for name in (*_NAMES[role], asked[role]) if isinstance(name, str)}

    # Titles stand above the table. It begins at a row that names both columns, or else at the first full one.
    heads = [k for k, (_, cells) in enumerate(rows[:20]) if len(known & set(map(_fold, cells))) > 1]
    if named:
        start = 0
    elif heads and header is not False:
        start = heads[0]
    else:
        start = next((k for k, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), 0)
    reading.dropped["title rows skipped"] += start
    rows = rows[start:]
    first, *body = rows
    if named or heads:
        width = len(first.cells)
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line}: it has {len(cells)} cells, not {width}. "
                "Put quotes around a text that holds the delimiter."
            )
        cells += [""] * (width - len(cells))
    names = [] if header is False and not named else first.cells
    label = _column(path, "label", label_column, names, width)
    text = _column(path, "text", text_column, names, width)
    if header is None and not named and not heads:
        header = _has_header(first.cells, body, known)
    if header is False and not named:  # a cell of the first row that looks like a column's name is just a cell
        if label_column is None:
            label = None
        if text_column is None:
            text = None
    text, label = _guess(path, body or rows, text, label, width, names)
    header = named or header is not False
    columns = [repr(first.cells[column]) if header else f"number {column}" for column in (text, label)]
    note = f"{path}: the text is column {columns[0]} and the label is column {columns[1]}"
    reading.notes.append(note if header else f"{note} (no header)")

    _refuse_swallowed_rows(path, body if header else rows, text, label, delimiter)
    records, file_name = [], path.name
    for _, cells in body if header else rows:
        if header and not named and cells == first.cells:
            reading.dropped["repeated headers skipped"] += 1
        elif cells[text] and cells[label]:
            records.append(Record(file_name, [_class_named(cells[label])], len(cells[text]), cells[text], cells[text]))
        else:
            lacking = "label" if cells[text] else "text"
            reading.dropped[f"rows of {path.name} dropped because they have no {lacking}"] += 1
    if not records:
        raise _NoLabels(f"{path} has no row with both a text and a label.")
    return records


@functools.lru_cache(4096)
def _class_named(cell: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell)  # pandas writes 1 as 1.0 where a column has gaps


def _refuse_swallowed_rows(path: Path, rows: list[Row], text: int, label: int, delimiter: str) -> None:
    """A stray quote at the start of one text and another at the end of a later one make one cell of all in between."""
    labels = {cells[label] for _, cells in rows}
    for line, cells in rows if delimiter else ():
        pieces = [piece.split(delimiter) for piece in cells[text].split("\n")]
        place = label if label < text else label - len(cells)
        inner = pieces[1:] if label < text else pieces[:-1]
        like_rows = [piece for piece in inner if len(piece) >= len(cells) and piece[place] in labels]
        if 2 * len(like_rows) > len(inner):
            raise InputError(
                f"{path}, line {line}: a quote opens a text there and closes in line {line + len(inner)}, so the rows "
                'in between would be lost. Put quotes around both texts, and inside them write " as "".'
            )


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _column(path: Path, role: str, asked: Column, names: list[str], width: int) -> int | None:
    folded = list(map(_fold, names))
    if asked is None:
        return next((folded.index(name) for name in _NAMES[role] if name in folded), None)
    if isinstance(asked, str) and _fold(asked) in folded:
        return folded.index(_fold(asked))
    if isinstance(asked, int) and 0 <= asked < width:
        return asked
    raise InputError(
        f"{path} has no column {asked!r} for recipe.{role}_column. Its first row is {names}; numbers count from 0."
    )


def _has_header(first: list[str], body: list[Row], known: set[str]) -> bool:
    """Labels repeat. A first row of short names is a header if none of them comes again in its column."""
    if any(cells[column] == cell for _, cells in body for column, cell in enumerate(first) if cell):
        return False
    return (
        bool(known & set(map(_fold, first)))
        or all(len(cell.split()) <= 2 and not re.search(r"^-?[\d.]+$|[.?!]$", cell) for cell in first)
        or first[:2] == ["0", "1"]
        or any(_heads_labels(cell, [cells[column] for _, cells in body]) for column, cell in enumerate(first))
    )


def _heads_labels(cell: str, values: list[str]) -> bool:
    """Whether the values are labels, and the cell is of another make: a question, say, or words above numbers."""
    labels = set(filter(None, values))
    if not cell or not labels or len(labels) == len(values):
        return False
    is_question = cell.endswith(("?", ":")) and not any(label.endswith(cell[-1]) for label in labels)
    is_sentence = len(cell.split()) > 2 * max(len(label.split()) for label in labels)
    is_above_numbers = not _NUMBER.fullmatch(cell) and all(map(_NUMBER.fullmatch, labels))
    return 2 * len(labels) <= len(values) and (is_question or is_sentence or is_above_numbers)


def _guess(
    path: Path, rows: list[Row], text: int | None, label: int | None, width: int, names: list[str]
) -> tuple[int, int]:
    """The text is the wordiest column, and the label is the only other whose values repeat."""
    columns = {k: values for k in range(width) if (values := [cells[k] for _, cells in rows if cells[k]])}
    if text is None:
        text = max(
            columns.keys() - {label},
            key=lambda k: sum(len(value.split()) + len(value) / 100 for value in set(columns[k])),
            default=None,
        )
    if label is None:
        others = [k for k in columns if k != text]
        others = [k for k in others if not names or _fold(names[k]) not in ("id", "index", "idx")]
        repeating = [k for k in others if 1 < len(set(columns[k])) < len(columns[k])]
        if repeating or len(rows) > 20:  # in a few rows, labels needn't repeat
            others = repeating
        others = [k for k in others if 2 * len(columns[k]) > len(rows)] or others  # a nearly empty one holds none
        label = others[0] if len(others) == 1 else None
    if text is None or label is None or text == label:
        raise _NoLabels(
            f"{path}: can't tell the text and the label among the columns {names or list(range(width))}. "
            "Set recipe.text_column and recipe.label_column, to names or to numbers from 0."
        )
    return text, label


def generate(texts: int = 1500) -> Reading:
    topics = {
        "food": "soup bread bake spicy dinner recipe olive noodles",
        "sport": "goal match coach sprint league referee tennis score",
        "travel": "flight hotel passport ticket beach luggage train visa",
        "weather": "rain storm sunny frost forecast cloudy wind humid",
    }
    filler = "the a about my is we today really some what very next"
    records, random = [], np.random.RandomState(0)
    for number in range(texts):
        topic = list(topics)[number % len(topics)]
        words = [*random.choice(topics[topic].split(), 2), *random.choice(filler.split(), random.randint(2, 20))]
        text = " ".join(random.permutation(words))
        records.append(Record("generated", [topic], len(text), text, identity=text))
    return Reading(records, notes=["These are generated texts; recipe.data=PATH reads your own."])
