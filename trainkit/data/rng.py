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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from trainkit import device as devices

T = TypeVar("T")
Seeder = Callable[[int], object]
WATCHED = 64  # samples that `LazySeeding` reads with all generators seeded, and watches for draws
_hash = functools.partial(hashlib.blake2b, digest_size=8)


def derive(*key: object) -> int:
    return int.from_bytes(_hash(" ".join(map(str, key)).encode()).digest(), "little")


def of_samples(seed: int, epoch: int, draw_ids: Sequence[int]) -> tuple[int, ...]:
    """Give `derive(seed, epoch, draw_id)` for each, with no Python in between."""
    hashes = map(_hash, map((b"%d %d %%d" % (seed, epoch)).__mod__, draw_ids))
    return struct.unpack(f"<{len(draw_ids)}Q", b"".join(map(hashlib.blake2b.digest, hashes)))


def seed_cpu(seed: int) -> None:
    """Seed Python's, NumPy's and torch's global generators, each differently, since they share an algorithm."""
    seed_python_and_numpy(seed)
    torch.default_generator.manual_seed(seed)


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)


def seed_alike(device: torch.device, *key: object) -> None:
    """Seed all generators so that every rank makes the same draws."""
    seed = derive(*key)
    seed_cpu(seed)
    devices.seed(device, seed)


class Generators:
    """A snapshot of the global generators, the device's among them."""

    def __init__(self, device: torch.device = devices.CPU) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        self._torch = torch.default_generator.get_state()
        self._on_device = devices.random_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        state = self._numpy["state"]
        if "key" in state:
            state = state | {"key": state["key"].tolist()}  # which NumPy reads far faster than its own array
        np.random.set_state(self._numpy | {"state": state})
        torch.default_generator.set_state(self._torch)
        devices.set_random_state(self._device, self._on_device)

    def have_drawn(self) -> bool:
        """Tell whether any of them has moved on from here."""
        is_numpy_still = pickle.dumps(np.random.get_state(legacy=False)) == pickle.dumps(self._numpy)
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

    def __init__(self, *key: object, seeds_all: bool = False) -> None:
        """Take a `key`, which seeds any draws that come as a surprise."""
        self.seeds_all = seeds_all  # for good
        self._watched = 0
        self._probe = derive("probe", *key)
        self._after_the_probe: object = None
        self._expected: object = None  # the two generators' next draws, unless something else has drawn

    def read(self, read: Callable[[Seeder], T], last_seed: int, can_repeat: bool = True) -> T:
        """Call `read`, which reads a batch and calls its argument with each sample's seed, up to `last_seed`.

        The generators end as if all had been seeded every time. If a draw comes as a surprise, the batch is read again
        where that is possible.
        """
        if self.seeds_all:
            return read(seed_cpu)
        if self._watched < WATCHED:
            self._expected = None
            result = read(self._seed_and_watch)
            with borrowed():
                self._look_for_draws()
            return result
        self._after_the_probe = self._after_the_probe or _first_draws(self._probe)
        seed_python_and_numpy(self._probe)
        result = read(torch.default_generator.manual_seed)
        if _next_draws() == self._after_the_probe:
            seed_python_and_numpy(last_seed)
            return result
        self.seeds_all = True
        return read(seed_cpu) if can_repeat else result

    def _seed_and_watch(self, seed: int) -> None:
        self._look_for_draws()
        self._expected = _first_draws(seed)
        seed_cpu(seed)
        self._watched += 1

    def _look_for_draws(self) -> None:
        self.seeds_all |= self._expected not in (None, _next_draws())


def _next_draws() -> tuple[float, float]:
    """Draw from Python's and NumPy's generators, which shows their states a hundred times as fast as asking."""
    return random.random(), np.random.random()


def _first_draws(seed: int) -> tuple[float, float]:
    seed_python_and_numpy(seed)
    return _next_draws()
