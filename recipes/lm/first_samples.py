"""Migrates a run that stored only the outline of its samples: their number, order and lengths.

Its split and its place in the epoch go by those, so they are worked out as that release did. Each of its samples then
holds its share of the samples that the row gives today, which may be several or none.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainkit import InputError, SharedDataset
from trainkit_recipes import Reading, Record

from . import data, files
from .chats import Chat
from .columns import PROMPTS, Columns, Fields
from .tokens import IGNORED, Tokens, identity_of

_NO_LOSS = np.array([[0, 0], [IGNORED, IGNORED]], np.int32)


def read(root: Path | None, columns: Columns, wanted: str, tokens: Tokens) -> Reading:
    counts: Counter[str] = Counter()

    def records(then: Any, now: str | Chat | None) -> Iterator[Record]:
        SharedDataset.keep_waiting()
        first = [each[:, : tokens.limit] for each in _samples(then, tokens.tokenizer, tokens.limit)]
        first = [each for each in first if (each[1, 1:] != IGNORED).any()]
        try:
            samples = tokens.cut_off(next(tokens.samples_of([Record("", [], 0, now)]))[1]) if now else []
        except InputError:
            samples = []
        identity = identity_of(now or str(then))
        for number, old in enumerate(first):
            share = samples[number :: len(first)]
            is_same = len(share) == 1 and np.array_equal(share[0][0], old[0]) and (share[0] == old)[1, 1:].all()
            counts.update(all=1, changed=int(not is_same), emptied=int(not share))
            yield Record("", [], old.shape[1], share or [_NO_LOSS], identity)

    def records_of(source: files.Source, columns: Columns, _: Reading) -> list[Record]:
        if source.dataset is not None or source.path.suffix.lower() == ".parquet":
            return []
        rows = [row for _, row in files.rows_of(source, columns)]
        fields = Fields(rows, columns, source.is_table)
        found: list[Record] = []
        for row in rows:
            try:
                now = fields.read(row)
            except ValueError:
                now = None
            if then := _data(row, columns, source.is_table):
                found += records(then, now)
        return found

    if root:
        reading = data.read(root, columns, wanted, records_of)
    else:
        reading = Reading([each for row in data.generate().train for each in records(row.data, row.data)])
    if counts["changed"]:
        reading.notes.append(
            f"The run goes on with corrected tokens, which change {counts['changed']} of its {counts['all']} samples"
            + (f", and leave {counts['emptied']} without a loss" if counts["emptied"] else "")
            + ". Its split and its steps stay as they were."
        )
    return reading


def _data(row: dict[str, Any], columns: Columns, is_table: bool) -> Any:
    row = {name: value.strip() if is_table else value for name, value in row.items() if value is not None}
    prompts = [columns.prompt] if columns.prompt else (*PROMPTS, "text") if is_table or columns.answer else PROMPTS
    prompt, answer = (next((name for name in names if name in row), None) for names in (prompts, columns.answers()))

    def text(name: str) -> str:
        return str(row.get(name, "")) if str(row.get(name, "")).strip() else ""

    if "messages" in row and not any(columns):
        return row["messages"]
    if not (prompt and answer):
        return text("text")
    if isinstance(row[prompt], list) and isinstance(row[answer], list):
        return row[prompt] + row[answer]
    parts = [prompt, *(name for name in ("input", "context") if name not in (prompt, answer))]
    contents = {
        "system": text("system"),
        "user": "\n\n".join(filter(None, map(text, parts))),
        "assistant": text(answer),
    }
    messages = [{"role": role, "content": content} for role, content in contents.items() if content]
    return messages if contents["user"] and contents["assistant"] else None


def _samples(then: Any, tokenizer: Any, limit: int) -> list[np.ndarray]:
    try:
        return [np.array(each) for each in (_pieces if isinstance(then, str) else _turns)(then, tokenizer, limit)]
    except Exception:  # that release refused this data, so it isn't the run's
        return []


def _pieces(text: str, tokenizer: Any, limit: int) -> Iterator[list[list[int]]]:
    tokens = tokenizer(text, verbose=False)["input_ids"]
    tokens += [tokenizer.eos_token_id] * (tokens[-1:] != [tokenizer.eos_token_id])
    for start in range(0, len(tokens) - 1, limit - 1):
        yield [tokens[start : start + limit]] * 2


def _turns(messages: list[Any], tokenizer: Any, _limit: int) -> Iterator[list[list[int]]]:
    def encode(count: int, is_prompt: bool) -> list[int]:
        text = tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=is_prompt)
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    tokens: list[int] = []
    labels: list[int] = []
    for number, message in enumerate(messages):
        if message["role"] != "assistant" or number == 0:
            continue
        prompt, answered = encode(number, is_prompt=True), encode(number + 1, is_prompt=False)
        if answered[: len(tokens)] != tokens:
            yield [tokens, labels]
            labels = []
        start = len(labels)
        while start < min(len(prompt), len(answered)) and prompt[start] == answered[start]:
            start += 1
        tokens, labels = answered, labels + [IGNORED] * (start - len(labels)) + answered[start:]
    yield [tokens, labels]
