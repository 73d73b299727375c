"""From what `Recipe.loss` returns on each rank and minibatch to the loss of the whole step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values
from trainkit.comm.group import Group
from trainkit.comm.reduce import Mean, unpack_mean
from trainkit.errors import InputError

_LOSSES = Call("the end of Recipe.loss")


@dataclass
class Term:
    """One of the losses that this rank returned for a minibatch."""

    value: Tensor
    number: float  # reading it is where a step on a GPU waits for the device
    count: float | None  # of a Mean. None: a plain tensor, the mean over this rank's samples


def terms_of(result: object) -> dict[str, Term]:
    """A constant 0, None or a missing key is no term: this rank has nothing to add."""
    named = result if isinstance(result, Mapping) else {"loss": result}
    terms = {}
    for key, loss in named.items():
        if loss is None:
            continue
        term = _term(key, loss)
        is_constant = torch.is_grad_enabled() and not term.value.requires_grad
        if term.count is None and is_constant and term.number == 0:
            continue
        terms[str(key)] = term
    return terms


def _term(key: object, loss: object) -> Term:
    count = None
    if isinstance(loss, Mean):
        loss, count = unpack_mean(loss)
    elif isinstance(loss, Real):
        loss = torch.tensor(float(loss), dtype=torch.float64)
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return Term(loss, loss.item(), count)
    found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise InputError(f"Recipe.loss gave {found} for {key!r}. Return one number, a Mean, or a dict of these.")


class Losses:
    """The sums and counts of one step, or of one evaluation, over all ranks and all minibatches so far."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.totals: dict[str, float] = {}
        self.counts: dict[str, float] = {}  # of the keys that are a Mean; the others count samples
        self.samples = 0
        self.uneven: set[str] = set()  # keys whose counts weren't in proportion from minibatch to minibatch
        self._plain: set[str] = set()

    def _count(self, key: str) -> float:
        return self.counts.get(key, self.samples) or 1

    def add(self, terms: dict[str, Term], local_samples: int) -> float:
        """Enter a minibatch. Every rank must call it.

        The gradients of earlier minibatches were divided by the counts until then, and it returns the factor that
        corrects them. One serves all keys if the counts keep their proportions; more would take gradients for each key.
        """
        counted = [key for key in sorted(self.totals) if self.counts.get(key) != 0 or self.totals[key]]
        counts_before = {key: self._count(key) for key in counted}
        own = {key: (term.number, term.count) for key, term in terms.items()}
        for samples, entries in exchange_values(self.group, _LOSSES, (local_samples, own)):
            self.samples += samples
            for key, (number, count) in entries.items():
                self._enter(key, number, count, samples)
        mixed = self._plain & self.counts.keys()
        if mixed:
            raise InputError(
                f"the loss {min(mixed)!r} is a Mean on some ranks or minibatches only. Return a Mean everywhere."
            )

        factors = {key: before / self._count(key) for key, before in counts_before.items()}
        correction = next(iter(factors.values()), 1.0)
        if any(not math.isclose(factor, correction, rel_tol=1e-9) for factor in factors.values()):
            self.uneven.update(factors)
        return correction

    def _enter(self, key: str, number: float, count: float | None, samples: int) -> None:
        if count is not None:
            self.counts[key] = self.counts.get(key, 0.0) + count
            self.totals[key] = self.totals.get(key, 0.0) + number
            return
        self.totals[key] = self.totals.get(key, 0.0) + number * samples
        if number != 0:  # a plain 0 goes with anything
            self._plain.add(key)

    def weight(self, key: str, term: Term, local_samples: int) -> float:
        """The factor of this rank's term in the loss so far."""
        if term.count is None:
            return local_samples / self._count(key)
        return 1 / self._count(key)

    def means(self) -> dict[str, float]:
        """The sum of all terms as "loss", then each term unless that is the only one."""
        terms = {key: total / self._count(key) for key, total in self.totals.items()}
        means = {"loss": float(sum(terms.values()))}
        if list(terms) != ["loss"]:
            for key, mean in terms.items():
                means["loss_term" if key == "loss" else key] = mean
        return means
