"""Checks that all ranks would read the same data. If they didn't, their local batches would make up no global batch.

The plan is everything that decides the batches, such as the seed and the length. A training job compares the plans and
a few samples before its first step. A `Loader` compares plans at the start of each pass, through the store and not by a
collective, since one rank may want to look at a batch alone.
"""

import hashlib
import itertools
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch.distributed as dist
from torch.utils.data import Dataset

from trainkit import compat, fingerprint, world
from trainkit.collectives.objects import broadcast_over
from trainkit.comm import launcher
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.data import rng
from trainkit.data.batches import Batches
from trainkit.data.fetch import AnyDataset
from trainkit.data.own_generators import OwnSeeding
from trainkit.data.sampler import global_batches
from trainkit.data.workers import Workers
from trainkit.device import CPU
from trainkit.errors import RankMismatch
from trainkit.fingerprint import Fingerprint, differing
from trainkit.tree import Tree

T = TypeVar("T")
PATIENCE = 1.0  # seconds for the others to begin the same pass, so that all can raise together
SAME_PLAN = (
    "Each rank takes its part of the same global batches, so all need the whole data set and the same arguments: "
    "batch_size is global, and the seed must not depend on the rank."
)
SAMPLES = 16
REREADINGS = 16  # before a field counts as fixed. A coin that the data set tosses itself passes once in 65,000 times
_CALL = Call("comparing the data")

Plan = dict[str, object]
_began_alone: set[str] = set()  # the lines at which waiting has been in vain


def plan_of(batches: Batches) -> Plan:
    sampler = batches.sampler
    plan: Plan = {"batch_size": int(sampler.batch_size), "drop_last": bool(sampler.drop_last)}
    if not batches.is_sharded:  # each shard may shuffle as it likes
        plan |= {"seed": int(sampler.seed), "epoch": int(batches.epoch)}
    plan["the step to start from"] = int(batches.step)
    if not batches.is_stream:
        plan["the data set's length"] = int(sampler.n)
        plan["shuffle"] = bool(sampler.shuffle)
        plan["max_cost"] = sampler.max_cost and float(sampler.max_cost)
        for name, values in (("cost", sampler.cost), ("weights", sampler.weights)):
            plan[name] = None if values is None else f"values with the hash {fingerprint.digest(values)}"
    return plan


def disagreement(plans: dict[int, Plan]) -> str:
    """Say how the plans differ, or give nothing where all are equal."""
    (first_rank, first), *others = sorted(plans.items())
    for rank, plan in others:
        for key, value in first.items():
            if plan.get(key) != value:
                return f"{key} is {value} on rank {first_rank}, but {plan.get(key)} on rank {rank}.\n{SAME_PLAN}"
    return ""


def compare_with_others(batches: Batches, site: str) -> None:
    """Compare plans with any ranks that begin a pass at this `site`, between the same two collectives.

    It is no collective: the plans meet in the store. A rank that comes late raises alone, which ends the job too.
    """
    here = world.current()
    size = len(batches.members or range(here.size))
    if size == 1:
        return
    store = dist.PrefixStore(f"trainkit/pass/{_moment(site, batches.members)}", compat.default_store())
    store = dist.PrefixStore(str(store.add(f"passes of {here.rank}", 1)), store)
    plan = plan_of(batches)
    first_rank, first_plan = json.loads(store.compare_set("plan", "", json.dumps([here.rank, plan])))
    problem = disagreement({first_rank: first_plan, here.rank: plan})
    if problem:
        store.compare_set("problem", "", problem)
    if store.add("ranks", 1) < size and site not in _began_alone and not _wait_for_all(store, size):
        _began_alone.add(site)
    if store.check(["problem"]):
        raise RankMismatch(f"the ranks' loaders differ ({site}): {store.get('problem').decode()}")


def _moment(site: str, members: list[int] | None) -> str:
    moment = (site, launcher.torchrun_restarts(), world.handshakes_so_far(), compat.raw_collectives(dist.group.WORLD))
    return hashlib.blake2b(repr((moment, members)).encode(), digest_size=8).hexdigest()


def _wait_for_all(store: dist.Store, ranks: int) -> bool:
    began = time.monotonic()
    while store.add("ranks", 0) < ranks:
        waited = time.monotonic() - began
        if waited > PATIENCE:
            return False
        time.sleep(waited / 4 + ranks * 1e-4)
    return True


def data_problem(group: Group, batches: Batches, split: str) -> str:
    """Say how the ranks' data differ, if they do. Every rank must call it, and gets the same answer."""
    if group.size == 1:
        return ""
    problem = disagreement(dict(enumerate(all_gather_values(group, _CALL, plan_of(batches)))))
    if problem:
        return f"the ranks would make different {split} batches: {problem}"
    if batches.is_stream:  # its items are compared as they come
        return ""

    positions = positions_to_compare(batches)
    own = _read(batches, positions)
    mains = broadcast_over(group, own if group.is_main else [])
    own_odd = [differing(main, mine) if main and mine else [] for main, mine in zip(mains, own)]
    everyones_odd = all_gather_values(group, _CALL, own_odd)
    drawn: set[str] = set()  # fields that change from reading to reading, which is a generator's doing
    for place, position in enumerate(positions):
        odd = {name: rank for rank in reversed(range(group.size)) for name in everyones_odd[rank][place]}
        if odd.keys() <= drawn:
            continue
        changing = {name for again in _read(batches, [position] * REREADINGS) for name in differing(own[place], again)}
        drawn.update(*all_gather_values(group, _CALL, changing))
        fixed = [name for name in odd if name not in drawn]
        if fixed:
            name, rank = fixed[0], odd[fixed[0]]
            values = all_gather_values(group, _CALL, str(own[place].get(name, "absent"))[:100])
            return (
                f"the ranks have different data: in {split} sample {position}, {name} is {values[0]} on rank 0, but "
                f"{values[rank]} on rank {rank}.\nThe order of a set, hash() of a string and the order of a folder's "
                "listing differ from process to process: put sorted(...) around them. Seed any generator that makes "
                "or splits the data."
            )
    return ""


def positions_to_compare(batches: Batches) -> list[int]:
    """Pick the samples that are about to be read anyway, or spread them out, as unshuffled ones may be sorted."""
    if batches.sampler.shuffle:
        return coming_positions(batches, SAMPLES)
    return np.unique(np.linspace(0, batches.sampler.n - 1, SAMPLES).astype(int)).tolist()


def coming_positions(batches: Batches, count: int) -> list[int]:
    coming = itertools.chain.from_iterable(global_batches(batches.sampler, batches.epoch, batches.step))
    return [draw_id % batches.sampler.n for draw_id in itertools.islice(coming, count)]


@dataclass
class _Reader(Dataset):
    dataset: AnyDataset
    seed: int
    epoch: int
    describe: Callable[[Tree], object]
    own: OwnSeeding = field(default_factory=OwnSeeding)

    def __getitem__(self, position: int) -> object:
        """Give None for a sample that can't be read, which is for the step that needs it to report."""
        seed = rng.derive(self.seed, self.epoch, position)
        with rng.borrowed(), self.own:
            rng.seed_cpu(seed)
            try:
                return self.describe(self.own.read(self.dataset, position, seed))
            except Exception:
                return None


def read_apart(batches: Batches, positions: Sequence[int], describe: Callable[[Tree], T]) -> list[T | None]:
    """Read in a worker, if the run has any: a data set may open files on first use, which a fork mustn't share."""
    reader = _Reader(batches.dataset, batches.sampler.seed, batches.epoch, describe)
    return list(Workers(reader, min(batches.workers, 1), CPU, {}, positions))


def _read(batches: Batches, positions: Sequence[int]) -> list[Fingerprint]:
    return [found or {} for found in read_apart(batches, positions, fingerprint.of)]
