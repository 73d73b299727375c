"""Checks that the ranks and their workers share the data out, and that its order changes."""

import itertools
import weakref
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from trainkit import fingerprint
from trainkit.checks.findings import ERROR, NOTE
from trainkit.checks.passes import Pass, attributes, hashes_of
from trainkit.checks.run import Check, Notes, Run

SAME_DATA = "the ranks train on the same samples"
SPLIT_IT = "Give the DataLoader a DistributedSampler. Split a stream by rank, and seed random offsets with the rank."
MIN_SAMPLES = 8  # below which chance can't be ruled out


def are_distinct(values: list[Any]) -> bool:
    return len(values) >= MIN_SAMPLES and len(set(values)) >= 0.95 * len(values)


def share_in_common(one: list[Any], other: list[Any]) -> float:
    return len({*one} & {*other}) / max(1, min(len({*one}), len({*other})))


class PassCheck(Check):
    """A check of each training pass, once that is known well enough. Some look at the first at each line alone."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._done: weakref.WeakSet[Pass] = weakref.WeakSet()

    def is_ready(self, current: Pass) -> bool:
        return current.is_full

    def look(self, current: Pass) -> None:
        raise NotImplementedError

    def batch(self, current: Pass) -> None:
        if current not in self._done and self.run.team and self.is_ready(current):
            self.pass_ends(current)

    def pass_ends(self, ended: Pass) -> None:
        if ended.is_training and ended not in self._done:
            self._done.add(ended)
            self.look(ended)


class SameOrder(PassCheck):
    """A sampler that is meant to shuffle gives the order of the epoch before."""

    what = "the order of samples"
    KEY = "every epoch has the same order"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._first: dict[str, Pass] = {}  # by line
        self._told: weakref.WeakSet[Any] = weakref.WeakSet()  # the samplers whose set_epoch has been called

    def set_epoch(self, sampler: object) -> None:
        self._told.add(sampler)

    def is_ready(self, current: Pass) -> bool:
        return len(current.indices) >= 32

    def look(self, current: Pass) -> None:
        shufflers = [each for each in current.samplers if getattr(each, "shuffle", None) is True]
        is_random = any(isinstance(each, torch.utils.data.RandomSampler) for each in current.samplers)
        dataset: Any = current.loader.dataset
        if not (shufflers or is_random) or len(current.indices) < MIN_SAMPLES // 2 or len(dataset) < MIN_SAMPLES:
            return
        first = self._first.get(current.site)
        if first is None or (first.data, first.model) != (current.data, current.model):
            self._first[current.site] = current
            return
        if any(one != other for one, other in zip(first.indices[:32], current.indices)):
            self.run.clear(self.KEY)
            return
        evidence = f"Every epoch has the same order: epochs {first.number - 1} and {current.number - 1} both begin "
        evidence += f"with samples {', '.join(map(str, first.indices[:3]))}."
        if not any(hasattr(each, "set_epoch") for each in shufflers):
            self.run.suspect(self.KEY, NOTE, evidence, "Seed the sampler once, before the first epoch.", current.site)
            return
        # A script that calls set_epoch may go over an epoch twice. A data set that has the method may change itself.
        is_known = first.is_whole and current.splitter is not None and current.splitter not in self._told
        level = NOTE if hasattr(dataset, "set_epoch") else ERROR
        report = self.run.report if is_known else self.run.suspect
        report(self.KEY, level, evidence, "Call sampler.set_epoch(epoch) before each epoch.", current.site)


class WholeData(PassCheck):
    """Several ranks go over all of the same data in an epoch, each in an order of its own."""

    what = "the ranks' shares"

    def look(self, current: Pass) -> None:
        if current.number > 1:
            return
        loader, samples = current.loader, current.samples
        if current.is_stream:
            is_all = current.is_whole
        else:
            size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
            rows = len(current.indices) / current.batches if current.is_whole else loader.batch_size or 0
            batches = current.batches if current.is_whole else _length(loader)
            is_all = are_distinct(current.indices) and 0.75 * size < batches * rows <= size + rows
        note: dict[str, Any] = {"samples": samples, "indices": current.indices, "table": table_of(current)}
        note |= {"is_all": is_all, "site": current.site}
        self.run.compare_in_teams([self.what, current.site], note, self.judge)

    def judge(self, notes: Notes) -> None:
        (rank, one), (other, two) = list(notes.items())[:2]
        if not (one["is_all"] and two["is_all"]) or (one["samples"] == two["samples"]):
            return  # the script may slice equal batches, which `SameInputs` sees
        if one["indices"] and one["indices"][:MIN_SAMPLES] == two["indices"][:MIN_SAMPLES]:
            return
        has_same_table = one["table"] and one["table"] == two["table"]
        share = share_in_common(one["samples"], two["samples"]) if are_distinct(one["samples"]) else 0
        if share > 0.7 or has_same_table:
            common = len({*one["indices"]} & {*two["indices"]} or {*one["samples"]} & {*two["samples"]})
            evidence = f"Ranks {rank} and {other} each go over all of the data in an epoch: {common} of the first "
            evidence += f"{len(one['indices'] or one['samples'])} samples are on both."
            self.run.report(SAME_DATA, ERROR, evidence, SPLIT_IT, one["site"])


class Splitting(PassCheck):
    """A DistributedSampler gives each sample to one rank only if all have its seed and the same data set."""

    what = "a DistributedSampler"

    def is_ready(self, current: Pass) -> bool:
        return True

    def look(self, current: Pass) -> None:
        splitter, dealer = current.splitter, current.dealer
        if splitter and dealer:
            size, parts = len(splitter.dataset), splitter.num_replicas * dealer.num_processes
            evidence = f"The data is split twice, by a DistributedSampler and by {type(dealer).__name__}, so each rank "
            evidence += f"gets about {size // parts} of {size} samples, and some are never trained on."
            remedy = "Leave the sampler out, and give the DataLoader shuffle=True. accelerator.prepare splits it."
            self.run.report("the data is split twice", ERROR, evidence, remedy, current.site)
        elif splitter and current.number <= 3:
            note = {"seed": current.seed if splitter.shuffle else 0, "share": splitter.rank, "site": current.site}
            note["table"] = table_of(current) if current.number == 1 else None
            note["indices"] = current.indices
            self.run.compare_in_teams([self.what, current.site, current.number], note, self.judge)

    def judge(self, notes: Notes) -> None:
        (rank, one), *others = notes.items()
        for other, two in (each for each in others if each[1]["share"] != one["share"]):
            ranks, table, theirs = f"Ranks {rank} and {other}", one["table"], two["table"]
            if one["seed"] != two["seed"]:
                evidence = f"{ranks} shuffle with the seeds {one['seed']} and {two['seed']}, so their shares overlap "
                evidence += f"and leave samples out. So far {len({*one['indices']} & {*two['indices']})} are on both."
                remedy = "Give the DistributedSampler the same seed and epoch on every rank."
                self.run.report("the sampler's seed differs by rank", ERROR, evidence, remedy, one["site"])
            elif table and theirs and _is_another_draw(table, theirs):
                evidence = f"{ranks} have split or shuffled the data differently, into {table['size']} samples each. "
                evidence += "So their shares overlap, and one may train on what the other validates on."
                remedy = "Split or shuffle with one seed on all ranks. random_split takes a generator for that."
                self.run.report("the split of the data differs by rank", ERROR, evidence, remedy, one["site"])
            elif table and theirs and table["order"] != theirs["order"]:
                evidence = f"{ranks} hold different data sets, and each takes only a share of its "
                evidence += f"{table['size']} samples."
                remedy = "If each rank has its own shard, leave the DistributedSampler out, and set shuffle=True."
                self.run.report("the ranks split different data sets", NOTE, evidence, remedy, one["site"])


class Workers(PassCheck):
    """Each worker of a DataLoader gives the whole of a stream."""

    what = "a stream's workers"

    def is_ready(self, current: Pass) -> bool:
        return current.is_full or (len(current.hashes) >= 16 and current.hashes[0] == current.hashes[1])

    def look(self, current: Pass) -> None:
        count = current.loader.num_workers
        if not current.is_stream or count < 2:
            return
        first, second = (list(itertools.chain(*current.hashes[worker::count])) for worker in (0, 1))
        is_repeated = first[: len(second)] == second or (current.is_whole and share_in_common(first, second) > 0.9)
        if is_repeated and are_distinct(second):
            common = len({*first} & {*second})
            evidence = f"Each of the {count} workers gives the same stream: {common} of worker 1's first {len(second)} "
            evidence += "samples come from worker 0 too."
            remedy = "Split the stream by torch.utils.data.get_worker_info(), or set num_workers=1."
            self.run.report("the workers give the same samples", ERROR, evidence, remedy, current.site)


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:  # its sampler is endless
        return 0


def table_of(current: Pass) -> dict[str, Any] | None:
    """Describe a pass's data set, once. It looks again while there is no table, since a cache may yet be filled."""
    current.table = current.table or _find_table(current.loader.dataset)
    return current.table


def _find_table(dataset: Any) -> dict[str, Any] | None:
    """Describe a data set without reading a sample: by a tensor or list of its with a distinct row for each."""
    if not isinstance(dataset, Sized):
        return None
    for each in attributes(dataset):
        if isinstance(each, Subset) and len(each) == len(dataset):
            base = _find_table(each.dataset)
            order = fingerprint.digest([np.asarray(each.indices)])
            return {"size": len(each), "order": order, "base": base["order"] if base else len(each.dataset), "some": []}  # type: ignore[arg-type]
    for each in attributes(dataset):
        is_table = isinstance(each, (list, tuple)) or (type(each) in (Tensor, np.ndarray) and each.ndim > 0)
        if is_table and len(each) == len(dataset):
            start = each[:20_000]
            is_dense = isinstance(each, (Tensor, np.ndarray))
            rows = hashes_of(start[: 2**22 // max(1, np.prod(each.shape[1:], dtype=int))]) if is_dense else []
            rows = rows if len(rows) > 1 else [sum(hashes_of(row, False)) for row in start[:4096]]
            if are_distinct(rows):
                return {"size": len(each), "order": fingerprint.digest(rows), "base": None, "some": sorted(rows)[:256]}
    return None


def _is_another_draw(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Tell whether two tables draw differently from one data set. Ranks that make up their own data lose nothing."""
    if one["order"] == other["order"]:
        return False
    return one["base"] == other["base"] if one["base"] else share_in_common(one["some"], other["some"]) > 0.3
