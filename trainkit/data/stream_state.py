"""Saves a stream's own state after a batch, so that a resume needn't read the stream again from its start.

Such a state isn't always the whole truth: Hugging Face's leaves out the items in its shuffle buffer. So it is kept with
a hash of the item that comes next, and is used only if that item does come.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, TypedDict

from torch import Tensor

from trainkit import fingerprint
from trainkit.tree import Tree


class StreamState(TypedDict):
    state: Any
    position: int  # of the next item
    next_item: str


def has_state(stream: object) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def plain_state(stream: Any) -> Tree:
    """Copy the stream's state, or give None where a checkpoint couldn't hold it."""
    try:
        state = copy.deepcopy(stream.state_dict())
    except Exception:  # the stream is then read again, as one without a state is
        return None
    return state if _is_plain(state) else None


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, itertools.chain(value, value.values())))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor)


def hash_of(upcoming: list[Tree]) -> str:
    """Hash the next item, or mark the stream's end."""
    return fingerprint.sampled_digest(upcoming) if upcoming else "the end"


def opened_at(stream: Any, stream_state: StreamState) -> tuple[Any, Iterator[Tree]] | None:
    """Give a copy of the stream and its items from the saved state on, or None if it doesn't go on as it did."""
    before, resumed = plain_state(stream), copy.copy(stream)  # a stream may keep a loaded state for later epochs too
    resumed.load_state_dict(copy.deepcopy(stream_state["state"]))
    items = iter(resumed)
    upcoming = list(itertools.islice(items, 1))
    if hash_of(upcoming) == stream_state["next_item"]:
        return resumed, itertools.chain(upcoming, items)
    if fingerprint.digest(plain_state(stream)) != fingerprint.digest(before):  # the copy shared it
        stream.load_state_dict(before)
    return None
