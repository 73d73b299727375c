"""Tokenises texts in batches, each as the continuation of another, whose own tokens must stay as they are."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

BATCH = 2**18  # characters. A tokenizer takes some 150 bytes for each
_CONTEXT = 64  # characters at the end of a text that may bear on the tokens after it
_SPACE, _LINE = re.compile(r"(?<=\S)(?= \S)"), re.compile(r"(?<=\S\n)(?=\S)")  # where tokenizers cut a text anyway

Part = tuple[str, str]  # a text, after the one that it continues


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        tokenizer("")  # which turns off any padding and truncation that its backend was saved with
        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True) or [tokenizer.eos_token]
        self._last_added = re.compile(f"(?s).*({'|'.join(map(re.escape, added))})")

    def __call__(self, parts: list[Part]) -> list[np.ndarray]:
        """Give each part's tokens. Alone, it might get a space in front, so it is tokenised after some context."""
        contexts = [before and self._context(before) for before, _ in parts]
        known = dict.fromkeys([*contexts, *(context + text for context, (_, text) in zip(contexts, parts))])
        tokens = dict(zip(known, self._plainly(list(known))))
        found = []
        for context, (_, text) in zip(contexts, parts):
            start, whole = tokens[context], tokens[context + text]
            if whole[: len(start)].tobytes() != start.tobytes():  # a token has formed across the border
                start, whole = self._plainly([self.tokenizer.eos_token, self.tokenizer.eos_token + text])
            found.append(whole[len(start) :])
        return found

    def _context(self, text: str) -> str:
        """Give the text from its last special token on, since a tokenizer starts afresh there."""
        end = text[-_CONTEXT:]
        found = self._last_added.match(end)
        return end[found.start(1) :] if found else end

    def _plainly(self, texts: list[str]) -> Iterator[np.ndarray]:
        start = size = 0
        for end, text in enumerate(texts, 1):
            size += len(text)
            if size >= BATCH or end == len(texts):
                yield from (np.array(tokens, np.int32) for tokens in self._batch(texts[start:end]))
                start, size = end, 0

    def _batch(self, texts: list[str]) -> list[list[int]]:
        if not self.tokenizer.is_fast:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [
            each.ids for each in self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ]


def parts_of(text: str) -> list[Part]:
    """Cut a long text up, so that it takes little memory to tokenise."""
    parts, start, size = [], 0, BATCH // 8
    while start < len(text):
        gap = _SPACE.search(text, start + size, start + 2 * size) or _LINE.search(text, start + size, start + 2 * size)
        end = gap.start() if gap else start + 2 * size
        parts.append((text[max(0, start - _CONTEXT) : start], text[start:end]))
        start = end
    return parts
