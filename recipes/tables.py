"""CSV, TSV and JSON Lines, as people and spreadsheets save them, to rows of cells."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from trainkit import InputError
from trainkit_recipes.decoding import read_text

_DELIMITERS = (",", ";", "\t", "|")
_SAMPLE = re.compile(r"(?s).{0,30000}[^\n]{0,30000}")  # the lines that the delimiter is told from
# In TSV a quote is often just a character. It encloses a cell only if it closes where the cell ends.
_TSV_CELL = re.compile(r'(?:"(?P<quoted>[^"]*(?:""[^"]*)*)"|(?P<plain>[^\t\n]*))(?P<end>\t|\n|\Z)')
_PLAIN_CELL = re.compile(r"(?P<plain>[^\t\n]*)(?P<end>\t|\n|\Z)")


class Row(NamedTuple):
    line: int  # in the file
    cells: list[str]


class Table(NamedTuple):
    rows: list[Row]  # those that aren't empty
    has_names: bool  # whether the first is known to hold the columns' names
    delimiter: str = ""


def read_table(path: Path, delimiter: str | None = None, strip: bool = True) -> Table:
    """Read the rows. Without `strip`, cells keep their white space, unless the file pads those of its first row."""
    import clevercsv  # it takes a third of a second, which other recipes are spared

    text = read_text(path).rstrip("\x1a")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        return Table(*_json_rows(path, text))
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text):  # Excel's hint
        text, delimiter = text[declared.end() - 1 :], declared[1]
    elif delimiter is None:
        dialect = clevercsv.Detector().detect(_SAMPLE.match(text)[0], _DELIMITERS)  # type: ignore[index]
        delimiter = (dialect and dialect.delimiter) or ("," if path.suffix.lower() == ".csv" else "\t")
    rows = _tsv_rows(text) if delimiter == "\t" else _csv_rows(text, delimiter, path)
    rows = [row for row in rows if any(map(str.strip, row.cells))]
    if strip or not rows:
        return Table([Row(line, [cell.strip() for cell in cells]) for line, cells in rows], False, delimiter)
    is_indented = delimiter != "\t" and (f"{delimiter}  " in text or "\n  " in text)
    exact = dict(_csv_rows(text, delimiter, path, is_exact=True) if is_indented else rows)
    if any(cell != cell.strip() for cell in exact.get(rows[0].line, ())):
        return Table([Row(line, [cell.rstrip() for cell in cells]) for line, cells in rows], False, delimiter)
    return Table([Row(line, _indented(cells, exact.get(line, []))) for line, cells in rows], False, delimiter)


def _indented(cells: list[str], exact: list[str]) -> list[str]:
    """Put back the indentation of cells without quotes. A space before or after a single line is how people type."""
    pairs = zip(cells, exact if len(exact) == len(cells) else cells)
    cells = [own if own.startswith("  ") and own.lstrip(" ") == cell else cell for cell, own in pairs]
    return [cell if "\n" in cell else cell.rstrip(" ") for cell in cells]


def _csv_rows(text: str, delimiter: str, path: Path, is_exact: bool = False) -> list[Row]:
    limit = csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=not is_exact, strict=not is_exact)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f'{path}, line {line}: a quote opens a cell and doesn\'t close it. Inside quotes, write " as "".'
        ) from None
    finally:
        csv.field_size_limit(limit)
    return rows


def _tsv_rows(text: str) -> list[Row]:
    """A quoted cell with a tab and a line break is two stray quotes, if the rows come out even without it."""
    plain = _split_tsv(text, trust_quotes=False)
    is_even = len({len(cells) for _, cells in plain if any(cells)}) == 1
    quoted = plain if is_even or '"' not in text else _split_tsv(text, trust_quotes=True)
    return quoted if len({len(cells) for _, cells in quoted if any(cells)}) == 1 else plain


def _split_tsv(text: str, trust_quotes: bool) -> list[Row]:
    rows = [Row(1, [])]
    position, line = 0, 1
    while position < len(text):
        cell: Any = _TSV_CELL.match(text, position)
        quoted = cell["quoted"] or ""
        if not trust_quotes and "\n" in quoted and "\t" in quoted:
            cell = _PLAIN_CELL.match(text, position)
        rows[-1].cells.append(quoted.replace('""', '"') if cell["plain"] is None else cell["plain"])
        position = cell.end()
        line += cell.group().count("\n")
        if cell["end"] == "\n":
            rows.append(Row(line, []))
    return rows


def read_json_lines(path: Path) -> list[tuple[int, Any]]:
    """Each value with its line. Values may span lines, or stand in one array."""
    return _json_values(path, read_text(path).rstrip("\x1a"))


def _json_values(path: Path, text: str) -> list[tuple[int, Any]]:
    decoder, space = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    records: list[tuple[int, Any]] = []
    position, line = 0, 1
    while (start := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except RecursionError:
            raise InputError(f"{path}, line {line}: it is nested too deeply.") from None
        except ValueError as error:
            raise InputError(f"{path}, line {line}: it isn't valid JSON ({getattr(error, 'msg', error)}).") from None
        is_array = isinstance(value, list) and value and isinstance(value[0], (dict, list))
        records += [(line, record) for record in (value if is_array else [value])]
        line += text.count("\n", start, position)
    return records


def _json_rows(path: Path, text: str) -> tuple[list[Row], bool]:
    records = _json_values(path, text)
    if all(isinstance(record, list) for _, record in records):
        return [Row(line, list(map(_cell, record))) for line, record in records], False
    for line, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, line {line}: expected an object with a text and a label, not {str(record)[:60]}."
            )
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [Row(line, [_cell(record.get(key)) for key in keys]) for line, record in records]
    return [Row(0, keys), *rows], True


def _cell(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if value is None or value == [] or value != value:
        return ""
    return value.strip().replace("\r\n", "\n") if isinstance(value, str) else json.dumps(value)
