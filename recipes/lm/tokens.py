"""Turns texts and chats into tokens, and labels those that the loss is taken on."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainkit import InputError
from trainkit_recipes import Reading, Record

IGNORED = -100  # the label of a token that is only read, as torch's cross_entropy takes it
Sample = tuple[list[int], list[int]]  # tokens, and their labels


def tokenize(reading: Reading, tokenizer: Any, limit: int) -> Reading:
    """Each record's data becomes an array of two rows, tokens and labels, and its cost their number."""

    def samples(record: Record) -> Iterator[Record]:
        try:
            is_text = isinstance(record.data, str)
            found = list(_pieces(record.data, tokenizer, limit) if is_text else _turns(record.data, tokenizer))
        except Exception as error:  # a chat template may raise anything
            raise InputError(f"{record.name}: the model's tokenizer or chat template refuses it: {error}") from None
        # A row's samples share its identity, and so stay in one split. Hashed once, since a long text has many.
        identity = hashlib.sha256(json.dumps(_plain(record.data), sort_keys=True).encode()).digest()
        for tokens, labels in found:
            if set(labels[1:limit]) <= {IGNORED}:
                reading.dropped[f"samples dropped for having no answer in their first {limit} tokens"] += 1
                continue
            reading.dropped[f"chats cut off after {limit} tokens (recipe.max_tokens)"] += len(tokens) > limit
            rows = np.array([tokens[:limit], labels[:limit]], np.int32)
            yield Record("", [], rows.shape[1], rows, identity)

    reading.train = [sample for record in reading.train for sample in samples(record)]
    if reading.val is not None:
        reading.val = [sample for record in reading.val for sample in samples(record)]
    if not reading.train:
        raise InputError(f"no sample has a text, or an answer within {limit} tokens. See recipe.max_tokens.")
    return reading


def _plain(data: str | list[dict[str, Any]]) -> object:
    """Give a text's words, or what each message of a chat says."""
    if isinstance(data, str):
        return " ".join(data.split())
    return [(each["role"], _plain(str(each.get("content") or "")), each.get("tool_calls")) for each in data]


def _pieces(text: str, tokenizer: Any, limit: int) -> Iterator[Sample]:
    """A long text is cut up. Each piece begins with the last token of the one before, so every token is predicted."""
    tokens = tokenizer(text, verbose=False)["input_ids"]
    if tokens[-1:] != [tokenizer.eos_token_id]:
        tokens.append(tokenizer.eos_token_id)
    for start in range(0, len(tokens) - 1, limit - 1):
        yield tokens[start : start + limit], tokens[start : start + limit]


def _turns(messages: list[dict[str, Any]], tokenizer: Any) -> Iterator[Sample]:
    """An answer's tokens are those that it adds to the prompt before it.

    A chat is one sample, unless its template writes an earlier answer differently once a later one follows.
    """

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
            yield tokens, labels
            labels = []
        start = len(labels)
        while start < min(len(prompt), len(answered)) and prompt[start] == answered[start]:
            start += 1
        tokens, labels = answered, labels + [IGNORED] * (start - len(labels)) + answered[start:]
    yield tokens, labels
