"""Reading a share with one call of the data set's `__getitems__`, where that gives what reading one by one would."""

from typing import Any

from torch.utils.data import Subset

from trainkit.data import seeds, sketch
from trainkit.tree import Tree

COMPARED = 4  # samples that are also read singly, once


class AtOnce:
    """It gives up for good on a data set that draws random numbers, or whose samples depend on their company."""

    def __init__(self) -> None:
        self._has_given_up = False
        self._has_compared = False

    def read(self, dataset: Any, positions: list[int], seed: int) -> list[Tree] | None:
        """None where they must be read one by one. That also finds a sample that raises."""
        if self._has_given_up or not _reads_batches(dataset):
            return None
        seeds.seed_cpu(seed)
        before = seeds.cpu_state()
        try:
            samples = dataset.__getitems__(list(positions))
            is_alike = isinstance(samples, list) and len(samples) == len(positions)
            is_alike = is_alike and self._equals_single_readings(dataset, positions, samples)
        except Exception:
            return None
        self._has_given_up = not is_alike or seeds.have_drawn_since(before)
        return None if self._has_given_up else samples

    def _equals_single_readings(self, dataset: Any, positions: list[int], samples: list[Tree]) -> bool:
        """A transform may pad to the longest of its batch, and a subclass may override `__getitem__` alone."""
        if self._has_compared:
            return True
        for position, sample in zip(positions[:COMPARED], samples):
            single = dataset[position]
            if type(single) is not type(sample) or sketch.differing(sketch.sketch(single), sketch.sketch(sample)):
                return False
        self._has_compared = len(positions) >= COMPARED
        return True


def _reads_batches(dataset: Any) -> bool:
    while isinstance(dataset, Subset):  # it has the method, but only passes the call on
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
