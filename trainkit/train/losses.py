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

_COUNTS = Call("the end of Recipe.loss")


@dataclass
class Term:
    value: Tensor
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
            terms[str(key)] = Term(value, count)
    return terms


class Ledger:
    """The sums and counts of one step, or of one evaluation."""

    def __init__(self) -> None:
        self.counts: dict[str, float | None] = {}  # over all ranks and minibatches so far; None: per sample
        self.samples = 0
        self.uneven: set[str] = set()  # keys whose counts weren't in proportion from minibatch to minibatch
        self._values: list[tuple[str, Tensor, int, bool]] = []

    def _divisor(self, key: str) -> float:
        count = self.counts[key]
        return (self.samples if count is None else count) or 1

    def add(self, terms: dict[str, Term], samples: int) -> tuple[dict[str, float], float]:
        """Enter a minibatch. Returns each term's weight, and the factor for the gradients of earlier minibatches.

        Those were divided by the counts so far. One factor corrects them for all keys if the counts keep their
        proportions, and no more can be done without a second copy of the gradients for each key.
        """
        before = {key: self._divisor(key) for key in sorted(self.counts)}
        everyone = share(_COUNTS, (samples, {key: term.count for key, term in terms.items()}))
        for global_samples, counts in everyone:
            self.samples += global_samples
            for key, count in counts.items():
                known = self.counts.get(key)
                self.counts[key] = known if count is None else (known or 0.0) + count
        factors = {key: divisor / self._divisor(key) for key, divisor in before.items()}
        carry = next(iter(factors.values()), 1.0)
        if any(not math.isclose(factor, carry, rel_tol=1e-9) for factor in factors.values()):
            self.uneven.update(factors)
        weights = {}
        for key, term in terms.items():
            rows = samples if term.count is None else 1
            self._values.append((key, term.value.detach(), rows, term.count is None))
            weights[key] = rows * len(everyone) / self._divisor(key)  # DDP divides by the number of ranks
        return weights, carry

    def own_totals(self) -> dict[str, float]:
        """This rank's sum for each key. On a GPU, it is where a step waits for the device."""
        totals: dict[str, float] = {}
        for key, value, rows, plain in self._values:
            if plain and self.counts[key] is not None and value != 0:
                raise InputError(
                    f"the loss {key!r} is a plain number here and a Mean elsewhere. Return a Mean everywhere."
                )
            totals[key] = totals.get(key, 0.0) + value.item() * rows
        return totals

    def means(self, totals: list[dict[str, float]]) -> dict[str, float]:
        """The sum of all terms as "loss", then each term, from every rank's `own_totals`."""
        terms = {key: sum(own.get(key, 0.0) for own in totals) / self._divisor(key) for key in self.counts}
        parts = {"loss_term" if key == "loss" else key: value for key, value in terms.items()}
        return {"loss": float(sum(terms.values())), **(parts if list(terms) != ["loss"] else {})}
