"""How the ranks' monitors leave notes for one another: in torch's key-value store, which needs no collective.

The store lives on rank 0's machine, and a request to a machine that has frozen never returns. So a thread of its own
makes the requests, and the caller waits for it only so long.
"""

import collections
import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch.distributed as dist

PATIENCE = 2.0  # seconds for one request
UNMET = 200  # notes that a rank leaves waiting for the others


class Unreachable(RuntimeError):
    """The store doesn't answer, or is gone."""


class Store:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.is_closed = False  # on purpose
        self.is_lost = False  # its process has ended
        self._store = store
        self._posted: set[str] = set()
        self._unmet: collections.deque[str] = collections.deque()
        self._overdue: futures.Future[Any] | None = None
        self._requests: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="trainkit-store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Let go of torch's store, which keeps its port for as long as anything refers to it."""
        self.is_closed = True
        self._requests.put(None)
        self._thread.join(0 if self._is_overdue() else PATIENCE)
        vars(self).pop("_store", None)

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of torch's store."""
        if self.is_closed or self.is_lost or self._is_overdue():
            raise Unreachable
        answer: futures.Future[Any] = futures.Future()

        def request() -> None:
            try:
                answer.set_result(getattr(self._store, method)(*arguments))
            except Exception:
                self.is_lost = True
                answer.set_exception(Unreachable())

        self._requests.put(request)
        try:
            return answer.result(PATIENCE)
        except futures.TimeoutError:
            self._overdue = answer
            raise Unreachable from None

    def _is_overdue(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _serve(self) -> None:
        for request in iter(self._requests.get, None):
            request()

    def post(self, topic: str, note: object) -> None:
        """Replace this rank's note on the topic. It must be fit for JSON."""
        self.ask("set", f"{topic}/{self.rank}", json.dumps(note))
        if topic not in self._posted:
            self._posted.add(topic)
            self.ask("append", f"{topic}/ranks", f"{self.rank} ")

    def read(self, topic: str) -> dict[int, Any]:
        """Give the latest note of each rank that has posted one, in three requests however many ranks there are."""
        if not self.has(f"{topic}/ranks"):
            return {}
        return self._get(topic, [int(rank) for rank in self.ask("get", f"{topic}/ranks").split()])

    def read_of(self, topic: str, ranks: list[int]) -> dict[int, Any]:
        """Give the notes of these ranks, or none until all of them have posted one."""
        if not ranks or not self.ask("check", [f"{topic}/{rank}" for rank in ranks]):
            return {}
        return self._get(topic, ranks)

    def _get(self, topic: str, ranks: list[int]) -> dict[int, Any]:
        notes = self.ask("multi_get", [f"{topic}/{rank}" for rank in ranks])
        return {rank: json.loads(note) for rank, note in zip(ranks, notes)}

    def meet(self, topic: str, note: object) -> dict[int, Any]:
        """Leave a note. The last rank to come takes all of them out of the store, and the others get none."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self.ask("set", keys[self.rank], json.dumps(note))
        if self.ask("add", f"{topic}/come", 1) < self.size:
            self._unmet.append(topic)
            if len(self._unmet) > UNMET:  # some rank may never come to these
                self.ask("delete_key", f"{(old := self._unmet.popleft())}/come")
                self.ask("delete_key", f"{old}/{self.rank}")
            return {}
        notes = self._get(topic, list(range(self.size))) if self.ask("check", keys) else {}
        for key in (f"{topic}/come", *keys):
            self.ask("delete_key", key)
        return notes

    def has(self, key: str) -> bool:
        return self.ask("check", [key])

    def claim(self, key: str) -> bool:
        """Claim `key`, and tell whether this rank was the first to."""
        return self.ask("compare_set", key, "", str(self.rank)) == str(self.rank).encode()

    def wait(self, key: str, seconds: float) -> None:
        """Wait until the key is there, the time is up, or the store is lost."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Unreachable):
            while not self.has(key) and time.monotonic() < deadline:
                time.sleep(0.05)
