"""Decides from a few batches' measurements whether a loss depends on the cut. It accuses only on proof.

Rounding alone can move a gradient by a percent, where it tips a ReLU or a matching. So a gap between the whole and the
cut batch counts only against the noise: the gap to the whole batch again, shuffled and with each layer's output moved
by a rounding step. Counts may balance by chance, and noise may be low by chance, so two batches of four must accuse.
"""

from typing import NamedTuple

import numpy as np

from trainkit.train.verify.probe import Measurement

BATCHES = 4
NEEDED = 2  # batches that accuse
LEAST_GAP = 1e-3  # between gradients, relative to their norm
LARGE_GAP = 0.1  # which accuses even where the losses are equal, as does one that is far above the noise
MARGIN = 3  # by which a gap must exceed the noise
WIDE_MARGIN = 30  # where the noise comes from draws or from the samples' order, and so varies much more
FAR = 100

LOCAL_COUNT = (
    "For a mean over this rank's own count of tokens, boxes, points or weights, or over the rows that a collate has "
    "left, return trainkit.Mean(total, count). For a sum, return trainkit.all_reduce(total). A loss or layer that "
    "compares samples or takes their statistics must get them from trainkit.gather, and padding must be masked."
)
LOST_GRADIENT = (
    "Values from other ranks must keep their gradients: use trainkit.gather and all_reduce in place of "
    "torch.distributed's."
)
_STORED_SIZE = "Take the rank and the size from trainkit.init() inside the loss, and not from a stored number."
_MEANT = "If a term is meant to depend on the local batch, return trainkit.Local(term)."


class Gap(NamedTuple):
    """Two measurements' relative differences."""

    gradient: float
    loss: float
    name: str  # of the loss that differs most

    @staticmethod
    def between(one: Measurement, other: Measurement) -> "Gap":
        norms = np.linalg.norm([one.gradients - other.gradients, one.gradients, other.gradients], axis=2)
        least = max(one.largest_part / FAR, np.finfo(float).tiny)
        names = [name for name in {**other.losses, **one.losses} if name != "loss"] or ["loss"]
        gaps = {name: abs(one.losses.get(name, 0) - other.losses.get(name, 0)) for name in names}
        size = sum(abs(each.losses.get(name, 0)) for each in (one, other) for name in names) / 2
        name = max(gaps, key=gaps.__getitem__)
        return Gap(float((norms[0] / norms[1:].max(0).clip(least)).max()), gaps[name] / (size or 1), name)

    @property
    def matters(self) -> bool:
        return self.gradient > LEAST_GAP


class _Batch(NamedTuple):
    whole: Measurement
    parts: Measurement
    gap: Gap


class Evidence:
    def __init__(self, local_batches: int) -> None:
        self.local_batches = local_batches
        self._batches = 0
        self._differing: list[_Batch] = []
        self._gradient_noise = self._loss_noise = self._rounding = 0.0  # the most of any batch
        self._doubt = ""

    def enter(self, whole: Measurement, parts: Measurement, noisy: Measurement | None) -> None:
        """Take one batch. Only if its gap matters has its noise been measured."""
        self._batches += 1
        if not all(each.is_finite for each in (whole, parts, noisy or whole)):
            self._doubt = "the loss or its gradient isn't finite when the random draws are held still."
        elif noisy and whole.has_drawn:
            self._doubt = "it draws random numbers that can't be held still."
        elif noisy:
            noise = Gap.between(noisy, whole)
            self._rounding = whole.rounding
            self._gradient_noise = max(self._gradient_noise, noise.gradient, whole.rounding)
            self._loss_noise = max(self._loss_noise, noise.loss, whole.rounding / 10)
            self._differing.append(_Batch(whole, parts, Gap.between(parts, whole)))

    @property
    def _is_noisier_than_rounding(self) -> bool:
        return self._loss_noise > FAR * self._rounding

    def _accuses(self, gap: Gap) -> bool:
        margin = WIDE_MARGIN if self._is_noisier_than_rounding else MARGIN
        is_confirmed = gap.loss > margin * self._loss_noise or gap.gradient > min(LARGE_GAP, FAR * self._gradient_noise)
        return is_confirmed and gap.gradient > margin * self._gradient_noise

    @property
    def accusations(self) -> list[_Batch]:
        return [batch for batch in self._differing if self._accuses(batch.gap)]

    @property
    def accuses(self) -> bool:
        return len(self.accusations) >= NEEDED

    def acquit(self) -> None:
        """Count the batches so far as having agreed."""
        self._differing.clear()

    @property
    def is_complete(self) -> bool:
        return self.accuses or len(self.accusations) + BATCHES - self._batches < NEEDED

    @property
    def doubt(self) -> str:
        """Say why the loss is neither accused nor cleared, if it is neither."""
        if self.accuses:
            return ""
        if self.accusations:
            return f"only one of {self._batches} batches says so. mode=verify is more exact."
        if self._is_noisier_than_rounding or any(batch.gap.gradient > LARGE_GAP for batch in self._differing):
            return "it also changes with the samples' order, or from one call to the next."
        return self._doubt

    def accusation(self, method: str) -> str:
        """Word the finding and its remedy, or give nothing if there is none."""
        if not self.accuses:
            return ""
        whole, parts, gap = max(self.accusations, key=lambda batch: batch.gap.gradient)
        values = [f"{each.losses.get(gap.name, 0):.6g}" for each in (whole, parts)]
        remedies = [LOCAL_COUNT]
        if parts.has_collectives:
            remedies.append(_STORED_SIZE if gap.loss > MARGIN * self._loss_noise else LOST_GRADIENT)
        return (
            f"{gap.name!r} of {method} depends on how the batch is cut, so this run wouldn't give one process's "
            f"result. On {whole.samples} samples it is {values[0]} for the whole batch, and {values[1]} for "
            f"{self.local_batches} local batches. The gradients differ by {gap.gradient:.1%}.\n"
        ) + "\n".join([*remedies, _MEANT])
