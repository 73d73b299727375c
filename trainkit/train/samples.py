"""Before the first step: whether a sample is the same on every rank."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import DataLoader, Dataset

from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.group import Group
from trainkit.comm.objects import broadcast
from trainkit.data import seeds
from trainkit.data.agreement import disagreement, plan_of
from trainkit.data.batches import Batches
from trainkit.data.fetch import AnyDataset
from trainkit.data.sampler import global_batches
from trainkit.data.sketch import Sketch, differing, sketch
from trainkit.data.workers import loader_options
from trainkit.device import CPU

SAMPLES = 16
REREADINGS = 16  # before a field counts as fixed. A coin that the data set tosses itself passes once in 65,000 times
_CALL = Call("comparing the data")


def data_problem(group: Group, batches: Batches, split: str) -> str:
    """What differs between the ranks, in words, or nothing. Every rank must call it, and gets the same."""
    if group.size == 1:
        return ""
    problem = disagreement(dict(enumerate(exchange_values(group, _CALL, plan_of(batches)))))
    if problem:
        return f"the ranks would make different {split} batches: {problem}"
    if batches.is_stream:  # its items are compared as they come
        return ""

    positions = _positions(batches)
    own = _read(batches, positions)
    mains = broadcast(own if group.is_main else [])
    own_odd = [differing(main, mine) if main and mine else [] for main, mine in zip(mains, own)]
    everyones_odd = exchange_values(group, _CALL, own_odd)
    drawn: set[str] = set()  # fields that change from reading to reading, which is a generator's doing
    for place, position in enumerate(positions):
        odd = {name: rank for rank in reversed(range(group.size)) for name in everyones_odd[rank][place]}
        if odd.keys() <= drawn:
            continue
        changing = {name for again in _read(batches, [position] * REREADINGS) for name in differing(own[place], again)}
        drawn.update(*exchange_values(group, _CALL, changing))
        fixed = [name for name in odd if name not in drawn]
        if fixed:
            name, rank = fixed[0], odd[fixed[0]]
            values = exchange_values(group, _CALL, str(own[place].get(name, "absent"))[:100])
            return (
                f"the ranks have different data: in {split} sample {position}, {name} is {values[0]} on rank 0, but "
                f"{values[rank]} on rank {rank}.\nThe order of a set, hash() of a string and the order of a folder's "
                "listing differ from process to process: put sorted(...) around them. Seed any generator that makes "
                "or splits the data."
            )
    return ""


def _positions(batches: Batches) -> list[int]:
    """For training, the samples that are about to be read anyway. Others may be sorted by class."""
    sampler = batches.sampler
    if sampler.shuffle:
        coming = itertools.chain.from_iterable(global_batches(sampler, batches.epoch, batches.step))
        return [ticket % sampler.n for ticket in itertools.islice(coming, SAMPLES)]
    return np.unique(np.linspace(0, sampler.n - 1, SAMPLES).astype(int)).tolist()


class _Sketcher(Dataset):
    def __init__(self, dataset: AnyDataset, seed: int, epoch: int) -> None:
        self.dataset = dataset
        self.seed = seed
        self.epoch = epoch

    def __getitem__(self, position: int) -> Sketch:
        """Nothing for a sample that can't be read, which is for the step that needs it to report."""
        with seeds.borrowed():
            seeds.seed_cpu(seeds.derive(self.seed, self.epoch, position))
            try:
                return sketch(self.dataset[position])
            except Exception:
                return {}


def _read(batches: Batches, positions: Sequence[int]) -> list[Sketch]:
    """In a worker, if the run has any: a data set may open files on its first reading, which a fork mustn't share."""
    sketcher = _Sketcher(batches.dataset, batches.sampler.seed, batches.epoch)
    options = loader_options(min(batches.workers, 1), CPU, {})
    sketches: Iterator[Sketch] = iter(DataLoader(sketcher, sampler=positions, **options))
    return list(sketches)
