"""Checks of what stands round an update: the optimizer's parameters, a plateau schedule, and a checkpoint's path."""

import math
import os
import socket
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from trainkit import compat
from trainkit.checks.findings import ERROR, NOTE
from trainkit.checks.run import Check, Notes, Run
from trainkit.comm.callsite import script_line, user_line
from trainkit.monitor.drift import parameters_of
from trainkit.parallel.fsdp import is_sharded


class StaleOptimizer(Check):
    """`fully_shard` replaces the parameters, so an optimizer from before it holds others than the model."""

    what = "the optimizer's parameters"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._optimized: set[int] = set()

    def after_update(self, optimizer: Optimizer) -> None:
        if not self.run.is_early:
            return
        parameters = parameters_of(optimizer)
        self._optimized |= set(map(id, parameters))
        in_models = {id(each): each for model in self.run.models.values() for each in nn.Module.parameters(model)}
        unoptimized = [each for key, each in in_models.items() if key not in self._optimized]
        left_out = [each.shape for each in unoptimized if is_sharded(each) and each.grad is not None]
        unused = [each for each in parameters if id(each) not in in_models and each.grad is None]
        stale = [each for each in unused if each.shape in left_out and not is_sharded(each)]
        if stale and any(each.requires_grad and type(each) is nn.Parameter for each in stale):
            evidence = f"The optimizer holds {len(stale)} parameters that fully_shard has since replaced, so "
            evidence += f"{len(left_out)} of the model's {len(in_models)} get gradients and are never updated."
            self.run.report("the optimizer is older than the sharding", ERROR, evidence, "Build it after fully_shard.")


class Plateau(Check):
    """ReduceLROnPlateau gets each rank's own score. That is compared later, since a script may broadcast the rate."""

    what = "a plateau schedule"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._waiting: tuple[str, float] | None = None

    def plateau(self, score: Any) -> None:
        self.end()
        self._waiting = script_line(), float(score.detach() if isinstance(score, Tensor) else score)

    def collective(self, operation: str, tensors: list[Tensor], caller: FrameType | None) -> None:
        if operation == "broadcast" and script_line(caller) == user_line(caller):  # the script's own, and no library's
            self._waiting = None

    def model_begins(self, model: nn.Module, inputs: object) -> None:
        self.end()

    def end(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            self.run.compare_in_teams([self.what, waiting[0], self.run.reached["update"]], waiting, self.judge)

    def judge(self, notes: Notes) -> None:
        (rank, (site, score)), *others = notes.items()
        for other, (_, theirs) in others:
            if not math.isclose(score, theirs, rel_tol=1e-5) and not math.isnan(score + theirs):
                evidence = f"ReduceLROnPlateau gets {score:.6g} on rank {rank} and {theirs:.6g} on rank {other}, so "
                evidence += "they lower their rates at different times."
                remedy = "Average the score over the ranks with all_reduce, and step the schedule with that."
                self.run.report("a plateau schedule gets a local score", ERROR, evidence, remedy, site)


class OnePath(Check):
    """Several ranks write one file. Machines may each have a folder of that name, so only one machine's count."""

    what = "the checkpoints' paths"

    def save(self, path: str) -> None:
        folder, name = os.path.split(os.path.realpath(path))
        if folder == "/dev" or not os.path.isdir(folder) or self.run.count(self.what) > 200:
            return
        key = f"path/{socket.gethostname()}/{os.stat(folder).st_dev}/{os.stat(folder).st_ino}/{folder}/{name!a}"
        rank, remedy = self.run.store.rank, "Save on rank 0 alone, or put the rank into the file's name."
        moments = (f"{key}/{compat.raw_collectives(dist.group.WORLD)}", key)
        at_once, ever = (int(self.run.store.ask("compare_set", each, "", str(rank))) for each in moments)
        if at_once != rank:
            evidence = f"Ranks {at_once} and {rank} both save to {path}, which can leave it damaged."
            self.run.report("several ranks save to one path", ERROR, evidence, remedy)
        elif ever != rank:  # a collective lies between the two, so they may be taking turns
            evidence = f"Rank {rank} overwrites {path}, which rank {ever} has saved."
            self.run.suspect("several ranks save to one path", NOTE, evidence, remedy)
