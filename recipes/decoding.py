"""Reads a user's text file in the encoding that chardet finds, or in the one that `recipe.encoding` names."""

import re
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import chardet

from trainkit import InputError
from trainkit_recipes.files import require_size


class Encodings(NamedTuple):
    chosen: str | None  # by the user
    found: dict[str, Path]  # the first file of each encoding other than UTF-8


in_use: ContextVar[Encodings] = ContextVar("in_use")  # while a recipe reads its data


def read_text(path: Path) -> str:
    """With any line endings as \\n."""
    chosen, found = in_use.get(Encodings(None, {}))
    try:
        require_size(path)
        data = path.read_bytes()
        encoding = chosen or _detect(data)
        text = data.decode(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        remedy = "Save the file as UTF-8, or set recipe.encoding."
        raise InputError(f"{path}, line {line}: it isn't valid {error.encoding}. {remedy}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: it holds a NUL byte, so it is damaged or isn't text.")
    if not chosen and encoding != "utf-8" and not data.endswith(text.encode()):
        found.setdefault(encoding, path)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _detect(data: bytes) -> str:
    """Unaided, chardet garbles UTF-8 with a stray byte, and may pass over XML's label."""
    if data.isascii() and b"\0" not in data and b"\x1b" not in data:  # those two would mark UTF-16 or ISO 2022
        return "utf-8"
    as_utf8 = data.decode(errors="ignore").encode()
    accents = len(as_utf8.translate(None, bytes(range(0xC0))))  # each has one leading byte
    if b"\0" not in data and len(data) - len(as_utf8) < accents:
        return "utf-8"
    is_declared = re.match(rb"""\s*<\?xml[^>]*encoding=["'](?!utf|ansi)""", data, re.I)
    era = chardet.EncodingEra.ALL if is_declared else chardet.EncodingEra.MODERN_WEB
    guess = chardet.detect(data, max_bytes=len(data) or 1, encoding_era=era, prefer_superset=True)
    return guess["encoding"] or "utf-8"  # it takes text with control characters for no text
