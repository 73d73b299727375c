"""Seeds the global generators of Python, NumPy and torch, so that random draws don't depend on who makes them.

Each seed is derived from the run's seed and a place, such as a sample's epoch and position or a step's number. So a
sample is augmented alike by any rank or worker, and a checkpoint needs no generator's state.
"""

import contextlib
import functools
import hashlib
import pickle
import random
import struct
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from trainkit import device as devices

T = TypeVar("T")
Seeder = Callable[[int], object]
WATCHED = 64  # samples that `LazySeeding` reads with all generators seeded, and watches for draws
_PROBE = 0x5EED5EED5EED5EED  # a seed that no data set would set itself
_FIRST_DRAWS = random.Random(_PROBE).random(), np.random.RandomState(_PROBE >> 32).random()
_hash = functools.partial(hashlib.blake2b, digest_size=8)


def derive(*key: object) -> int:
    return int.from_bytes(_hash(" ".join(map(str, key)).encode()).digest(), "little")


def of_samples(seed: int, epoch: int, draw_ids: list[int]) -> tuple[int, ...]:
    """As `derive` for each, with no Python in between."""
    hashes = map(_hash, [b"%d %d %d" % (seed, epoch, draw_id) for draw_id in draw_ids])
    return struct.unpack(f"<{len(draw_ids)}Q", b"".join(map(hashlib.blake2b.digest, hashes)))


def seed_cpu(seed: int) -> None:
    """Seed Python's, NumPy's and torch's global generators, each differently, since they share an algorithm."""
    seed_python_and_numpy(seed)
    torch.default_generator.manual_seed(seed)


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)


def seed_alike(device: torch.device, *key: object) -> None:
    """The same draws on every rank, from all of its generators."""
    seed = derive(*key)
    seed_cpu(seed)
    devices.seed(device, seed)


class Generators:
    """A snapshot of the global generators, the device's among them."""

    def __init__(self, device: torch.device = devices.CPU) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._torch = torch.default_generator.get_state()
        self._on_device = devices.random_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch)
        devices.set_random_state(self._device, self._on_device)

    def have_drawn(self) -> bool:
        """Whether any of them has moved on from here."""
        is_numpy_still = all(map(np.array_equal, np.random.get_state(), self._numpy))
        return not (random.getstate() == self._python and is_numpy_still) or self.torch_has_drawn()

    def torch_has_drawn(self) -> bool:
        on_device = devices.random_state(self._device)
        if on_device is not None and self._on_device is not None and not on_device.equal(self._on_device):
            return True
        return not torch.default_generator.get_state().equal(self._torch)


@contextlib.contextmanager
def borrowed(device: torch.device = devices.CPU) -> Iterator[None]:
    """Put the global generators back afterwards, so that loading leaves the model's draws alone."""
    before = Generators(device)
    try:
        yield
    finally:
        before.restore()


class LazySeeding:
    """Seeds Python's and NumPy's generators for each sample only if the data set turns out to draw from them.

    The two take longer to seed than a small sample takes to read. torch's is always seeded: that is quick, and a data
    set can use its seed without drawing from it.
    """

    def __init__(self) -> None:
        self._seeds_all = False  # for good
        self._watched = 0
        self._state: object = None  # of the two generators, since they were last seeded

    def read(self, read: Callable[[Seeder], T], last_seed: int) -> T:
        """`read` reads a local batch, and calls its argument with each sample's seed, the last of which is given.

        The generators end as if all had been seeded every time. If a draw comes as a surprise, the batch is read again.
        """
        if not self._seeds_all and self._watched < WATCHED:
            self._state = None
            result = read(self._seed_and_watch)
            self._look_for_draws()
            return result
        if not self._seeds_all:
            seed_python_and_numpy(_PROBE)
            result = read(torch.default_generator.manual_seed)
            if (random.random(), np.random.random()) == _FIRST_DRAWS:  # ten times as quick as comparing their states
                seed_python_and_numpy(last_seed)
                return result
            self._seeds_all = True
        return read(seed_cpu)

    def _seed_and_watch(self, seed: int) -> None:
        self._look_for_draws()
        seed_cpu(seed)
        self._state = _python_and_numpy_state()
        self._watched += 1

    def _look_for_draws(self) -> None:
        if self._state is not None and self._state != _python_and_numpy_state():
            self._seeds_all = True


def _python_and_numpy_state() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
