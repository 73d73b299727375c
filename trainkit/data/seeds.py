"""Random draws that depend on where a sample is, and not on which rank or worker loads it."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainkit import device as devices


def derive(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=8).digest(), "little")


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
    """For comparing."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest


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
