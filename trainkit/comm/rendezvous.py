"""Finds the other ranks through the launcher's key-value store, and makes torch's default process group with them.

torchrun keeps its store when it restarts the ranks, so each attempt first agrees on a key prefix of its own.
"""

import contextlib
import functools
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainkit import compat
from trainkit import device as devices
from trainkit.comm import launcher, network
from trainkit.errors import InputError

# In a job this small all pairs of ranks talk anyway. Connecting them at once keeps a first `isend` from blocking.
MAX_RANKS_IN_FULL_MESH = 5


class Meeting(NamedTuple):
    rank: int
    size: int
    store: dist.Store  # this attempt's own keys
    lasting_store: dist.Store | None  # the launcher's, which may outlive a restart


def meet(patience: float) -> Meeting:
    """Find the other ranks within `patience` seconds. A process that no launcher started meets only itself."""
    if not launcher.has_rendezvous():
        return Meeting(0, 1, dist.HashStore(), None)
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
    return Meeting(rank, size, dist.PrefixStore(_attempt(store, rank, size, patience), store), store)


def _attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """Agree on a key prefix that no earlier attempt used.

    The store keeps stale addresses after a restart, and machines don't agree on the restart count. So each
    rank posts a fresh word, and rank 0 answers every word that it finds with its own.
    """
    word = uuid.uuid4().hex
    store.append("trainkit/words", f"{word} ")  # type: ignore[attr-defined]
    if rank > 0:
        answer = store.get(f"trainkit/answer/{word}").decode()
        store.add(f"trainkit/heard/{answer}", 1)
        return answer
    answered = 0
    deadline = time.monotonic() + patience
    while True:
        present = 1 + store.add(f"trainkit/heard/{word}", 0)
        if present >= size:
            return word
        if time.monotonic() > deadline:
            raise InputError(f"only {present} of {size} ranks called trainkit.init() within {patience:.0f} s.")
        words = store.get("trainkit/words").decode().split()
        for other in words[answered:]:
            store.set(f"trainkit/answer/{other}", word)
        answered = len(words)
        time.sleep(0.01)


def make_torch_group(meeting: Meeting, device: torch.device, timeout: float) -> None:
    """Make torch's default group: on NCCL if every rank has a GPU of its own, and else on gloo."""
    rank, size, store, _ = meeting
    store.set(f"gpu/{rank}", devices.identity(device))
    gpus = store.multi_get([f"gpu/{other}" for other in range(size)])
    backend = "nccl" if all(gpus) and len(set(gpus)) == size else "gloo"
    gpu = device if backend == "nccl" else None  # NCCL then connects at once, and a barrier needn't guess its GPU
    with network.lazy_connections() if size > MAX_RANKS_IN_FULL_MESH else contextlib.nullcontext():
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout), device_id=gpu
        )


@functools.cache
def allow_groups_of_members_only() -> None:
    """Let some ranks make a group alone. With a `device_id`, torch would split the default one, and hang."""

    def new_group(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        everyone: Any = dist.group.WORLD
        if everyone is None or not kwargs.get("use_local_synchronization"):
            return make(*args, **kwargs)
        device, everyone.bound_device_id = everyone.bound_device_id, None
        try:
            return make(*args, **kwargs | {"device_id": kwargs.get("device_id") or device})  # or torch would guess it
        finally:
            everyone.bound_device_id = device

    compat.wrap_in_c10d(compat.NEW_GROUP, new_group)
