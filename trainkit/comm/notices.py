"""Gives each warning once, on rank 0, though many ranks and loader workers may meet its cause in every step.

Another rank puts its warnings in an outbox, and its monitor passes them on to rank 0 (monitor/relay.py).
"""

import contextlib
import json
import logging
import mmap
import os
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from trainkit.comm.trace import hashed

log = logging.getLogger("trainkit")

MAX_SENT = 600  # characters. With their escapes, a pipe still takes them in one piece

# A flag for each hash of a text. Forked loader workers share this memory, so the next epoch's know it too.
_given = mmap.mmap(-1, 2**16)
_job = 0  # counts the times that the flags were cleared
_is_in_a_job = False
_outbox: int | None = None  # the writing end of a pipe, which forked loader workers inherit


class Notice(NamedTuple):
    job: int
    place: int  # of its flag
    text: str


def warn_once(text: str, about: str = "") -> None:
    """Warn in the job's log if there is one, and else as a Python warning.

    Texts that are `about` the same thing count as one.
    """
    place = hashed(about or text) % len(_given)
    if not _is_first(place):
        return
    if _outbox is not None:
        with contextlib.suppress(OSError):  # it is full of others
            os.write(_outbox, f"{json.dumps(Notice(_job, place, text[:MAX_SENT]))}\n".encode())
    elif _is_in_a_job:
        log.warning(text)
    else:
        warnings.warn(text, stacklevel=3)


def show(notice: Notice) -> None:
    """Show a warning that came from an outbox, unless rank 0 has met its cause too."""
    if notice.job != _job or not _is_first(notice.place):
        return
    if _is_in_a_job:
        log.warning(notice.text)
    else:
        print(f"trainkit: warning: {notice.text}", file=sys.stderr, flush=True)


def _is_first(place: int) -> bool:
    was_given, _given[place] = _given[place], True
    return not was_given


def given() -> list[int]:
    """List the places of the flags of the warnings so far."""
    return [place for place, flag in enumerate(_given[:]) if flag]


def send_to(outbox: int | None) -> None:
    global _outbox
    _outbox = outbox


def forget() -> None:
    global _job
    _job += 1
    _given[:] = bytes(len(_given))


@contextlib.contextmanager
def in_a_job() -> Iterator[None]:
    """Give a job warnings of its own, in its log."""
    global _is_in_a_job
    forget()
    _is_in_a_job = True
    try:
        yield
    finally:
        _is_in_a_job = False
