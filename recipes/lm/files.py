"""Finds the data's files, and reads their rows as dicts: JSON, tables, Parquet, and what `datasets` opens."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainkit import InputError
from trainkit_recipes import find, read_json_lines, read_table, read_text, split_named, split_of

from .columns import CHOOSE, Columns, fold
from .pretrained import library

TEXT_FILES = {".jsonl", ".ndjson", ".csv", ".tsv"}
_JSON = {".jsonl", ".ndjson", ".json"}
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")  # owner/name, and perhaps :subset
_NO_DELIMITER = "\x1f"

Rows = list[tuple[str, dict[str, Any]]]  # each with its place


class Source(NamedTuple):
    """A file, or one split of a data set."""

    path: Path
    split: str | None
    dataset: Any = None

    @property
    def is_table(self) -> bool:
        return self.path.suffix.lower() not in _JSON


def sources(root: Path) -> list[Source]:
    if root.is_file():
        return [Source(root, split_of(root, root))]
    is_path = root.parent.exists() or root.suffix.lower() in {*TEXT_FILES, *_JSON, ".parquet"}
    if not is_path and (name := _HUB_NAME.fullmatch(root.as_posix())):
        splits = _opened(f"{root}, which is no path, from the hub", "load_dataset", *name.groups())
        return [Source(root / split, split_named(split), dataset) for split, dataset in splits.items()]
    if not root.exists() and root.parent.is_dir():
        close = difflib.get_close_matches(root.name, [each.name for each in root.parent.iterdir()], 1)
        raise InputError(
            f"recipe.data: {root} doesn't exist." + "".join(f" Did you mean {root.parent / x}?" for x in close)
        )
    json_files = find(root, {".json"})
    saved = [path.parent for path in json_files if path.name == "state.json" and find(path.parent, {".arrow"})]
    paths = find(root, {*TEXT_FILES, ".parquet"}) or [path for path in json_files if split_named(path.name)]
    if saved and not paths:
        return [Source(path, split_of(path, root), _opened(path, "load_from_disk", str(path))) for path in saved]
    paths = paths or [path for path in json_files if not path.name.startswith("dataset_info")]
    if not paths:
        raise InputError(f"{root} holds no JSON, CSV, TSV or Parquet file, and is no folder that datasets has saved.")
    return [Source(path, split_of(path, root)) for path in paths]


def rows_of(source: Source, columns: Columns) -> Rows:
    path = source.path
    if source.dataset is not None or path.suffix.lower() == ".parquet":
        return list(_arrow_rows(source))
    if source.is_table:
        return [(f"{path}, line {line}", row) for line, row in _table_rows(path, columns)]
    values = read_json_lines(path)
    is_array = len(values) > 1 and values[0][0] == values[1][0]
    rows = []
    for number, (line, row) in enumerate(values, 1):
        where = f"{path}, row {number}" if is_array else f"{path}, line {line}"
        if not isinstance(row, dict):
            raise InputError(f'{where}: expected an object with "text" or "messages", not {row!s:.60}.')
        rows.append((where, {fold(key): value for key, value in row.items()}))
    return rows


def _opened(what: object, function: str, *arguments: Any) -> Any:
    datasets = library("datasets")
    try:
        return getattr(datasets, function)(*arguments)
    except Exception as error:  # datasets, pyarrow and the hub's client each have kinds of their own
        raise InputError(f"can't read {what}: {' '.join(str(error).split())}") from error


def _arrow_rows(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    datasets, dataset = library("datasets"), source.dataset
    if dataset is None:
        try:
            dataset = datasets.Dataset(library("pyarrow.parquet").read_table(source.path), fingerprint="unused")
        except (OSError, ValueError) as error:
            raise InputError(f"can't read {source.path}: {error}") from None
    classes = {key: dict(enumerate(kind.names)) for key, kind in dataset.features.items() if hasattr(kind, "names")}
    batches = dataset.with_format(None).iter(1000)
    for number, cells in enumerate((cells for batch in batches for cells in zip(*batch.values())), 1):
        row = dict(zip(dataset.column_names, cells))
        row |= {key: names.get(row[key]) for key, names in classes.items()}
        yield f"{source.path}, row {number}", {fold(key): _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Take out the nulls that Arrow gives an object for the keys of all other rows."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _table_rows(path: Path, columns: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    """Read a CSV or TSV file. Titles may stand above the header."""
    has_one_column = fold(read_text(path).lstrip().partition("\n")[0]).strip('"') in ("text", columns.answer)
    rows = read_table(path, _NO_DELIMITER if has_one_column else None, strip=False).rows
    if all(column and column.isdigit() for column in columns):
        names = [str(number) for number in range(len(rows[0].cells) if rows else 0)]
    else:
        heads = [[fold(cell) for cell in row.cells] for row in rows[:20]]
        start = next((k for k, names in enumerate(heads) if columns.are_among(names)), None)
        if start is None:
            raise InputError(f"{path}: can't tell the prompts and the answers among {heads[:1]}. {CHOOSE}.")
        names, rows = heads[start], [row for row in rows[start + 1 :] if row.cells != rows[start].cells]
    for line, cells in rows:
        if "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{path}, line {line}: it has {len(cells)} cells, not {len(names)}. "
                "Put quotes around a text that holds the delimiter."
            )
        yield line, dict(zip(names, cells + [""] * len(names)))
