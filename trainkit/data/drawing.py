"""Seeding Python's and NumPy's generators before each sample only where the data set draws from them.

The two take longer to seed than a small sample takes to read. torch's is always seeded: that is quick, and a data set
can use its seed without drawing from it.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from trainkit.data import seeds

T = TypeVar("T")
Seeder = Callable[[int], object]
WATCHED = 64  # samples that are read with all generators seeded, and watched for draws


class Drawing:
    def __init__(self) -> None:
        self._seeds_all = False  # for good
        self._watched = 0
        self._state: object = None  # of the two generators, since they were last seeded

    def read(self, read: Callable[[Seeder], T], last_seed: int) -> T:
        """`read` reads a share and calls its argument with each sample's seed, the last of which is given.

        The generators end as if all had been seeded every time. If a draw comes as a surprise, the share is read again.
        """
        if not self._seeds_all and self._watched < WATCHED:
            self._state = None
            result = read(self._seed_and_watch)
            self._look()
            return result
        if not self._seeds_all:
            seeds.seed_cpu(last_seed)
            self._state = seeds.python_and_numpy_state()
            result = read(torch.default_generator.manual_seed)
            self._look()
            if not self._seeds_all:
                return result
        return read(seeds.seed_cpu)

    def _seed_and_watch(self, seed: int) -> None:
        self._look()
        seeds.seed_cpu(seed)
        self._state = seeds.python_and_numpy_state()
        self._watched += 1

    def _look(self) -> None:
        if self._state is not None and self._state != seeds.python_and_numpy_state():
            self._seeds_all = True
