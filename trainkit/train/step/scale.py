"""By what a step's gradient is multiplied, and why.

Each loss that a pass returns is a total over some things, such as samples or tokens. A plain tensor is a mean over the
pass's samples, so its total is that mean times their number. One process would minimise

    objective = the sum, over all passes of all ranks and over each loss, of total / count

where `count` is that loss's number of things in the whole global batch. The step gets there with two factors:

    weight     = ranks / divisor                       of each total, as its backward pass begins
    correction = (divisor / count) * (averaged / ranks)    of the gradient, after the last pass

Their product is `averaged / count`, and DDP or FSDP divides by `averaged`, the number of real ranks. That leaves
`1 / count`. In a plain step the divisor is the count and `ranks` is `averaged`, so the correction is 1. They differ in
three cases:

- A pass that goes backward before the later ones have counted takes a stand-in as its divisor.
- A virtual rank takes the number of virtual ranks, so that its backward pass rounds as a real rank's would.
- Under fp16 `ranks` is 1, lest a gradient overflow that one process could hold. The loss scaler's own factor comes on
  top of all this, and the update takes it out again.
"""

from torch import Tensor

from trainkit.train.replica import Replica
from trainkit.train.step.loss import LossCounts, Term


class Scale:
    def __init__(self, replica: Replica, counts: LossCounts) -> None:
        settings = replica.settings
        self.counts = counts
        self.stand_in: float | None = None  # for the one count that all losses have
        self._ranks = 1 if settings.precision == "fp16" else settings.virtual_ranks or replica.group.size
        self._averaged = 1 if settings.exact else replica.group.size  # `train.exact` adds the gradients up itself

    def weight(self, key: str, term: Term, samples: int) -> float | Tensor:
        """Give the factor of a loss's value in a pass over so many samples."""
        value_to_total = samples if term.count is None else 1
        return value_to_total / (self.stand_in or self.counts.divisor(key)) * self._ranks

    def correction(self) -> float:
        """Give the factor of the gradient after the last pass."""
        factor = self._averaged / self._ranks
        if self.stand_in is None:
            return factor
        return self.stand_in / (self.counts.common_count() or self.stand_in) * factor
