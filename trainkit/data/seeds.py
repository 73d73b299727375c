"""Random draws that depend on where a sample is, and not on which rank or worker loads it."""

import contextlib
import ctypes
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainkit import device as devices

_MT19937_BYTES = 4 * 625  # its words, and its position in them


def derive(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest(), "little")


def of_sample(seed: int, epoch: int, ticket: int) -> int:
    """As `derive`, in half its time."""
    return int.from_bytes(hashlib.blake2b(b"%d %d %d" % (seed, epoch, ticket), digest_size=8).digest(), "little")


def seed_cpu(seed: int, torch_seed: int | None = None) -> None:
    """Seed Python's, NumPy's and torch's global generators, each differently, since they share an algorithm."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed if torch_seed is None else torch_seed)


def seed_alike(device: torch.device, *key: object) -> None:
    """The same draws on every rank, from all of its generators."""
    seed = derive(*key)
    seed_cpu(seed)
    devices.seed(device, seed)


def cpu_state() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.default_generator.get_state()


def python_and_numpy_state() -> object:
    """For telling whether they have drawn since they were seeded. NumPy's own `get_state` takes ten times as long."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return random.getstate(), repr(generator.state)
    return random.getstate(), ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)


def have_drawn_since(before: tuple[Any, Any, torch.Tensor]) -> bool:
    """Whether a global generator has moved on from that `cpu_state`."""
    python, numpy, tensor = cpu_state()
    is_numpy_still = all(np.array_equal(now, then) for now, then in zip(numpy, before[1]))
    return not (python == before[0] and is_numpy_still and torch.equal(tensor, before[2]))


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Put the global generators back afterwards, so that loading leaves the model's draws alone."""
    python, numpy, tensor = cpu_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(tensor)
