"""`Dealer`: chooses the samples of the check's batches, and cuts them in the ways that the run will."""

import contextlib
import itertools
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainkit import fingerprint
from trainkit.collectives.objects import all_gather_over
from trainkit.data.batches import Batches
from trainkit.data.checks import coming_positions, read_apart
from trainkit.data.oddities import oddity_of, pickled
from trainkit.data.sampler import cut, global_batches
from trainkit.train.replica import Replica
from trainkit.train.verify.evidence import BATCHES
from trainkit.train.verify.probe import CantTell, Cut, Samples

SAMPLES = 8  # in a batch, unless that leaves fewer than two for each local batch
MOST_REAL_RANKS = 8  # for more, two virtual ranks stand in, since one rank couldn't run all their samples


class Plan(NamedTuple):
    ranks: int
    microbatches: int
    share: int  # the samples of a local batch
    on_real_ranks: bool
    in_full_precision: bool


class Dealer:
    def __init__(self, replica: Replica, batches: Batches, of_a_stream: Sequence[bytes], odd: Sequence[bytes]) -> None:
        """Read the samples, on all ranks. `odd` are those of a local batch whose collate has shown a new oddity."""
        self.replica = replica
        self.batches = batches
        self.ranks = batches.turns.size
        group = replica.group
        if batches.is_stream:
            own = list(of_a_stream) if batches.is_sharded or group.is_main else []
        else:
            positions = coming_positions(batches, BATCHES * SAMPLES)[group.rank :: group.size]
            own = list(filter(None, read_apart(batches, positions, pickled)))
        pools, odds = zip(*all_gather_over(group, (own if group.rank < BATCHES * SAMPLES else [], list(odd))))
        self._pool: Samples = list(itertools.chain(*pools))
        self._odd: Samples = next(filter(None, odds), [])
        if not self._pool:
            raise CantTell("its samples can't be read or pickled.")

        self._sizes = [batches.sampler.batch_size]  # of the run's first and last global batch
        if not batches.is_stream:
            ends = [step for step in (0, (batches.steps_in(0) or 1) - 1) if step < (replica.settings.steps or math.inf)]
            self._sizes = [len(next(global_batches(batches.sampler, 0, step))) for step in ends]

    def plans(self) -> list[Plan]:
        """List what to try: in full precision, then in the run's, and last with two samples, to save memory."""
        if self._sizes[0] < 2:
            return []
        on_real_ranks = self.replica.virtual is None and self.ranks <= MOST_REAL_RANKS
        ranks = self.ranks if on_real_ranks else min(self.ranks, 2)
        microbatches = min(self.batches.parts, 2)
        of_the_run = math.ceil(self._sizes[0] / self.ranks / self.batches.parts)
        share = min(max(2, SAMPLES // (ranks * microbatches)), of_the_run)
        first = Plan(ranks, microbatches, share, on_real_ranks, in_full_precision=True)
        least = Plan(min(ranks, 2), 1 if ranks > 1 else 2, 1, on_real_ranks and ranks <= 2, in_full_precision=False)
        return [first, first._replace(in_full_precision=False), least]

    def cuts(self, plan: Plan) -> Iterator[Cut]:
        """Deal each batch into local batches: equal ones, and in the later half unequal ones if the run has any."""
        batches, pieces = self.batches, plan.ranks * plan.microbatches
        is_unequal = any(size % (self.ranks * batches.parts) for size in self._sizes)
        is_unequal |= batches.sampler.cost is not None and plan.share > 1
        odd = next(filter(self._is_odd, cut(self._odd, math.ceil(len(self._odd) / plan.share))), [])
        known = [fingerprint.digest(pickle.loads(sample)) for sample in odd]
        pool = [each for each in self._pool if not odd or fingerprint.digest(pickle.loads(each)) not in known]
        pool = pool or self._pool
        count = pieces * plan.share
        usable = max(count, len(pool) // count * count)  # so that no batch has a sample twice, if avoidable
        orders = (np.random.default_rng(seed).permutation(len(pool)) for seed in itertools.count())
        samples = (pool[place] for order in orders for place in order[:usable])
        for number in range(BATCHES):
            local_batches = cut(list(itertools.islice(samples, count)), pieces)
            if is_unequal and number >= BATCHES // 2:
                del local_batches[-1][plan.share // 2 :]
            local_batches[0][: len(odd)] = odd
            yield cut(local_batches, plan.microbatches)

    def _is_odd(self, samples: Samples) -> bool:
        loaded = [pickle.loads(sample) for sample in samples]
        with contextlib.suppress(Exception):
            return bool(oddity_of(self.replica.recipe.collate(loaded), loaded))
        return False
