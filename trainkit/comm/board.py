"""The notes that ranks leave for one another in the store, which works even where their collectives don't."""

import json
import time
from typing import Any

import torch.distributed as dist


class Board:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self._posted: set[str] = set()

    def post(self, topic: str, note: object) -> None:
        """Replace this rank's note on the topic. It must be fit for JSON."""
        self.store.set(f"{topic}/{self.rank}", json.dumps(note))
        if topic not in self._posted:
            self._posted.add(topic)
            self.store.append(f"{topic}/ranks", f"{self.rank} ")  # type: ignore[attr-defined]

    def read(self, topic: str) -> dict[int, Any]:
        """The latest note of each rank that has posted one, in three requests however many ranks there are."""
        if not self.has(f"{topic}/ranks"):
            return {}
        return self._get(topic, [int(rank) for rank in self.store.get(f"{topic}/ranks").split()])

    def read_of(self, topic: str, ranks: list[int]) -> dict[int, Any]:
        """The notes of these ranks, or none until all of them have posted one."""
        if not ranks or not self.store.check([f"{topic}/{rank}" for rank in ranks]):
            return {}
        return self._get(topic, ranks)

    def _get(self, topic: str, ranks: list[int]) -> dict[int, Any]:
        notes = self.store.multi_get([f"{topic}/{rank}" for rank in ranks])
        return {rank: json.loads(note) for rank, note in zip(ranks, notes)}

    def has(self, key: str) -> bool:
        return self.store.check([key])

    def claim(self, key: str) -> bool:
        """Whether this rank was the first to ask for `key`."""
        return self.store.compare_set(key, "", str(self.rank)) == str(self.rank).encode()

    def wait(self, key: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.has(key) and time.monotonic() < deadline:
            time.sleep(0.05)
