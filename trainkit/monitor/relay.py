"""Carries the warnings that arise on other ranks to rank 0, whose console and log are the ones that people read.

They go by way of the store, so no rank waits for another. Rank 0 holds each back for a moment, since it may be about to
meet the same cause itself.
"""

import contextlib
import json
import os
import threading
import time

from trainkit.comm import notices
from trainkit.comm.notices import Notice
from trainkit.monitor.shutdown import say
from trainkit.monitor.store import Store, Unreachable

HELD = 2.0  # seconds


class Relay:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._received = 0  # lines in the store
        self._held: list[tuple[float, Notice]] = []  # with the time of arrival
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        notices.send_to(self._writing if store.rank else None)

    def pass_on(self, held: float = HELD) -> None:
        """Send this rank's warnings, or on rank 0 show those that have waited for `held` seconds."""
        with self._lock, contextlib.suppress(Unreachable):
            if self.store.rank:
                self._send()
            elif self.store.size > 1:
                self._receive(held)

    def close(self) -> None:
        if self.store.rank == 0:
            with contextlib.suppress(Unreachable):
                self.store.post("warnings given", notices.given())
        self.pass_on(held=0)
        notices.send_to(None)
        os.close(self._reading)
        os.close(self._writing)

    def _send(self) -> None:
        try:
            lines = os.read(self._reading, 2**20).decode().splitlines()
        except BlockingIOError:
            return
        for line in lines:
            notice = Notice(*json.loads(line))
            if not self._reaches_rank_0(notice):
                say(f"trainkit: warning: {notice.text}")

    def _reaches_rank_0(self, notice: Notice) -> bool:
        try:
            if not self.store.claim(f"warning/{notice.job}/{notice.place}"):
                return True
            self.store.ask("append", "warnings", f"{json.dumps(notice)}\n")
            given = self.store.read("warnings given").get(0)  # rank 0 posts them when it leaves
        except Unreachable:
            return False
        return given is None or notice.place in given

    def _receive(self, held: float) -> None:
        if not self.store.has("warnings"):
            return
        lines = self.store.ask("get", "warnings").splitlines()
        self._held += [(time.monotonic(), Notice(*json.loads(line))) for line in lines[self._received :]]
        self._received = len(lines)
        while self._held and time.monotonic() - self._held[0][0] >= held:
            notices.show(self._held.pop(0)[1])
