"""From what `Recipe.loss` returns on each rank and minibatch to the loss of the whole step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trainkit.comm.calls import Call
from trainkit.comm.exchange import share
from trainkit.comm.reduce import Mean, unpack_mean
from trainkit.errors import InputError

_LOSSES = Call("the end of Recipe.loss")


@dataclass
class Term:
    value: Tensor
    number: float  # reading it is where a step on a GPU waits for the device
    count: float | None  # None: a plain tensor, the mean over this rank's samples


def terms_of(result: Any) -> dict[str, Term]:
    """A constant 0, None or a missing key is no term: this rank has nothing to add."""
    terms = {}
    for key, value in (result if isinstance(result, Mapping) else {"loss": result}).items():
        count = None
        if isinstance(value, Mean):
            value, count = unpack_mean(value)
        elif isinstance(value, Real):
            value = torch.tensor(float(value), dtype=torch.float64)
        if value is not None and (not isinstance(value, Tensor) or value.numel() != 1):
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"Recipe.loss gave {found} for {key!r}. Return one number, a Mean, or a dict of these.")
        if value is not None and (
            count is not None or value.requires_grad or not torch.is_grad_enabled() or value != 0
        ):
            terms[str(key)] = Term(value, value.item(), count)
    return terms


class Ledger:
    """The sums and counts of one step, or of one evaluation, over all ranks and minibatches so far."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self.counts: dict[str, float | None] = {}  # None: per sample
        self.samples = 0
        self.uneven: set[str] = set()  # keys whose counts weren't in proportion from minibatch to minibatch
        self.carry = 1.0
        self._plain: set[str] = set()

    def _divisor(self, key: str) -> float:
        count = self.counts[key]
        return (self.samples if count is None else count) or 1

    def add(self, terms: dict[str, Term], samples: int, note: Any = None) -> list[Any]:
        """Enter a minibatch, and return every rank's `note`. Every rank must call it.

        The gradients of earlier minibatches were divided by the counts until then. `carry` is the factor that corrects
        them. One factor serves all keys if the counts keep their proportions; more would take gradients for each key.
        """
        before = {key: self._divisor(key) for key in sorted(self.counts) if self.counts[key] != 0 or self.totals[key]}
        everyone = share(_LOSSES, (samples, {key: (term.number, term.count) for key, term in terms.items()}, note))
        for rows, entries, _ in everyone:
            self.samples += rows
            for key, (number, count) in entries.items():
                known = self.counts.get(key)
                self.counts[key] = known if count is None else (known or 0.0) + count
                self.totals[key] = self.totals.get(key, 0.0) + number * (rows if count is None else 1)
                if count is None and number != 0:
                    self._plain.add(key)
        for key in sorted(key for key in self._plain if self.counts[key] is not None):
            raise InputError(f"the loss {key!r} is a Mean on some ranks or minibatches only. Return a Mean everywhere.")
        factors = {key: divisor / self._divisor(key) for key, divisor in before.items()}
        self.carry = next(iter(factors.values()), 1.0)
        if any(not math.isclose(factor, self.carry, rel_tol=1e-9) for factor in factors.values()):
            self.uneven.update(factors)
        return [note for _, _, note in everyone]

    def weight(self, key: str, term: Term, samples: int) -> float:
        return (samples if term.count is None else 1) / self._divisor(key)

    def means(self) -> dict[str, float]:
        """The sum of all terms as "loss", then each term."""
        terms = {key: total / self._divisor(key) for key, total in self.totals.items()}
        parts = {"loss_term" if key == "loss" else key: value for key, value in terms.items()}
        return {"loss": float(sum(terms.values())), **(parts if list(terms) != ["loss"] else {})}
