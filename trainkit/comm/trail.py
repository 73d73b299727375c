"""The raw collectives that this rank has begun, in a form that the ranks can compare."""

import zlib
from collections import deque
from typing import NamedTuple

KEPT = 4096  # entries of each group


class Entry(NamedTuple):
    """One collective."""

    operation: str
    signature: int  # a hash of all that must be equal on the group's ranks
    shown: str  # the operation with its sizes
    site: str

    def __str__(self) -> str:
        return f"{self.shown}   {self.site}"


def hashed(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class Head(NamedTuple):
    """Where a rank stands in a channel."""

    length: int
    digest: int  # of all signatures so far


class Channel:
    """Operations that some ranks must begin in one order: a group's collectives, or one rank's sends to another."""

    def __init__(self, name: str, members: list[int]) -> None:
        self.name = name
        self.members = members
        self.key = hashed(name)
        self.head = Head(0, 0)
        self.recent: deque[tuple[Head, Entry]] = deque(maxlen=KEPT)

    def add(self, entry: Entry) -> None:
        length, digest = self.head
        self.head = Head(length + 1, (digest * 1_000_003 + entry.signature) % 2**53)
        self.recent.append((self.head, entry))

    def contradicts(self, theirs: Head) -> bool:
        """Whether another rank has come less far or as far, by another way."""
        recent = self.recent.copy()  # in one step, while the main thread goes on
        place = theirs.length - recent[0][0].length if recent else -1
        return 0 <= place < len(recent) and recent[place][0] != theirs


class Wait(NamedTuple):
    """An operation that a rank may be waiting in, which can't end before the others have begun it."""

    channel: str
    number: int
    peer: int | None = None  # None: all ranks that have the channel


class Trail:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.groups: dict[str, Channel] = {}
        self.transfers: dict[str, Channel] = {}
        self.length = 0  # over all channels
        self.latest: tuple[Channel, Entry] | None = None
        self._blocking: dict[str, Wait] = {}  # each channel's last operation that wasn't asynchronous, the newest last

    def add(self, channel: Channel, entry: Entry, is_async: bool) -> None:
        channel.add(entry)
        self.length += 1
        self.latest = (channel, entry)
        if not is_async:
            self._blocking.pop(channel.name, None)
            self._blocking[channel.name] = self._wait_in(channel)

    def lengths(self) -> dict[str, int]:
        return {name: channel.head.length for name, channel in (self.groups | self.transfers).items()}

    def blocking(self) -> list[Wait]:
        """In the order of their launch."""
        return list(self._blocking.copy().values())

    def describe(self, wait: Wait) -> str:
        recent = (self.groups | self.transfers)[wait.channel].recent.copy()
        return next((str(entry) for head, entry in recent if head.length == wait.number), "")

    def waits(self) -> list[Wait]:
        """An asynchronous operation counts only if it is the last, since a sound program may leave one open."""
        return [*self.blocking(), self._wait_in(self.latest[0])] if self.latest else []

    def _wait_in(self, channel: Channel) -> Wait:
        peer = None
        if channel.name in self.transfers:
            sender, receiver = channel.members
            peer = receiver if sender == self.rank else sender
        return Wait(channel.name, channel.head.length, peer)
