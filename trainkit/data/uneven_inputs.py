"""Keeps the ranks in step where their data could end or fail on some of them alone.

A rank that has run out of samples would leave the others waiting in their next collective. So after reading each step,
the ranks tell each other what they have. One with nothing borrows a filler, and streams that should be equal are
compared.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from trainkit.collectives.objects import broadcast_over
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.data.collate import Collate
from trainkit.data.fetch import Microbatch
from trainkit.data.skips import BadSample
from trainkit.errors import InputError, rank_table

SAME_STREAM = (
    "If it shards itself by rank, declare that: Loader(..., sharded=True), or `sharded = True` on a recipe's data set. "
    "Otherwise seed its shuffling and augmentation alike on all ranks, and sort any listing of files."
)
Steps = Iterator[list[Microbatch]]


def refuse(problem: str) -> None:
    raise InputError(problem)


def compared(
    get_group: Callable[[], Group], call: Call, steps: Steps, start: int, on_difference: Callable[[str], None]
) -> Steps:
    """Yield the steps from `start` of a stream that each rank reads whole, and check that all find the same items."""
    for number in itertools.count(start + 1):
        microbatches = next(steps, [])
        own = f"items with the hash {microbatches[0].digest}" if microbatches else "no more items"
        seen = all_gather_values(get_group(), call, (own, [microbatch.digest for microbatch in microbatches]))
        if any(each != seen[0] for each in seen):
            table = rank_table({rank: words for rank, (words, _) in zip(get_group().members, seen)})
            problem = f"the ranks read different items from the stream: in batch {number},\n{table}\n{SAME_STREAM}"
            if len({len(digests) for _, digests in seen}) > 1:  # they can't go on together
                refuse(problem)
            on_difference(problem)
        if not microbatches:
            return
        yield microbatches


def evened_out(get_group: Callable[[], Group], call: Call, steps: Steps, collate: Collate) -> Steps:
    """Yield the steps of shards that end at different times. A rank that has run out borrows fillers until all have."""
    while True:
        microbatches: list[Microbatch] = next(steps, [])
        sizes = all_gather_values(get_group(), call, [len(microbatch.index) for microbatch in microbatches])
        counts = list(map(len, sizes))
        most = max(counts)
        if most == 0:
            return
        if min(counts) < most:
            lender = get_group().members[counts.index(most)]
            spare = broadcast_over(get_group(), microbatches[0].spare if microbatches else None, lender)
            while len(microbatches) < most:
                microbatches.append(Microbatch(collate([spare]), []))
        yield list(map(_among, microbatches, itertools.zip_longest(*sizes, fillvalue=0)))


def _among(local: Microbatch, sizes: Sequence[int]) -> Microbatch:
    """Note how many samples the ranks have of this microbatch."""
    local.global_size, local.is_uneven = sum(sizes), len(set(sizes)) > 1
    return local


def without_bad_samples(group: Group, microbatches: list[list[Microbatch]]) -> tuple[list[Microbatch], list[BadSample]]:
    """Give the step that remains of each microbatch's local batches, and all ranks' bad samples.

    A microbatch with nothing left on any rank is dropped. Otherwise a rank with nothing borrows a filler.
    """
    own = [_Left.of(local_batches) for local_batches in microbatches]
    everyone = all_gather_values(group, Call("the next batch of a loader that skips"), own)
    kept = []
    bad = []
    for local_batches, by_rank in zip(microbatches, zip(*everyone)):
        bad += [sample for left in by_rank for sample in left.bad]
        lenders = [rank for rank, left in enumerate(by_rank) if left.samples]
        if not lenders:
            continue
        if any(left.lacks_a_batch for left in by_rank):
            offer = next((local.batch for local in local_batches if not local.is_filler), None)
            lent = broadcast_over(group, offer, src=group.members[lenders[0]])
            local_batches = [Microbatch(lent, []) if local.is_empty else local for local in local_batches]
        kept += [_among(local, [left.samples for left in by_rank]) for local in local_batches]
    return kept, bad


class _Left(NamedTuple):
    """What is left of a rank's local batches of one microbatch, without the samples that raised."""

    bad: list[BadSample]
    samples: int
    lacks_a_batch: bool

    @staticmethod
    def of(local_batches: list[Microbatch]) -> "_Left":
        return _Left(
            [sample for local in local_batches for sample in local.bad],
            samples=sum(len(local.index) for local in local_batches),
            lacks_a_batch=any(local.is_empty for local in local_batches),
        )
