"""From a file's bytes to its text. chardet tells the encoding."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import chardet

from trainkit import InputError
from trainkit_recipes.files import require_size

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_DECLARATION = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.I)
_ASCII = bytes(range(128))
_TELLING = 3  # different bytes beyond ASCII. With fewer, nothing tells the "è" of one code page from another's "č"


@dataclass
class Encodings:
    """Of one reading of a data set."""

    chosen: str | None = None  # by the user
    found: dict[str, Path] = field(default_factory=dict)  # other than UTF-8, each with its first file


_current: ContextVar[Encodings | None] = ContextVar("encodings", default=None)


@contextlib.contextmanager
def encodings(chosen: str | None) -> Iterator[Encodings]:
    if chosen is not None and not _is_known(chosen):
        raise InputError(f"recipe.encoding can't be {chosen!r}. Give one of Python's names, such as cp1251 or gbk.")
    token = _current.set(current := Encodings(chosen))
    try:
        yield current
    finally:
        _current.reset(token)


def read_text(path: Path) -> str:
    """In whatever encoding it was saved, with any line endings as \\n."""
    try:
        require_size(path)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None
    current = _current.get() or Encodings()
    encoding = current.chosen or _encoding_of(data)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise _not_valid(path, data, error) from None
    is_ascii = data.isascii() and b"\0" not in data  # which chardet names after a larger encoding
    if not (is_ascii or current.chosen or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")):
        _refuse_damaged_utf8(path, data)
        current.found.setdefault(encoding, path)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: it holds a NUL byte, so it is damaged or isn't text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    declared = _DECLARATION.match(data)
    candidates = None
    era = chardet.EncodingEra.MODERN_WEB
    if declared and _is_known(declared[1].decode()):
        candidates, era = [*_UNICODE, declared[1].decode()], chardet.EncodingEra.ALL
    elif len(set(data.translate(None, _ASCII))) < _TELLING:
        candidates = [*_UNICODE, "cp1252"]
    guess = chardet.detect(
        data, max_bytes=len(data) or 1, encoding_era=era, include_encodings=candidates, prefer_superset=True
    )
    return guess["encoding"] or "utf-8"  # it takes text with control characters for no text


def _is_known(encoding: str) -> bool:
    try:
        "a".encode(encoding)
    except LookupError:
        return False
    return True


def _refuse_damaged_utf8(path: Path, data: bytes) -> None:
    """One stray byte would garble all its accents."""
    sound = data.decode(errors="ignore")
    stray_bytes = len(data) - len(sound.encode())
    if b"\0" not in data and 0 < stray_bytes < len(sound) - len(sound.encode("ascii", "ignore")):
        try:
            data.decode()
        except UnicodeDecodeError as error:
            raise _not_valid(path, data, error) from None


def _not_valid(path: Path, data: bytes, error: UnicodeDecodeError) -> InputError:
    line = data.count(b"\n", 0, error.start) + 1
    return InputError(
        f"{path}, line {line}: it isn't valid {error.encoding}. Save the file as UTF-8, or set recipe.encoding."
    )
