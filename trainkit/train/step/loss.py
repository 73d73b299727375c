"""Takes apart what `Recipe.loss` returns, and pools each loss's count over all ranks and passes.

The backward pass needs only those counts, so the ranks pool them first. The values follow at the end of the step, so
that a GPU isn't waited for in between.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from trainkit.collectives.differentiable import reduce_over
from trainkit.collectives.reduce import Mean, unpack_mean
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.errors import InputError
from trainkit.metrics.accumulator import Accumulator, Entry, Sums
from trainkit.optim.phases import PhaseName

LocalCounts = tuple[int, dict[str, float | None]]  # of one local batch: its samples, and each term's count
END_OF_LOSS = Call("the end of Recipe.loss")
_COUNTS = Call("pooling the losses' counts")


@dataclass
class Term:
    """One of the losses that this rank returned for a microbatch."""

    value: Tensor
    count: float | None  # of a Mean. None: a plain tensor, the mean over this rank's samples
    unread_count: Tensor | None = None  # one that is still on the GPU. `count` is 0 until it is read


class Local:
    """Marks a loss that is meant to depend on the local batch: a tensor, a `Mean` or a dict of them.

    It trains as the bare loss would, and `train.verify` and `mode=verify` pass over it.
    """

    def __init__(self, loss: Tensor | Mean | Mapping[str, Tensor | Mean]) -> None:
        self.loss = loss


def terms_of(result: object, reads_counts: bool = True, with_local: bool = True) -> dict[str, Term]:
    """Take the loss's result apart. A constant 0, None or a missing key is no term: this rank has nothing to add."""
    if isinstance(result, Local):
        result = result.loss if with_local else None
    named = result if isinstance(result, Mapping) else {"loss": result}
    terms = {}
    for key, loss in named.items():
        if isinstance(loss, Local):
            loss = loss.loss if with_local else None
        if loss is None:
            continue
        term = _term(key, loss, reads_counts)
        is_constant = torch.is_grad_enabled() and not term.value.requires_grad
        if term.count is None and is_constant and term.value.item() == 0:
            continue
        terms[str(key)] = term
    return terms


def _term(key: object, loss: object, reads_counts: bool) -> Term:
    count = unread = None
    if isinstance(loss, Mean):
        if not reads_counts and isinstance(loss.count, Tensor) and loss.count.is_cuda and loss.count.numel() == 1:
            unread, loss = loss.count.detach().reshape(()).double(), Mean(loss.total, 0)
        loss, count = unpack_mean(loss)
    elif isinstance(loss, Real):
        loss = torch.tensor(float(loss), dtype=torch.float64)
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return Term(loss, count, unread)
    found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise InputError(f"Recipe.loss gave {found} for {key!r}. Return one number, a Mean, or a dict of these.")


def enter_values(values: Accumulator, terms: dict[str, Term], samples: list[int], turn: int) -> None:
    """Add the terms' values to `values`, whose sums `LossCounts.means` turns into losses."""
    for key, term in terms.items():
        is_plain = term.count is None
        values.entries.append(Entry((key, is_plain), term.value.detach(), None if is_plain else 0.0, samples, turn))


def local_counts(terms: dict[str, Term], samples: int) -> LocalCounts:
    return samples, {key: term.count for key, term in terms.items()}


class LossCounts:
    """What each loss is divided by, in one step or one evaluation, over all ranks and all passes so far."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.samples = 0
        self.counts: dict[str, float] = {}  # of the keys that are a Mean; the others count samples
        self.unread: dict[str, Tensor] = {}  # counts over all ranks that are still on the GPU
        self._keys: set[str] = set()

    def _count(self, key: str) -> float:
        return self.counts.get(key, self.samples) or 1

    def divisor(self, key: str) -> float | Tensor:
        """Give that loss's count, or 1 in place of 0."""
        return self.unread[key].masked_fill(self.unread[key] == 0, 1) if key in self.unread else self._count(key)

    def common_count(self) -> float | None:
        """Give the count that all losses are divided by, or None where theirs differ."""
        counts = {self._count(key) for key in self._keys} or {1.0}
        return counts.pop() if len(counts) == 1 else None

    def largest(self) -> float:
        return max(map(self._count, self._keys), default=1)

    def pool(self, terms: dict[str, Term], samples: int) -> None:
        """Enter all ranks' counts of one pass, without waiting for those on a GPU. Every rank must call it."""
        own_unread = [key for key, term in terms.items() if term.unread_count is not None]
        counts, unread = zip(*all_gather_values(self.group, END_OF_LOSS, (local_counts(terms, samples), own_unread)))
        self.enter(counts)
        if any(unread):
            self._pool_on_the_gpu(sorted({key for keys in unread for key in keys}), terms)

    def enter(self, local_batches: Iterable[LocalCounts]) -> None:
        for samples, counts in local_batches:
            self.samples += samples
            self._keys.update(counts)
            for key, count in counts.items():
                if count is not None:
                    self.counts[key] = self.counts.get(key, 0.0) + count

    def _pool_on_the_gpu(self, keys: list[str], terms: dict[str, Term]) -> None:
        own = torch.zeros(len(keys), dtype=torch.float64, device=self.group.arrival_gpu())
        for place, key in enumerate(keys):
            unread = terms[key].unread_count if key in terms else None
            if unread is not None:
                own[place] = unread
        totals = reduce_over(self.group, _COUNTS, own)
        self.unread = {key: total + self.counts[key] for key, total in zip(keys, totals)}

    def enter_unread(self, numbers: list[float]) -> None:
        """Enter the values of `unread`, once they have been read."""
        for key, count in zip(self.unread, numbers):
            if not 0 <= count < math.inf:
                raise InputError(f"the count of a Mean must be finite and not negative, not {count}.")
            self.counts[key] = count

    def without_count(self) -> list[str]:
        return [key for key, count in self.counts.items() if count == 0]

    def means(self, sums: Sums) -> dict[str, float]:
        """Turn all ranks' values into their sum as "loss", and then each term unless it is the only one."""
        totals: dict[str, float] = {}
        for (key, is_plain), (total, _) in sums.items():
            if is_plain and total != 0 and key in self.counts:  # a plain 0 goes with anything
                raise InputError(
                    f"the loss {key!r} is a Mean on some ranks or microbatches only. Return a Mean everywhere."
                )
            totals[key] = totals.get(key, 0.0) + total
        terms = {key: total / self._count(key) for key, total in totals.items()}
        means = {"loss": float(sum(terms.values()))}
        if list(terms) != ["loss"]:
            for key, mean in terms.items():
                means["loss_term" if key == "loss" else key] = mean
        return means


def joined_losses(by_phase: Mapping[PhaseName, dict[str, float]]) -> dict[str, float]:
    """Give the sum over the phases as "loss", and then each one's losses under its name."""
    if None in by_phase:
        return by_phase[None]
    named = {f"{name}/{key}": value for name, losses in by_phase.items() for key, value in losses.items()}
    return {"loss": sum(losses.get("loss", 0.0) for losses in by_phase.values()), **named} if named else {}
