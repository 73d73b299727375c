"""Whether the ranks agree on all that decides the batches, in a way that lets one rank look at a batch alone."""

import hashlib
import json
import time

import torch.distributed as dist

from trainkit import tree
from trainkit.comm import compat, launcher, world
from trainkit.data.batches import Batches
from trainkit.errors import RankMismatch

PATIENCE = 1.0  # seconds for the others to begin the same pass, so that all can raise together
SAME_PLAN = (
    "Each rank takes its share of the same global batches, so all need the whole data set and the same arguments: "
    "batch_size is global, and the seed must not depend on the rank."
)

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
        plan["cost"] = None if sampler.cost is None else f"values with the hash {tree.digest(sampler.cost)}"
        plan["weights"] = None if sampler.weights is None else f"values with the hash {tree.digest(sampler.weights)}"
    return plan


def disagreement(plans: dict[int, Plan]) -> str:
    """In words, or nothing where all are equal."""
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
    if here.size == 1:
        return
    store = dist.PrefixStore(f"trainkit/pass/{_moment(site)}", compat.default_store())
    store = dist.PrefixStore(str(store.add(f"passes of {here.rank}", 1)), store)
    plan = plan_of(batches)
    first_rank, first_plan = json.loads(store.compare_set("plan", "", json.dumps([here.rank, plan])))
    problem = disagreement({first_rank: first_plan, here.rank: plan})
    if problem:
        store.compare_set("problem", "", problem)
    if store.add("ranks", 1) < here.size and site not in _began_alone and not _wait_for_all(store, here.size):
        _began_alone.add(site)
    if store.check(["problem"]):
        raise RankMismatch(f"the ranks' loaders differ ({site}): {store.get('problem').decode()}")


def _moment(site: str) -> str:
    moment = (site, launcher.torchrun_restarts(), world.exchanges_so_far(), compat.raw_collectives(dist.group.WORLD))
    return hashlib.blake2b(repr(moment).encode(), digest_size=8).hexdigest()


def _wait_for_all(store: dist.Store, ranks: int) -> bool:
    began = time.monotonic()
    while store.add("ranks", 0) < ranks:
        waited = time.monotonic() - began
        if waited > PATIENCE:
            return False
        time.sleep(waited / 4 + ranks * 1e-4)
    return True
