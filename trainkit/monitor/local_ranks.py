"""Watches the other ranks on this machine, which needs neither the network nor their cooperation.

The operating system tells whether their processes have died or been stopped. Each rank also shares a little memory, in
which it writes a collective's signature before launching it, and then reads the others'. Of two ranks that differ, the
later one thus finds out before gloo can abort or mix up their data, and nobody waits. Outside Linux it knows no ranks.
"""

import contextlib
import functools
import mmap
import os
import selectors
import signal
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from trainkit import compat
from trainkit.comm import network
from trainkit.comm.trace import Channel, Record
from trainkit.monitor.store import Store, Unreachable

_SLOTS = 4096  # signatures, each in 8 bytes with its place
_WORDS = 512  # bytes for the last collective in words
_SIZE = _WORDS + 8 * _SLOTS + 1  # the last byte is a flag
_ASKED_TO_END = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _Memory(NamedTuple):
    slots: memoryview
    words: memoryview
    is_reporting: memoryview

    @staticmethod
    def of(descriptor: int, access: int) -> "_Memory":
        whole = memoryview(mmap.mmap(descriptor, _SIZE, access=access))
        return _Memory(whole[_WORDS:-1].cast("Q"), whole[:_WORDS], whole[-1:])


class LocalRanks:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.on_first_machine = [0]  # the ranks beside rank 0, and so beside the store
        self._memories: dict[int, _Memory] = {}
        self._processes: dict[int, Any] = {}
        # A rank's descriptor becomes readable when it ends. epoll also sees one that is added during a wait.
        self._exits = selectors.DefaultSelector()
        wake, self._waker = os.pipe()
        self._exits.register(wake, selectors.EVENT_READ)
        self._descriptor = -1
        self._has_met_all = store.size == 1 or sys.platform != "linux"
        if not self._has_met_all:
            self._descriptor = compat.memory_file("trainkit-trace")
            os.ftruncate(self._descriptor, _SIZE)
            self._topic = f"machine/{network.machine_id()}"
            store.post(self._topic, [os.getpid(), self._descriptor])
            if store.rank == 0:
                store.post("first machine", self._topic)
            store.ask("add", "ranks with a machine", 1)
        self._own = _Memory.of(self._descriptor, mmap.ACCESS_WRITE)

    def close(self) -> None:
        self._has_met_all = True
        watched = [key.fd for key in self._exits.get_map().values()]
        self._exits.close()
        for descriptor in {self._descriptor, self._waker, *watched} - {-1}:
            os.close(descriptor)
        self._descriptor = -1

    def look_for_more(self) -> None:
        if not self._has_met_all:
            with contextlib.suppress(Unreachable):
                self._meet()

    def _meet(self) -> None:
        import psutil

        are_all_there = self.store.ask("add", "ranks with a machine", 0) >= self.store.size
        for rank, (pid, descriptor) in self.store.read(self._topic).items():
            if rank == self.store.rank or rank in self._memories:
                continue
            with contextlib.suppress(OSError, ValueError, psutil.Error), open(f"/proc/{pid}/fd/{descriptor}") as file:
                self._processes = self._processes | {rank: psutil.Process(pid)}  # another thread may be reading
                self._memories = self._memories | {rank: _Memory.of(file.fileno(), mmap.ACCESS_READ)}
                self._exits.register(compat.process_descriptor(pid), selectors.EVENT_READ, rank)
        if are_all_there:
            self.on_first_machine = sorted(self.store.read(self.store.read("first machine")[0]))
        self._has_met_all = are_all_there

    # ---- Their collectives ----

    def note(self, record: Record) -> None:
        words = _encoded(record)
        self._own.words[: len(words)] = words

    def differing(self, channel: Channel, record: Record) -> list[int]:
        """Share the channel's last record, and give the ranks that have begun something else in its place."""
        self.look_for_more()
        place = (channel.key * 2_654_435_761 + channel.length) % 2**32
        slot, own = place % _SLOTS, place << 32 | record.signature
        self._own.slots[slot] = own
        theirs = {rank: memory.slots[slot] for rank, memory in self._memories.items()}
        return [rank for rank, value in theirs.items() if value != own and value and value >> 32 == place]

    def last_collective(self, rank: int) -> str:
        """Give a local rank's last collective in words, even if its process has died."""
        if rank not in self._memories:
            return ""
        return bytes(self._memories[rank].words).partition(b"\0")[0].decode(errors="replace")

    def is_first_to_report(self) -> bool:
        """Claim to speak for this machine, where the store is gone. Of two ranks that come at once, the lower wins."""
        if any(memory.is_reporting[0] for memory in self._memories.values()):
            return False
        self._own.is_reporting[0] = True
        time.sleep(0.05)
        return not any(memory.is_reporting[0] for rank, memory in self._memories.items() if rank < self.store.rank)

    # ---- Their processes ----

    def wait_for_a_crash(self, seconds: float) -> list[int]:
        """Sleep for `seconds`, or until `wake` is called or a local rank ends. Give the ranks that have crashed."""
        ended = [key for key, _ in self._exits.select(seconds) if key.data is not None]
        crashed = [key.data for key in ended if _has_crashed(self._processes[key.data].pid)]
        for key in ended:
            self._exits.unregister(key.fd)
            os.close(key.fd)
        return crashed

    def wake(self) -> None:
        os.write(self._waker, b"x")

    def gone(self) -> list[int]:
        return [rank for rank in self._processes if self._state(rank) in ("zombie", "dead")]

    def stopped(self) -> list[int]:
        return [rank for rank in self._processes if self._state(rank) == "stopped"]

    def kill_the_stopped(self) -> None:
        """Kill the ranks that a signal has stopped, since they would ignore their launcher's SIGTERM."""
        import psutil

        for rank in self.stopped():
            with contextlib.suppress(psutil.Error):
                self._processes[rank].kill()

    def _state(self, rank: int) -> str:
        import psutil

        process = self._processes[rank]
        try:
            return process.status() if process.is_running() else "dead"
        except psutil.NoSuchProcess:
            return "dead"


def _has_crashed(pid: int) -> bool:
    """Tell whether a signal has killed the process unasked. Linux shows that until the launcher has collected it."""
    try:
        status = int(Path(f"/proc/{pid}/stat").read_text().split()[-1])  # the last field
    except (OSError, IndexError):
        return False
    return os.WIFSIGNALED(status) and os.WTERMSIG(status) not in _ASKED_TO_END


@functools.lru_cache(maxsize=4096)
def _encoded(record: Record) -> bytes:
    return str(record).encode(errors="replace")[: _WORDS - 1] + b"\0"
