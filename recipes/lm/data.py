"""Texts and chats from JSON Lines files and tables, or generated. A record's data is a string or a list of messages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainkit import InputError
from trainkit_recipes import Reading, Record, by_split, find, read_json_lines, read_table, split_named, split_of

Column = str | int | None
PROMPTS = ("prompt", "instruction", "question", "query", "input")
ANSWERS = ("answer", "response", "completion", "output", "reply", "target", "label", "category", "intent")
_JSON = {".jsonl", ".ndjson", ".json"}
_CHOOSE = "Set recipe.prompt_column and recipe.answer_column to names, or to numbers from 0 if there is no header."


def read(root: Path, prompt_column: Column, answer_column: Column, wanted: str = "val") -> Reading:
    paths = [root] if root.is_file() else find(root, {".jsonl", ".ndjson", ".csv", ".tsv"})
    paths = paths or [path for path in find(root, {".json"}) if split_named(path.name)]
    if not paths:
        raise InputError(f"{root} holds no JSON Lines, CSV or TSV file.")
    reading = Reading([], split=wanted)
    train, val = by_split(((path, split_of(path, root)) for path in paths), reading.dropped, wanted)
    asked = [None if column is None else _fold(column) for column in (prompt_column, answer_column)]
    reading.train = [record for path in train for record in _records(path, asked, reading)]
    reading.val = val and [record for path in val for record in _records(path, asked, reading)]  # type: ignore[assignment]
    return reading


def _records(path: Path, asked: list[str | None], reading: Reading) -> list[Record]:
    is_json = path.suffix.lower() in _JSON
    records, notes = [], set()
    data: str | list[dict[str, Any]]
    for line, row in read_json_lines(path) if is_json else _table_rows(path, asked):
        where = f"{path}, line {line}"
        if not isinstance(row, dict):
            raise InputError(f'{where}: expected an object with "text" or "messages", not {str(row)[:60]}.')
        row = {_fold(key): value for key, value in row.items() if value is not None}
        prompt, answer = _columns(list(row), asked, is_json)
        if "messages" in row and not any(asked):
            data = _checked_chat(where, row["messages"])
        elif prompt and answer:
            notes.add(f"{path}: the prompts are {prompt!r} and the answers are {answer!r}")
            data = _chat(where, row, prompt, answer)
        elif "text" in row and not any(asked):
            notes.add(f"{path}: the loss is taken on all of 'text'")
            data = _text(where, row["text"])
        elif row:
            raise InputError(f"{where}: found no text, messages, or prompt and answer among {list(row)}. {_CHOOSE}")
        if row and data:
            records.append(Record(where, [], 0, data))
        else:
            reading.dropped[f"rows of {path.name} dropped for an empty text, prompt or answer"] += 1
    if not records:
        raise InputError(f"{path} has no text, chat, or row with both a prompt and an answer.")
    reading.notes += sorted(notes)
    return records


def _fold(name: object) -> str:
    return str(name).strip().casefold()


def _columns(names: list[str], asked: list[str | None], is_json: bool) -> list[str | None]:
    """Those of the prompt and of the answer. In JSON Lines, "text" is a whole text whatever stands beside it."""
    choices = [PROMPTS if is_json and not any(asked) else (*PROMPTS, "text"), ANSWERS]
    return [
        next((name for name in ([own] if own else usual) if name in names), None) for own, usual in zip(asked, choices)
    ]


def _table_rows(path: Path, asked: list[str | None]) -> Iterator[tuple[int, dict[str, str]]]:
    """Titles may stand above the header."""
    rows = read_table(path).rows
    if all(column and column.isdigit() for column in asked):
        names = [str(number) for number in range(len(rows[0].cells) if rows else 0)]
    else:
        heads = [[_fold(cell) for cell in row.cells] for row in rows[:20]]
        start = next(
            (k for k, names in enumerate(heads) if all(_columns(names, asked, False)) or "text" in names), None
        )
        if start is None:
            raise InputError(f"{path}: can't tell the prompts and the answers among {heads[:1]}. {_CHOOSE}")
        names, rows = heads[start], [row for row in rows[start + 1 :] if row.cells != rows[start].cells]
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: it has {len(cells)} cells, not {len(names)}. "
                "Put quotes around a text that holds the delimiter."
            )
        yield line, dict(zip(names, cells + [""] * len(names)))


def _text(where: str, value: object) -> str:
    if not isinstance(value, (str, int, float)):
        raise InputError(f"{where}: expected text, not {str(value)[:60]}.")
    return str(value) if str(value).strip() else ""


def _chat(where: str, row: dict[str, Any], prompt: str, answer: str) -> list[dict[str, str]]:
    """An instruction's "input" or "context" belongs to the prompt, and "system" comes before it."""
    if isinstance(row[prompt], list) and isinstance(row[answer], list):  # both are messages already
        return _checked_chat(where, row[prompt] + row[answer])
    parts = [prompt, *(name for name in ("input", "context") if name in row and name not in (prompt, answer))]
    contents = {
        "system": _text(where, row.get("system", "")),
        "user": "\n\n".join(filter(None, (_text(where, row[name]) for name in parts))),
        "assistant": _text(where, row[answer]),
    }
    messages = [{"role": role, "content": content} for role, content in contents.items() if content]
    return messages if contents["user"] and contents["assistant"] else []


def _checked_chat(where: str, messages: Any) -> list[dict[str, Any]]:
    def is_message(value: object) -> bool:
        return (
            isinstance(value, dict)
            and "role" in value
            and (isinstance(value.get("content"), str) or "tool_calls" in value)
        )

    if not isinstance(messages, list) or not all(map(is_message, messages)):
        raise InputError(f'{where}: "messages" must be a list of objects with a "role" and a text as "content".')
    return messages


def generate(count: int = 4000) -> Reading:
    random = np.random.RandomState(0)
    parts = ["the cat|a dog|my friend|the robot", "sees|likes|finds|paints", "a tree|the moon|some bread|an old boat"]
    records = []
    for _ in range(count):
        sentences = [" ".join(random.choice(part.split("|")) for part in parts) for _ in range(random.randint(1, 3))]
        records.append(Record("generated", [], 0, " and ".join(sentences) + "."))
    return Reading(records, notes=["These are generated texts; recipe.data=PATH reads your own."])
