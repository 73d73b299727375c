"""`train.verify`: stops a run whose loss depends on how the batch is cut, before the first update that it would spoil.

The ranks of such a run agree with each other, so no other check notices. This one runs a few samples whole and cut
(probe.py), and compares the gradients (evidence.py). `mode=verify` is its long form.
"""

import contextlib
import inspect
import itertools
import logging
import math
import os
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.nn.parallel import DistributedDataParallel

from trainkit import device as devices
from trainkit import compat, world
from trainkit.collectives.objects import all_gather_over
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.comm.handshake import Abandoned, abandon, all_gather_values
from trainkit.comm.notices import warn_once
from trainkit.data import rng
from trainkit.data.batches import Batches
from trainkit.data.checks import coming_positions, read_apart
from trainkit.data.fetch import ODDITIES, Microbatch, oddity_of, pickled
from trainkit.data.sampler import cut, global_batches
from trainkit.metrics.reporter import NoWriter
from trainkit.optim.phases import Phases
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.train.verify.evidence import BATCHES, Evidence, Gap
from trainkit.train.verify.probe import Cut, Measurement, Probe, Samples
from trainkit.train.verify.snapshot import Snapshot

log = logging.getLogger("trainkit")
SAMPLES = 8  # in a batch of the check, unless that leaves fewer than two for each local batch
MOST_REAL_RANKS = 8  # for more, two virtual ranks stand in, since one rank couldn't run all their samples
CUTS = ("ranks", "microbatches")
_CALL = Call("train.verify")


class CantTell(Exception):
    """Raised on every rank, with the reason."""


class CutCheck:
    """Every rank must call its methods alike."""

    def __init__(self, replica: Replica, phases: Phases, batches: Batches) -> None:
        self.replica = replica
        self.phases = phases
        self.batches = batches
        self.group = replica.group
        self.ranks = batches.turns.size
        self._first_samples: Sequence[bytes] = ()
        # Each way of cutting, and each way in which a collate may change the number of rows, is checked once in a run.
        self.checked = set() if defines(replica.recipe, "collate") else set(ODDITIES)

    def state_dict(self) -> dict[str, list[str]]:
        return {"verified": sorted(self.checked)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.checked |= set(saved["verified"])

    def is_due(self, local_batches: list[Microbatch]) -> bool:
        """Tell whether this step's batch brings something that hasn't been checked."""
        cuts = {name for name, parts in zip(CUTS, (self.ranks, self.batches.parts)) if parts > 1}
        if not (cuts and self.replica.settings.verify):
            return False
        if local_batches and local_batches[0].first_samples:
            self._first_samples = local_batches[0].first_samples
        self._news = cuts - self.checked
        if not self._news and not self.checked.issuperset(ODDITIES):
            own = {local.oddity for local in local_batches if local.samples}
            self._news = set().union(*all_gather_values(self.group, _CALL, own)) - self.checked - {""}
        return bool(self._news)

    def run(self, number: int, local_batches: list[Microbatch]) -> str:
        """Make the check before step `number`, and give the reason to stop, if there is one."""
        problem = ""
        try:
            with self._leaving_no_trace():
                problem = self._problem(number, local_batches)
        except CantTell as reason:
            log.info(f"train.verify can't tell whether the loss depends on how the batch is cut: {reason}")
        if problem and self.replica.settings.strict:
            return f"{problem}\ntrain.strict=false makes this a warning."
        if problem:
            warn_once(problem)
            self.checked.update(CUTS, ODDITIES)
        self.checked |= self._news
        return ""

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        recipe = self.replica.recipe
        with contextlib.ExitStack() as undo:
            for ddp in self.replica.parallel.wrapped.modules():  # its hooks see every backward pass
                if isinstance(ddp, DistributedDataParallel) and ddp.static_graph:
                    raise CantTell("a DDP with static_graph would learn from its passes.")
                if isinstance(ddp, DistributedDataParallel) and ddp.find_unused_parameters:
                    undo.callback(compat.reset_reducer, ddp)
            undo.callback(setattr, context, "step", context.step)
            undo.enter_context(rng.borrowed(self.replica.device))
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(max(logging.INFO, logging.root.manager.disable))
            for name, value in {"run_mode": "verify", "writer": NoWriter()}.items():
                undo.callback(setattr, recipe, name, getattr(recipe, name))
                setattr(recipe, name, value)
            with self._together():
                self._snapshot = Snapshot([recipe, self.replica.model], leave_out=[self.batches.dataset])
                if self._snapshot.has_an_iterator:
                    raise CantTell("the recipe or its model holds an iterator, which couldn't be put back.")
            undo.callback(delattr, self, "_snapshot")
            with self._snapshot.restoring():
                yield

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Turn an exception on any rank into `CantTell` on all. If it is a fault, the run's own steps will meet it."""
        parallel = self.replica.parallel
        try:
            try:
                yield
                all_gather_values(self.group, _CALL, None)
                return
            except Exception as error:
                if self.group.owes_tensors or not parallel.can_stop_a_pass:
                    raise
                world.note_error(error)  # in case the others wait in a collective of torch's
                words = str(error).strip().partition("\n")[0]
                reason = words if isinstance(error, CantTell) else f"it met {type(error).__name__}: {words}"
            abandon(self.group, reason)
        except Abandoned as abandoned:
            reason = min(abandoned.reasons.items())[1]
        world.note_error(None)
        parallel.forget_pass()
        devices.free_memory(self.replica.device)
        raise CantTell(reason)

    def _problem(self, number: int, local_batches: list[Microbatch]) -> str:
        """Try in full precision, then in the run's, and last with two samples, in case memory has run out."""
        self._size, self._is_unequal = self._batch_sizes()
        if self._size < 2:
            return ""
        self._pool, self._odd = self._samples(local_batches)
        on_real_ranks = self.replica.virtual is None and self.ranks <= MOST_REAL_RANKS
        ranks = self.ranks if on_real_ranks else min(self.ranks, 2)
        microbatches = min(self.batches.parts, 2)
        share = min(max(2, SAMPLES // (ranks * microbatches)), math.ceil(self._size / self.ranks / self.batches.parts))
        attempts = [(True, ranks, microbatches, share), (False, ranks, microbatches, share)]
        attempts.append((False, min(ranks, 2), 1 if ranks > 1 else 2, 1))
        failures = []
        for in_full_precision, ranks, microbatches, share in attempts:
            probe = Probe(self.replica, self.phases, number, in_full_precision)
            try:
                evidence = self._weigh(probe, on_real_ranks and ranks == self.ranks, ranks, microbatches, share)
            except CantTell as failure:
                failures.append(str(failure))
                continue
            if evidence.doubt:
                raise CantTell(evidence.doubt)
            return evidence.accusation(_name_of(self.replica.recipe))
        raise CantTell(failures[0])

    def _batch_sizes(self) -> tuple[int, bool]:
        """Give the size of the run's global batches, and whether any of them is cut into unequal local batches."""
        batches, steps = self.batches, self.replica.settings.steps or math.inf
        sizes = [batches.sampler.batch_size]
        if not batches.is_stream:
            last = (batches.steps_in(0) or 1) - 1
            sizes = [len(next(global_batches(batches.sampler, 0, step))) for step in (0, last) if step < steps]
        return sizes[0], batches.sampler.cost is not None or any(size % (self.ranks * batches.parts) for size in sizes)

    def _samples(self, local_batches: list[Microbatch]) -> tuple[Samples, Samples]:
        """Give samples to draw from, and those of a local batch whose collate has done something new."""
        if self.batches.is_stream:
            pool = self._first_samples if self.batches.is_sharded or self.group.is_main else []
        else:
            positions = coming_positions(self.batches, BATCHES * SAMPLES)[self.group.rank :: self.group.size]
            pool = list(filter(None, read_apart(self.batches, positions, pickled)))
        odd = next((local.samples for local in local_batches if local.samples and local.oddity in self._news), [])
        pools, odds = zip(*all_gather_over(self.group, (pool if self.group.rank < BATCHES * SAMPLES else [], odd)))
        if not any(pools):
            raise CantTell("its samples can't be read or pickled.")
        return list(itertools.chain(*pools)), next(filter(None, odds), [])

    def _weigh(self, probe: Probe, on_real_ranks: bool, ranks: int, microbatches: int, share: int) -> Evidence:
        def measure(cut: Cut, on_real_ranks: bool = False, perturbs: bool = False) -> Measurement:
            try:
                with self._together():
                    return probe.measure(cut, on_real_ranks, perturbs)
            finally:
                self.replica.parallel.end_inference()
                self._snapshot.restore()

        def measure_whole(samples: Samples, perturbs: bool = False) -> Measurement:
            return measure([[samples] * (self.group.size if on_every_rank else 1)], on_every_rank, perturbs)

        evidence = Evidence(ranks * microbatches)
        may_hold_the_size, on_every_rank = self._may_hold_the_size(), False
        oddities = set(ODDITIES)
        for pieces in self._batches(ranks * microbatches, share):
            samples = list(itertools.chain(*pieces))
            whole, parts = measure_whole(samples), measure(cut(pieces, microbatches), on_real_ranks)
            if may_hold_the_size and Gap.between(parts, whole).matters:
                # A loss that has stored the world size is wrong in a world of one, but right on copies of the batch.
                may_hold_the_size, on_every_rank = False, True
                copied = measure_whole(samples)
                on_every_rank = Gap.between(copied, whole).loss > 1e-3 and not Gap.between(parts, copied).matters
                whole = copied if on_every_rank else whole
            shuffled = samples[1::2] + samples[2::2] + samples[:1]
            noisy = measure_whole(shuffled, perturbs=True) if Gap.between(parts, whole).matters else None
            evidence.enter(whole, parts, noisy, len(samples))
            oddities &= {self._oddity_of(samples)} if whole.has_plain_loss else oddities
            if evidence.is_complete:
                break
        if not evidence.accusations:
            self._news |= oddities
        return evidence

    def _batches(self, pieces: int, share: int) -> Iterator[list[Samples]]:
        """Deal each batch into local batches: equal ones, and then unequal ones if the run has any."""
        count = pieces * share
        whole_batches = max(count, len(self._pool) // count * count)  # so that none has a sample twice, if avoidable
        orders = (np.random.default_rng(seed).permutation(len(self._pool)) for seed in itertools.count())
        samples = (self._pool[place] for order in orders for place in order[:whole_batches])
        runs = cut(self._odd, math.ceil(len(self._odd) / share))
        odd = next((run for run in runs if self._oddity_of(run) in self._news), [])
        for number in range(BATCHES):
            local_batches = cut(list(itertools.islice(samples, count)), pieces)
            if self._is_unequal and number >= BATCHES // 2:
                del local_batches[-1][share // 2 :]
            local_batches[0][: len(odd)] = odd
            yield local_batches

    def _oddity_of(self, samples: Samples) -> str:
        loaded = [pickle.loads(sample) for sample in samples]
        with contextlib.suppress(Exception):
            return oddity_of(self.replica.recipe.collate(loaded), loaded)
        return ""

    def _may_hold_the_size(self) -> bool:
        """Tell whether the recipe, its module or one of the model's own classes has the world size among its values."""
        recipe = self.replica.recipe
        layers = [each for each in self.replica.model.modules() if not type(each).__module__.startswith("torch.")]
        owners = [recipe, sys.modules.get(type(recipe).__module__, recipe), *layers]
        owners += [value for value in vars(recipe).values() if hasattr(value, "__dict__")]
        holds = any(type(value) is int and value == self.group.size for each in owners for value in vars(each).values())
        return self.group.size > 1 and any(all_gather_values(self.group, _CALL, holds))


def _name_of(recipe: Any) -> str:
    code = getattr(inspect.unwrap(recipe.loss), "__code__", None)
    line = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code else ""
    return f"{type(recipe).__name__}.loss{line}"
