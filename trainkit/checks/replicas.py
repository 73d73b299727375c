"""Checks that the ranks train one model: that an update leaves their weights equal."""

import functools
import itertools
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainkit import compat, fingerprint
from trainkit.checks.findings import ERROR, NOTE
from trainkit.checks.passes import Pass
from trainkit.checks.run import Check, Notes, Run
from trainkit.comm.callsite import script_line
from trainkit.monitor import drift
from trainkit.parallel.fsdp import is_sharded, units_in

UNSHARED, PARTED = "the gradients aren't shared", "the replicas differ"
LOGGED = 16  # values, which is what a log or a score takes


class Wrapper(NamedTuple):
    ddp: "weakref.ref[DistributedDataParallel]"
    site: str
    frozen: set[str]  # parameters, when it was made
    uses: dict[str, str]  # what the script has done with it, and where


class Replicas(Check):
    """Compares the weights before some updates, and names the ranks' teams for the other checks."""

    what = "the replicas"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wrappers: list[Wrapper] = []
        self._moments: dict[str, tuple[int, int]] = {}  # by line: the collectives before its last update, and a count
        self._look_until = 32
        self._splits_data = False
        self._first: dict[str, Any] = {}
        self._largest = self._total = 0  # of the trained parameters' sizes
        self._trained = 0

    def _live_wrappers(self) -> list[tuple[Any, Wrapper]]:
        self._wrappers = [each for each in self._wrappers if each.ddp() is not None]
        return [(each.ddp(), each) for each in self._wrappers]

    def wrapped(self, ddp: DistributedDataParallel, model: nn.Module) -> None:
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        self._wrappers.append(Wrapper(weakref.ref(ddp), script_line(), frozen, {}))

    def batch(self, current: Pass) -> None:
        self._splits_data |= current.is_split

    def model_begins(self, model: nn.Module, inputs: object) -> None:
        for ddp, wrapper in self._live_wrappers() if torch.is_grad_enabled() else ():
            if model is ddp or getattr(model, "__dict__", {}).get("_modules", {}).get("_orig_mod") is ddp:
                wrapper.uses["call"] = ""
                wrapper.uses["no_sync"] = "" if ddp.require_backward_grad_sync else script_line()
            elif not wrapper.uses.get("bypass") and (model is ddp.module or model in ddp.module.children()):
                wrapper.uses["bypass"] = script_line()

    def collective(self, operation: str, tensors: list[Tensor], caller: FrameType | None) -> None:
        """Clear the suspicion if the script shares weights or gradients itself, or parts the model over the ranks."""
        size = sum(each.numel() for each in tensors if each.is_floating_point())
        is_weights = self._total and (size >= self._total or any(each.numel() == self._largest for each in tensors))
        if is_weights or operation in ("send", "recv") or (self.run.is_in_a_step and size > LOGGED):
            self.run.clear(UNSHARED)

    def before_update(self, optimizer: Optimizer) -> None:
        site, trained = script_line(), [each for each in drift.parameters_of(optimizer) if each.requires_grad]
        step = self.run.count(f"update at {site}")
        if len(trained) > self._trained:  # some have been unfrozen
            self._trained, self._look_until = len(trained), max(self._look_until, step + 8)
        # Ranks that have made equally many collectives are at one point, even if one has skipped an update.
        collectives = compat.raw_collectives(dist.group.WORLD) if self._live_wrappers() else 0
        before, since = self._moments.get(site, (0, 0))
        moment = self._moments[site] = (collectives, since + 1 if collectives == before else 0)
        if step <= self._look_until or step % (8 if step <= 256 else drift.EVERY) == 0:
            note = self._describe(trained, with_gradients=step <= 4)
            shared = {id(each) for ddp, _ in self._live_wrappers() for each in ddp.parameters()}
            note["rates"] = [
                (float(group.get("lr", 0)), any(id(each) in shared or is_sharded(each) for each in group["params"]))
                for group in optimizer.param_groups
            ]
            self.run.compare([site, moment], note, functools.partial(self.judge, step))

    def _describe(self, trained: list[Tensor], with_gradients: bool) -> dict[str, Any]:
        """Give each weight's sums, the ranks that should have the same, and what may have parted them."""
        own = {id(each) for each in trained if drift.is_comparable(each)}
        weights: dict[str, Tensor] = {}
        places: dict[str, Any] = {}
        teams = [_sharding_ranks(model) for model in self.run.models.values()]
        for ddp, wrapper in self._live_wrappers():
            teams.append(ranks := dist.get_process_group_ranks(ddp.process_group))
            for name, weight in drift.replicated_parameters(ddp, own).items():
                weights[name] = weight
                places[name] = {"ranks": ranks, "site": wrapper.site, "frozen": name in wrapper.frozen} | wrapper.uses
            own -= set(map(id, ddp.module.parameters()))
        for model in itertools.filterfalse(_has_older_fsdp, self.run.models.values()):
            for name, weight in nn.Module.named_parameters(model, type(model).__name__):
                if id(weight) in own and not hasattr(weight, "_is_flat_param"):
                    weights[name] = weight
        sums = drift.sums(weights)
        gradients = {name: each.grad for name, each in weights.items() if with_gradients and each.grad is not None}
        sizes = [each.numel() for each in weights.values()]
        self._largest, self._total = max(self._largest, *sizes, 0), max(self._total, sum(sizes))
        self._first = sums | self._first
        team = next(filter(None, teams), None)
        is_whole = sums and not any(map(is_sharded, trained))  # and no part of a model, as with tensor parallelism
        self.run.team = str(team) if team else fingerprint.digest(sums) if is_whole else None
        return {
            "sums": sums,
            "first": {name: self._first[name] for name in sums},
            "gradients": drift.sums({name: each for name, each in gradients.items() if not each.is_sparse}),
            "places": places,
            "team": team,
            "splits": self._splits_data,
        }

    def judge(self, step: int, notes: Notes) -> None:
        if step > 1:
            self.run.note_a_comparison()
        for other, two in notes.items():
            rank = min(two["team"] or notes)
            for (rate, is_shared), (theirs, _) in zip(notes[rank]["rates"], two["rates"]):
                if two["team"] and is_shared and drift.differ([rate], [theirs]):
                    evidence = f"Update {step} has the rate {rate:.4g} on rank {rank} and {theirs:.4g} on rank {other}."
                    remedy = "Set the rate, and step its schedule, alike on every rank."
                    self.run.report("the learning rates differ", ERROR, evidence, remedy)
                    return
            for name, sums in two["sums"].items():
                rank = min(two["places"][name]["ranks"]) if name in two["places"] else min(notes)
                if name in notes[rank]["sums"] and drift.differ(notes[rank]["sums"][name], sums):
                    self._report_cause(name, step, (rank, other), notes[rank], two)
                    return

    def _report_cause(self, name: str, step: int, ranks: tuple[int, int], one: Any, two: Any) -> None:
        evidence = f'Before update {step}, "{name}" adds up to {one["sums"][name][1]:.7g} on rank {ranks[0]} and to '
        evidence += f"{two['sums'][name][1]:.7g} on rank {ranks[1]}."
        place, began_alike = two["places"].get(name), not drift.differ(one["first"][name], two["first"][name])
        gradients = [each["gradients"].get(name) for each in (one, two)]
        if place and place["frozen"]:
            evidence = f"A parameter that was frozen when DDP was made has been unfrozen, and isn't shared. {evidence}"
            remedy = "Unfreeze it first, or wrap the model in a new DistributedDataParallel afterwards."
            self.run.report("parameters are unfrozen after wrapping", ERROR, evidence, remedy, place["site"])
        elif place and place.get("bypass") and "call" not in place:
            evidence = f"The forward pass goes round DDP, which then shares no gradients. {evidence}"
            self.run.report(UNSHARED, ERROR, evidence, "Call the wrapper itself, and not its .module.", place["bypass"])
        elif place and place.get("no_sync"):
            evidence = f"The last pass before an update is made under no_sync. {evidence}"
            remedy = "Make that forward and backward pass outside no_sync."
            self._suspect_unshared(ERROR, evidence, remedy, place["no_sync"])
        elif place:
            self.run.report(PARTED, ERROR, f"The replicas of the DDP model differ. {evidence}", drift.CAUSES)
        elif all(gradients) and gradients[0][0] and not drift.differ(*gradients) and not began_alike:
            evidence = f"The ranks share their gradients, but began with different weights. {evidence}"
            self.run.report(PARTED, ERROR, evidence, "Broadcast rank 0's weights first, or build them from one seed.")
        elif step > 1:
            is_certain = two["splits"] or (began_alike and one["rates"] == two["rates"])
            if two["team"]:  # a rank with a task of its own may have a head of its own
                is_certain = began_alike and two["splits"]
            problem = (
                "A parameter is outside the wrapped model" if two["team"] else "Each rank trains a model of its own"
            )
            evidence = f"{problem}, and nothing has shared its gradients or weights. {evidence}"
            remedy = "Put all that is trained into one model, and wrap it in DistributedDataParallel or fully_shard."
            self._suspect_unshared(ERROR if is_certain else NOTE, evidence, remedy, script_line())

    def _suspect_unshared(self, level: str, evidence: str, remedy: str, site: str) -> None:
        """Report unshared gradients at the end of the run, unless the script has averaged its weights by then."""
        self.run.suspect(UNSHARED, level if compat.has_collective_hooks() else NOTE, evidence, remedy, site)


def _has_older_fsdp(model: nn.Module) -> bool:
    return any(type(each).__name__ == "FullyShardedDataParallel" for each in nn.Module.modules(model))


def _sharding_ranks(model: nn.Module) -> list[int]:
    """Give the ranks over which FSDP spreads the model's batches, or none."""
    if _has_older_fsdp(model):
        return list(range(dist.get_world_size()))
    shards: list[Any] = [each for unit in units_in(model)[:1] for each in unit.parameters() if is_sharded(each)]
    if not shards:
        return []
    shard = min(shards, key=lambda each: each.device_mesh.ndim)
    mesh = shard.device_mesh
    if mesh.ndim > 1 + shard.placements[0].is_replicate():  # the last dimension is tensor parallelism's
        return mesh.mesh[..., mesh.get_coordinate()[-1]].flatten().tolist()
    return mesh.mesh.flatten().tolist()
