"""Warnings that a job gives once, though many ranks and workers may meet their cause in every step."""

import contextlib
import logging
import mmap
import warnings
import zlib
from collections.abc import Iterator

import torch.distributed as dist

from trainkit.comm import launcher

log = logging.getLogger("trainkit")
# A flag for each hash of a text. Forked loader workers share this memory, so the next epoch's know it too.
_given = mmap.mmap(-1, 2**16)
_is_in_a_job = False


def warn_once(text: str, about: str = "") -> None:
    """On rank 0: in the job's log if there is one, and else as a Python warning.

    Texts that are `about` the same thing count as one.
    """
    place = zlib.crc32((about or text).encode(errors="replace")) % len(_given)
    rank = dist.get_rank() if dist.is_initialized() else launcher.rank()
    if _given[place] or rank != 0:
        return
    _given[place] = True
    if _is_in_a_job:
        log.warning(text)
    else:
        warnings.warn(text, stacklevel=3)


def forget() -> None:
    _given[:] = bytes(len(_given))


@contextlib.contextmanager
def in_a_job() -> Iterator[None]:
    """Each job gets its own warnings, in its log."""
    global _is_in_a_job
    forget()
    _is_in_a_job = True
    try:
        yield
    finally:
        _is_in_a_job = False
