"""The few steps and the one prediction that `mode=verify` makes twice: on all ranks, and in one process.

Its local batches are unequal, and some are empty, since that is where a wrong loss shows. It records all that
verdict.py compares.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from trainkit import compat, fingerprint, tree
from trainkit.collectives.objects import all_gather_over, broadcast_over
from trainkit.comm.calls import Call
from trainkit.comm.handshake import on_main
from trainkit.data import rng
from trainkit.data.checks import data_problem
from trainkit.data.fetch import SAMPLE, AnyDataset, LocalBatch, MapFetcher, Microbatch, Request, unwrap
from trainkit.data.sampler import split_slice
from trainkit.data.uneven_inputs import SAME_STREAM
from trainkit.data.workers import WorkerStatus
from trainkit.errors import InputError
from trainkit.metrics.accumulator import Accumulator
from trainkit.modes import probes
from trainkit.modes.verdict import Record, StepRecord
from trainkit.optim.lr_scheduler import SchedulerFactory
from trainkit.optim.optimizer import OptimizerFactory
from trainkit.parallel.fsdp import whole
from trainkit.parallel.replica_check import compare_replicas
from trainkit.train.checks import CHANGED_IN_SCORE, rate_problem
from trainkit.train.evaluate import predictions
from trainkit.train.job import Job
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.train.step.step import Step
from trainkit.train.verify.overrides import Float64, NoDropout
from trainkit.tree import Tree

STEPS = 3
MAX_MICROBATCHES = 2


class ShortRun:
    """The steps and the prediction that both runs make."""

    def __init__(self, job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.settings = job.settings
        self.widens_all = False  # whether the recipe's own casts to float32 are overridden
        self.microbatches = min(job.settings.first_microbatches, MAX_MICROBATCHES)
        self.cut_for(job.settings.virtual_ranks or job.group.size)
        self.most_samples = STEPS * MAX_MICROBATCHES * self.batch_size
        train, validation = job.data.training_set(), job.data.read("val", required=False)
        name, val = next(iter(validation.items()), (None, None))  # of several, the first
        self.val_name = name or "val"
        self.data_problem = ""
        self.train = self._indexable(job, train, "train")
        job.recipe.run_split = self.val_name
        self.val = self.train if val is None else self._indexable(job, val, "val")

    def cut_for(self, ranks: int) -> None:
        smallest_microbatch = self.settings.batch_size // self.settings.first_microbatches
        self.has_fillers = not self.settings.drop_last or smallest_microbatch < ranks  # as training has
        self.batch_size = 2 * ranks + (3 if self.has_fillers else 2)  # drop_last may be there for Mixup's even batches

    def _indexable(self, job: Job, dataset: AnyDataset, split: str) -> AnyDataset:
        """Give the data set, or a stream's first items as a list. Note if the ranks' data differ, as training would."""
        batches = job.data.batches(dataset, split, training=split == "train")
        problem = data_problem(job.group, batches, split)
        if batches.is_stream:
            rng.seed_alike(job.device, job.settings.seed, "stream")
            dataset = list(itertools.islice(dataset, self.most_samples))
            if not batches.is_sharded and len(set(all_gather_over(job.group, fingerprint.sampled_digest(dataset)))) > 1:
                problem = f"the ranks read different items from the {split} stream.\n{SAME_STREAM}"
            dataset = broadcast_over(job.group, dataset)
        self.data_problem = self.data_problem or problem
        return dataset

    def make(self, replica: Replica, finds_the_draw: bool = False) -> Record:
        """Train and predict with the replica, and give the record, which is whole on rank 0."""
        record = Record()
        dropout = NoDropout()
        if not replica.settings.virtual_ranks:
            dropout.clear(replica.model)
        replica.warn_of_layers_left_in_eval_mode()
        replica.recipe.run_split = "train"
        phases = replica.build_phases(self.optimizer, self.scheduler, STEPS)
        with contextlib.closing(replica):
            step = Step(replica, phases)
            for whole_batch in step.whole_batches.values():  # one process stands for real ranks, which never correct
                whole_batch.may_correct = replica.group.size > 1
            self._train(step, dropout, record, finds_the_draw)
        replica.recipe.global_step = 0
        replica.recipe.run_split = self.val_name
        record.parameters = whole(replica.group, dict(replica.model.named_parameters()))
        record.buffers = whole(replica.group, dict(replica.model.named_buffers()))
        if defines(replica.recipe, "predict"):
            predicted = self._predict(replica, dropout, record)
            if defines(replica.recipe, "score") and replica.group.size > 1:
                on_main(replica.group, "Recipe.score", lambda: _try_to_score(replica, predicted))
                _compare_ranks(
                    replica, record, rate_problem(all_gather_over(replica.group, phases.rates())), CHANGED_IN_SCORE
                )
        record.had_dropout = dropout.found
        return record

    def _train(self, step: Step, dropout: NoDropout, record: Record, finds_the_draw: bool) -> None:
        replica = step.replica
        order = itertools.cycle(np.random.RandomState(0).permutation(len(self.train))[: self.most_samples].tolist())
        watched = probes.Watched(self.train)
        has_drawn = False
        first_draw = probes.FirstDraw()
        layers: probes.Summaries = {}
        gradients: dict[str, Tree] = {}

        @contextlib.contextmanager
        def probing_the_passes() -> Iterator[None]:
            nonlocal has_drawn
            before = rng.Generators(replica.device)
            watching = first_draw.watching(before) if finds_the_draw else contextlib.nullcontext()
            with _probing(replica, dropout, self.widens_all) as found, watching:
                yield
            has_drawn |= not replica.settings.virtual_ranks and replica.has_drawn()
            layers.update({side: summary + layers.get(side, 0) for side, summary in found.items()})
            gradients.update(whole(replica.group, {name: each.grad for name, each in replica.model.named_parameters()}))

        step.guard = probing_the_passes
        for number in range(1, STEPS + 1):
            batches = [list(itertools.islice(order, self.batch_size)) for _ in range(self.microbatches)]
            if replica.group.size == 1 and not _sees_microbatches(replica):
                batches = [[position for batch in batches for position in batch]]
            layers.clear()
            result = step.run(number, _fetch(watched, replica, batches, number if self.has_fillers else 1))
            if result.not_finite:
                raise InputError(f"{result.not_finite}\n{result.remedy}")
            record.steps.append(StepRecord(all_gather_over(replica.group, layers), result.losses, dict(gradients)))
            _compare_ranks(replica, record, rate_problem(result.rates))
        record.readings = set().union(*all_gather_over(replica.group, watched.readings))
        record.first_draw = first_draw.line
        record.has_drawn = any(all_gather_over(replica.group, has_drawn))

    def _predict(self, replica: Replica, dropout: NoDropout, record: Record) -> Tree:
        batch = [position % len(self.val) for position in range(self.batch_size)]
        local_batches = _fetch(self.val, replica, [batch], step=1)
        with replica.evaluating(), _probing(replica, dropout, self.widens_all) as layers:
            replica.seed_alike("evaluation")
            joined = predictions(replica, local_batches, Accumulator())
        record.prediction_layers = all_gather_over(replica.group, layers)
        record.predictions = {tree.name_path(path, "prediction"): leaf for path, leaf in tree.leaves(joined)}
        return joined


@contextlib.contextmanager
def _probing(replica: Replica, dropout: NoDropout, widens_all: bool) -> Iterator[probes.Summaries]:
    """Compute in float64, without dropout, and give the layers' summaries.

    Virtual ranks keep their dropout and get no summaries, since replay would count a layer's values several times.
    """
    with Float64(throughout=widens_all):
        if replica.settings.virtual_ranks:
            yield {}
            return
        with dropout, probes.layer_summaries(replica.model) as layers:
            yield layers


def _sees_microbatches(replica: Replica) -> bool:
    """Tell whether the run is meant to depend on them: by BatchNorm's statistics, or by virtual ranks' draws."""
    norms = [layer for layer in replica.model.modules() if isinstance(layer, compat.BatchNorm)]
    return bool(replica.settings.virtual_ranks) or any(each.training or each.running_mean is None for each in norms)


def _try_to_score(replica: Replica, predicted: Tree) -> None:
    """Call `Recipe.score` to see what it does to the model. It may well fail with so few predictions."""
    with contextlib.suppress(Exception), torch.no_grad():
        replica.recipe.score(copy.deepcopy(predicted))


def _compare_ranks(replica: Replica, record: Record, rates_differ: str, other_cause: str = "") -> None:
    """Note the first way in which the ranks differ from each other, which says more than how they differ from one."""
    parameter, buffer = compare_replicas(replica.group, Call("comparing the replicas"), replica.model)
    if record.rank_mismatch:
        return
    if parameter:
        cause = parameter.likely_cause if parameter.has_max_norm else other_cause or parameter.likely_cause
        record.rank_mismatch = f"The ranks' weights part: {parameter} {rates_differ or cause}"
    elif rates_differ:
        record.rank_mismatch = rates_differ
    elif buffer and not record.buffer_mismatch:
        record.buffer_mismatch = f"They part in {buffer.as_buffer}"


def _fetch(dataset: AnyDataset, replica: Replica, batches: list[list[int]], step: int) -> list[Microbatch]:
    size, ranks = replica.virtual.turns if replica.virtual else (replica.group.size, [replica.group.rank])
    local_batches = [_local_batch(batch, step, rank, size) for batch in batches for rank in ranks]
    fetcher = MapFetcher(dataset, replica.recipe.collate, replica.settings.seed, WorkerStatus(0, SAMPLE))
    return unwrap(fetcher[Request(0, local_batches)])


def _local_batch(batch: list[int], step: int, rank: int | None, ranks: int) -> LocalBatch:
    """Give this rank's share. In step 1 rank 0 has the most, in step 2 the last rank has none, and then rank 0.

    No share is of one sample, since local BatchNorm needs two.
    """
    if rank is None:
        return _of_positions(batch[:2], is_filler=True)
    if ranks == 1:
        return _of_positions(batch)
    if step == 1:
        end = len(batch) - 2 * (ranks - 1 - rank)
        return _of_positions(batch[:end] if rank == 0 else batch[end - 2 : end])
    working = list(range(ranks))
    working.remove(ranks - 1 if step == 2 else 0)
    if rank not in working:
        return _of_positions(batch[:2], is_filler=True)
    return _of_positions(batch[split_slice(len(batch), working.index(rank), len(working))])


def _of_positions(positions: list[int], is_filler: bool = False) -> LocalBatch:
    return LocalBatch(positions, positions, is_filler)
