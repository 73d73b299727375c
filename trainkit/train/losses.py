"""From what `Recipe.loss` returns on each rank and minibatch to the loss of the whole step.

The backward pass needs only the counts. The values can follow later, so that a GPU isn't waited for in between.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.combine import combine
from trainkit.comm.exchange import exchange_values
from trainkit.comm.group import Group
from trainkit.comm.reduce import Mean, unpack_mean
from trainkit.errors import InputError

Note = TypeVar("Note")
Numbers = dict[str, float]  # the values of one rank's terms, in one minibatch
_LOSSES = Call("the end of Recipe.loss")
_COUNTS = Call("pooling the losses' counts")


@dataclass
class Term:
    """One of the losses that this rank returned for a minibatch."""

    value: Tensor
    count: float | None  # of a Mean. None: a plain tensor, the mean over this rank's samples
    unread_count: Tensor | None = None  # one that is still on the GPU. `count` is 0 until it is read


def terms_of(result: object, reads_counts: bool = True) -> dict[str, Term]:
    """A constant 0, None or a missing key is no term: this rank has nothing to add."""
    named = result if isinstance(result, Mapping) else {"loss": result}
    terms = {}
    for key, loss in named.items():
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


class _Share(NamedTuple):
    """What one rank had in one minibatch."""

    samples: int
    counts: dict[str, float | None]


class Losses:
    """The counts and sums of one step, or of one evaluation, over all ranks and all minibatches so far."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.unread: dict[str, Tensor] = {}  # counts over all ranks that are still on the GPU
        self.samples = 0
        self.counts: dict[str, float] = {}  # of the keys that are a Mean; the others count samples
        self.totals: dict[str, float] = {}
        self.correction = 1.0
        self.uneven: set[str] = set()  # keys whose counts weren't in proportion from minibatch to minibatch
        self._keys: set[str] = set()
        self._plain: set[str] = set()
        self._uncounted: set[str] = set()  # keys that had a total though their count was 0
        self._awaited: list[list[_Share]] = []  # the minibatches whose values are yet to come

    def _count(self, key: str) -> float:
        return self.counts.get(key, self.samples) or 1

    def count(self, terms: dict[str, Term], local_samples: int, note: Note, is_followed: bool = False) -> list[Note]:
        """Enter a minibatch's counts, and return every rank's `note`. Every rank must call it.

        If it `is_followed` by another minibatch, its counts must have been read.

        The gradients of earlier minibatches were divided by the counts until then, and `correction` is the factor that
        mends them. One serves all keys if the counts keep their proportions; more would take gradients for each key.
        """
        with_gradients = [key for key in sorted(self._keys) if self.counts.get(key) != 0 or key in self._uncounted]
        counts_before = {key: self._count(key) for key in with_gradients}

        own_counts = {key: term.count for key, term in terms.items()}
        own_unread = [key for key, term in terms.items() if term.unread_count is not None]
        own_uncounted = [
            key for key, term in terms.items() if is_followed and term.count == 0 and term.value.item() != 0
        ]
        everyone = exchange_values(self.group, _LOSSES, (local_samples, own_counts, own_uncounted, own_unread, note))
        self._awaited.append([_Share(samples, counts) for samples, counts, *_ in everyone])
        for samples, counts, uncounted, _, _ in everyone:
            self.samples += samples
            self._keys.update(counts)
            self._uncounted.update(uncounted)
            for key, count in counts.items():
                if count is not None:
                    self.counts[key] = self.counts.get(key, 0.0) + count

        factors = {key: before / self._count(key) for key, before in counts_before.items()}
        self.correction = next(iter(factors.values()), 1.0)
        if any(not math.isclose(factor, self.correction, rel_tol=1e-9) for factor in factors.values()):
            self.uneven.update(factors)
        unread = sorted({key for _, _, _, keys, _ in everyone for key in keys})
        if unread:
            self._pool_on_the_gpu(unread, terms)
        return [note for *_, note in everyone]

    def _pool_on_the_gpu(self, keys: list[str], terms: dict[str, Term]) -> None:
        own = torch.zeros(len(keys), dtype=torch.float64, device=self.group.arrival_gpu())
        for place, key in enumerate(keys):
            unread = terms[key].unread_count if key in terms else None
            if unread is not None:
                own[place] = unread
        totals = combine(self.group, _COUNTS, own)
        self.unread = {key: total + self.counts[key] for key, total in zip(keys, totals)}

    def enter_unread(self, numbers: list[float]) -> None:
        """The values of `unread`."""
        for key, count in zip(self.unread, numbers):
            if not 0 <= count < math.inf:
                raise InputError(f"the count of a Mean must be finite and not negative, not {count}.")
            self.counts[key] = count

    def weight(self, key: str, term: Term, local_samples: int) -> float | Tensor:
        """The factor of this rank's term in the loss so far."""
        if term.count is None:
            return local_samples / self._count(key)
        if key in self.unread:
            return 1 / self.unread[key].masked_fill(self.unread[key] == 0, 1)
        return 1 / self._count(key)

    def add(self, by_rank: list[Numbers]) -> None:
        """Enter the values of the earliest minibatch that still lacks them."""
        for share, numbers in zip(self._awaited.pop(0), by_rank):
            for key, number in numbers.items():
                is_plain = share.counts[key] is None
                if is_plain and number != 0:  # a plain 0 goes with anything
                    self._plain.add(key)
                self.totals[key] = self.totals.get(key, 0.0) + (number * share.samples if is_plain else number)
        mixed = self._plain & self.counts.keys()
        if mixed:
            raise InputError(
                f"the loss {min(mixed)!r} is a Mean on some ranks or minibatches only. Return a Mean everywhere."
            )

    def without_count(self) -> list[str]:
        return [key for key, count in self.counts.items() if count == 0]

    def means(self) -> dict[str, float]:
        """The sum of all terms as "loss", then each term unless that is the only one."""
        terms = {key: total / self._count(key) for key, total in self.totals.items()}
        means = {"loss": float(sum(terms.values()))}
        if list(terms) != ["loss"]:
            for key, mean in terms.items():
                means["loss_term" if key == "loss" else key] = mean
        return means
