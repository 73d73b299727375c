"""`mode=verify`: a few float64 steps on the job's ranks, and again in one process. `verdict.py` compares them."""

import contextlib
import copy
import dataclasses
import itertools
import logging

import numpy as np
import torch

from trainkit import tree
from trainkit.comm import world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import on_main
from trainkit.comm.objects import all_gather_object, broadcast
from trainkit.data import seeds, sketch
from trainkit.data.batches import SAME_STREAM
from trainkit.data.fetch import SAMPLE, AnyDataset, MapFetcher, Minibatch, Request, Share, unwrap
from trainkit.data.sampler import share_of
from trainkit.data.workers import Whereabouts
from trainkit.errors import InputError
from trainkit.modes import probes
from trainkit.modes.verdict import FAILED, INCONCLUSIVE, Record, StepRecord, verdict
from trainkit.nn.replicas import compare_replicas
from trainkit.train.checks import CHANGED_IN_SCORE, rate_problem
from trainkit.train.evaluation import predictions
from trainkit.train.fsdp import whole
from trainkit.train.job import Job
from trainkit.train.optim import OptimizerFactory
from trainkit.train.pacing import SchedulerFactory
from trainkit.train.phases import Phases
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.train.samples import data_problem
from trainkit.train.step import Step
from trainkit.tree import Tree

log = logging.getLogger("trainkit")
STEPS = 3
MAX_MINIBATCHES = 2


def run_verify(job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> int:
    """Returns the exit code."""
    job.settings = dataclasses.replace(
        job.settings, precision="fp64", compile=False, accumulate=job.settings.first_minibatches
    )
    with job.running():
        if job.group.size == 1:
            log.info("INCONCLUSIVE: one rank has nothing to be compared with. Run the same arguments on two:")
            log.info("  torchrun --nproc-per-node=2 -m trainkit.run mode=verify ...")
            return INCONCLUSIVE
        weights = job.read_weights()
        trial = Trial(job, optimizer, scheduler)
        job.open_reports()
        if trial.data_problem:
            log.info(f"FAILED: {trial.data_problem}")
            return FAILED
        recipe_state = copy.deepcopy(job.recipe.state_dict())
        log.info(
            f"Comparing {STEPS} steps in float64, with batches of {trial.batch_size} in unequal shares, "
            "some of them empty."
        )
        replica = job.build_replica(weights)
        replica.distribute()
        start = replica.state_dict()
        many = trial.run(replica)

        def compare() -> int:
            if recipe_state:
                job.recipe.load_state_dict(recipe_state)
            with world.alone():
                reference = job.build_replica(None)
                reference.load_state_dict(start)
                reference.distribute(wrap=False)
                one = trial.run(reference)
            return verdict(many, one, reference.model, job.group.size)

        return on_main(job.group, "the one-process run", compare)


class Trial:
    """The steps and the prediction that both runs make."""

    def __init__(self, job: Job, optimizer: OptimizerFactory, scheduler: SchedulerFactory) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.batch_size = 2 * job.group.size + 3
        self.minibatches = min(job.settings.first_minibatches, MAX_MINIBATCHES)
        self.most_samples = STEPS * MAX_MINIBATCHES * self.batch_size
        train, validation = job.data.training_set(), job.data.read("val", required=False)
        name, val = next(iter(validation.items()), (None, None))  # of several, the first
        self.val_name = name or "val"
        self.data_problem = ""
        self.train = self._indexable(job, train, "train")
        job.recipe.run_split = self.val_name
        self.val = self.train if val is None else self._indexable(job, val, "val")

    def _indexable(self, job: Job, dataset: AnyDataset, split: str) -> AnyDataset:
        """It also notes whether the ranks' data differ, as a training run would."""
        batches = job.data.batches(dataset, split, training=split == "train")
        problem = data_problem(job.group, batches, split)
        if batches.is_stream:
            seeds.seed_alike(job.device, job.settings.seed, "stream")
            dataset = list(itertools.islice(dataset, self.most_samples))
            if not batches.is_sharded and len(set(all_gather_object(sketch.digest(dataset)))) > 1:
                problem = f"the ranks read different items from the {split} stream.\n{SAME_STREAM}"
            dataset = broadcast(dataset)
        self.data_problem = self.data_problem or problem
        return dataset

    def run(self, replica: Replica) -> Record:
        """The record is whole on rank 0."""
        record = Record()
        dropout = probes.NoDropout()
        dropout.clear(replica.model)
        replica.warn_of_layers_left_in_eval_mode()
        replica.parallel.prepare_to_train(survives_oom=False)
        replica.recipe.run_split = "train"
        phases = Phases(replica, self.optimizer, self.scheduler, STEPS)
        with contextlib.closing(replica):
            self._train(Step(replica, phases), dropout, record)
        replica.recipe.global_step = 0
        replica.recipe.run_split = self.val_name
        record.parameters = whole(replica.group, dict(replica.model.named_parameters()))
        record.buffers = whole(replica.group, dict(replica.model.named_buffers()))
        if defines(replica.recipe, "predict"):
            predicted = self._predict(replica, dropout, record)
            if defines(replica.recipe, "score") and replica.group.size > 1:
                on_main(replica.group, "Recipe.score", lambda: _try_to_score(replica, predicted))
                _compare_ranks(replica, record, rate_problem(all_gather_object(phases.rates())), CHANGED_IN_SCORE)
        record.had_dropout = dropout.found
        return record

    def _train(self, step: Step, dropout: probes.NoDropout, record: Record) -> None:
        replica = step.replica
        order = itertools.cycle(np.random.RandomState(0).permutation(len(self.train))[: self.most_samples].tolist())
        watched = probes.Watched(self.train)
        has_drawn = False
        for number in range(1, STEPS + 1):
            batches = [list(itertools.islice(order, self.batch_size)) for _ in range(self.minibatches)]
            minibatches = _fetch(watched, replica, batches, number)
            step.seed(number)
            before = probes.random_state(replica.device)
            with dropout, probes.layer_summaries(replica.model) as layers:
                outcome = step.attempt(number, minibatches)
            if outcome.not_finite:
                raise InputError(f"{outcome.not_finite}\n{outcome.remedy}")
            has_drawn |= probes.random_state(replica.device) != before
            gradients = {name: parameter.grad for name, parameter in replica.model.named_parameters()}
            record.steps.append(StepRecord(all_gather_object(layers), outcome.losses, whole(replica.group, gradients)))
            step.commit(number)
            _compare_ranks(replica, record, rate_problem(outcome.rates))
        record.readings = set().union(*all_gather_object(watched.readings))
        record.has_drawn = any(all_gather_object(has_drawn))

    def _predict(self, replica: Replica, dropout: probes.NoDropout, record: Record) -> Tree:
        batch = [position % len(self.val) for position in range(self.batch_size)]
        with replica.evaluating(), dropout, probes.layer_summaries(replica.model) as layers:
            (minibatch,) = _fetch(self.val, replica, [batch], step=1)
            joined = predictions(replica, minibatch)
        record.prediction_layers = all_gather_object(layers)
        record.predictions = {tree.name_path(path, "prediction"): leaf for path, leaf in tree.leaves(joined)}
        return joined


def _try_to_score(replica: Replica, predicted: Tree) -> None:
    """Only what it does to the model matters here. It may well need more than these few predictions."""
    with contextlib.suppress(Exception), torch.no_grad():
        replica.recipe.score(copy.deepcopy(predicted))


def _compare_ranks(replica: Replica, record: Record, rates_differ: str, other_cause: str = "") -> None:
    """Note the first way in which the ranks differ from each other, which says more than how they differ from one."""
    parameter, buffer = compare_replicas(replica.group, Call("comparing the replicas"), replica.model)
    if record.ranks_part:
        return
    if parameter:
        cause = parameter.likely_cause if parameter.has_max_norm else other_cause or parameter.likely_cause
        record.ranks_part = f"The ranks' weights part: {parameter} {rates_differ or cause}"
    elif rates_differ:
        record.ranks_part = rates_differ
    elif buffer and not record.buffers_part:
        record.buffers_part = f"They part in {buffer.as_buffer}"


def _fetch(dataset: AnyDataset, replica: Replica, batches: list[list[int]], step: int) -> list[Minibatch]:
    shares = [_share(batch, step, replica.group.rank, replica.group.size) for batch in batches]
    fetcher = MapFetcher(dataset, replica.recipe.collate, replica.settings.seed, Whereabouts(0, SAMPLE))
    return unwrap(fetcher[Request(0, shares)])


def _share(batch: list[int], step: int, rank: int, ranks: int) -> Share:
    """Rank 0 has the most; then the last rank has none; then rank 0. Local BatchNorm needs two samples a share."""
    if ranks == 1:
        return _plain_share(batch)
    if step == 1:
        start, end = (0, 5) if rank == 0 else (3 + 2 * rank, 5 + 2 * rank)
        return _plain_share(batch[start:end])
    working = list(range(ranks))
    working.remove(ranks - 1 if step == 2 else 0)
    if rank not in working:
        return _plain_share(batch[:2], is_filler=True)
    return _plain_share(batch[share_of(len(batch), working.index(rank), len(working))])


def _plain_share(positions: list[int], is_filler: bool = False) -> Share:
    return Share(positions, positions, is_filler)
