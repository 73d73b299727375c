"""Checks of what is often a mistake, and may be meant. They give notes, and never an error."""

import math
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainkit import compat, tree
from trainkit.checks import generators
from trainkit.checks.data import PassCheck
from trainkit.checks.findings import NOTE, counted
from trainkit.checks.passes import Pass
from trainkit.checks.run import Check, Notes, Run
from trainkit.comm.callsite import script_line, user_line
from trainkit.monitor import drift

SEED_BY_RANK = "Once the model is built and the data is split, call torch.manual_seed(seed + rank)."


class SameNoise(Check):
    """From taking a batch to its backward pass, the ranks draw the same numbers, as for dropout or noise."""

    what = "the draws of a step"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._before: generators.States | None = None
        self._drawn: generators.States = {}
        self._site = ""

    def batch(self, current: Pass) -> None:
        self._before = generators.states() if self.run.is_early else None

    def model_begins(self, model: nn.Module, inputs: object) -> None:
        if self.run.is_early and torch.is_grad_enabled():
            self._before, self._site = self._before or generators.states(), script_line()

    def backward(self, loss: Tensor) -> None:
        self._drawn, self._before = generators.drawn_from(self._before or {}), None

    def after_update(self, optimizer: Optimizer) -> None:
        if (number := self.run.count(self.what)) <= 3:
            self.run.compare_in_teams([self.what, number], [self._site, self._drawn], self.judge)

    def judge(self, notes: Notes) -> None:
        (rank, (site, drawn)), (other, (_, theirs)) = list(notes.items())[:2]
        if same := [name for name, state in drawn.items() if theirs.get(name) == state]:
            evidence = f"Ranks {rank} and {other} draw the same random numbers in a step, from the generator of "
            evidence += f"{same[0]}. So their batches get the same dropout or noise."
            self.run.report("the ranks have the same dropout or noise", NOTE, evidence, SEED_BY_RANK, site)


class SameAugmentation(PassCheck):
    """A data set draws the same numbers on several ranks or workers."""

    what = "the draws of a data set"

    def is_ready(self, current: Pass) -> bool:
        return current.batches > len(current.draws)

    def look(self, current: Pass) -> None:
        draws = current.draws.tolist()
        if current.number > 1:
            return
        if not current.is_stream and draws[0] and draws[0] in draws[1:]:
            evidence = f"The {len(draws)} workers draw the same random numbers, so their batches are augmented alike."
            remedy = "Seed the data set's generator with get_worker_info().seed, in worker_init_fn."
            self.run.report("the workers have the same augmentation", NOTE, evidence, remedy, current.site)
        note = [current.site, 0 if current.is_stream else draws[0]]  # a stream may shuffle alike, and then be split
        self.run.compare_in_teams([self.what, current.site], note, self.judge)

    def judge(self, notes: Notes) -> None:
        (rank, (site, drawn)), (other, (_, theirs)) = list(notes.items())[:2]
        if drawn and drawn == theirs:
            evidence = f"The data set draws the same random numbers on ranks {rank} and {other}, so their batches are "
            evidence += "augmented alike."
            self.run.report("the ranks have the same augmentation", NOTE, evidence, SEED_BY_RANK, site)


class PaddedEvaluation(Check):
    what = "an evaluation's samples"

    def pass_ends(self, ended: Pass) -> None:
        if not ended.evaluated or ended.trained:
            return
        self.run.note_a_comparison()
        if ended.splitter and ended.splitter.total_size != (size := len(ended.splitter.dataset)):
            evidence = f"This evaluation takes {ended.splitter.total_size} samples for the {size} of its data set, "
            evidence += f"since a DistributedSampler gives each of {ended.splitter.num_replicas} ranks equally many."
            remedy = "Give each rank range(rank, len(dataset), world_size) as its sampler, and add up sums and counts."
            self.run.report("an evaluation is padded", NOTE, evidence, remedy, ended.site)


class UnjoinedEvaluation(Check):
    """Each rank evaluates a share, and no values pass between the ranks until the training goes on."""

    what = "an evaluation's result"
    needs_collectives = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_joined = False
        self._waiting: tuple[str, int] | None = None  # its line, and its batches

    def batch(self, current: Pass) -> None:
        if current.batches == 1 and self._waiting is None:
            self._is_joined = False

    def collective(self, operation: str, tensors: list[Tensor], caller: FrameType | None) -> None:
        # A library adds up whole numbers for ends of its own, such as a loader's length.
        has_values = any(each.is_floating_point() for each in tensors) or script_line(caller) == user_line(caller)
        self._is_joined |= "gather" in operation or ("reduce" in operation and has_values)

    def pass_ends(self, ended: Pass) -> None:
        if ended.is_split and ended.evaluated and not ended.trained and ended.is_whole:
            self._waiting = ended.site, ended.batches

    def model_begins(self, model: nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled():
            self.end()

    def end(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting and not self._is_joined:
            evidence = f"Each rank evaluates a share of its own, in {counted(waiting[1], 'step')}, "
            evidence += "and nothing joins their results."
            remedy = "Add up the ranks' sums and counts with all_reduce, or gather the predictions."
            self.run.report("an evaluation isn't joined", NOTE, evidence, remedy, waiting[0])


class LocalCount(Check):
    """The ranks' losses are divided by different counts, so their mean isn't the mean over all that is counted."""

    what = "the loss's divisor"

    def backward(self, loss: Tensor) -> None:
        number = self.run.count(self.what)
        if number <= 16 and loss.numel() == 1 and type(loss) is Tensor:
            self.run.compare_in_teams([self.what, number], [script_line(), _divisors(loss.grad_fn)], self.judge)

    def judge(self, notes: Notes) -> None:
        (rank, (site, divisors)), *others = notes.items()
        for other, (_, theirs) in others:
            for (count, weight), (their_count, their_weight) in zip(divisors, theirs):
                if count != their_count and not math.isclose(weight, their_weight, rel_tol=1e-3):
                    evidence = f"The loss is divided by {count:g} on rank {rank} and by {their_count:g} on rank "
                    evidence += f"{other}, so what it counts weighs more on one rank than on the other."
                    remedy = "Divide each rank's sum by the mean of all ranks' counts, as trainkit.Mean does."
                    self.run.report("the loss is divided by a local count", NOTE, evidence, remedy, site)


def _divisors(node: Any, weight: float = 1.0, count: float = 1.0, depth: int = 12) -> list[tuple[float, float]]:
    """Follow a loss back to its sums. Give what each is divided by, and its weight with any other factors."""
    factor, divisor = compat.scaling_of(node) if node is not None else (1.0, 1.0)
    weight, count = weight * factor / (divisor or 1), count * divisor
    before = [each for each, _ in node.next_functions if each is not None] if node is not None else []
    if not (depth and before and all(map(compat.gives_one_number, before))):
        return [(count, weight)]
    return [found for each in before for found in _divisors(each, weight, count, depth - 1)][:32]


class LocalBuffers(Check):
    """A buffer is updated from each rank's own rows, and DDP overwrites it with rank 0's."""

    what = "the buffers"

    def after_update(self, optimizer: Optimizer) -> None:
        if self.run.count(self.what) != 3:
            return
        buffers = {
            f"{prefix}.{name}".removeprefix("module."): buffer
            for model in self.run.models.values()
            if isinstance(model, DistributedDataParallel) and model.broadcast_buffers
            for prefix, layer in model.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if not isinstance(layer, compat.NormBase)
            and name in compat.stored_buffers(layer)
            and buffer.is_floating_point()
        }
        self.run.compare_in_teams(self.what, drift.sums(buffers), self.judge)

    def judge(self, notes: Notes) -> None:
        (rank, sums), (other, theirs) = list(notes.items())[:2]
        for name in (name for name in sums if name in theirs and drift.differ(sums[name], theirs[name])):
            evidence = f'The buffer "{name}" adds up to {sums[name][1]:.5g} on rank {rank} and to '
            evidence += f"{theirs[name][1]:.5g} on rank {other}. DDP overwrites it with rank {rank}'s, so it follows "
            evidence += "that rank's samples alone."
            remedy = "Update it from values that are averaged or gathered over the ranks."
            self.run.report("a buffer follows one rank's samples", NOTE, evidence, remedy)


class SmallBatchNorm(Check):
    what = "BatchNorm's batches"

    def layer(self, layer: nn.Module, inputs: object) -> None:
        is_local = isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)) and layer.training
        if not is_local or not self.run.is_in_a_step or self.run.reached["update"]:
            return
        rows = len(tree.tensors(inputs)[0])
        if rows <= 2:
            evidence = f"BatchNorm takes its statistics from this rank's {rows} of "
            evidence += f"{rows * self.run.store.size} samples."
            remedy = "Convert the model with trainkit.sync_batchnorm or torch's SyncBatchNorm, or freeze those layers."
            self.run.report("BatchNorm sees very few samples", NOTE, evidence, remedy)


class GatheredWithoutGradient(Check):
    what = "all_gather in a loss"
    needs_collectives = True

    def collective(self, operation: str, tensors: list[Tensor], caller: FrameType | None) -> None:
        if operation != "all_gather" or not self.run.is_in_a_step or not torch.is_grad_enabled():
            return
        for tensor in (each for each in tensors if each.grad_fn is not None and each.numel() > 1):
            evidence = f"all_gather passes no gradient back to this tensor of shape {list(tensor.shape)}."
            remedy = "If the loss uses the result, call trainkit.gather or torch.distributed.nn.functional.all_gather."
            self.run.report("a gradient doesn't pass an all_gather", NOTE, evidence, remedy, script_line(caller))
