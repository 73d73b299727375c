"""Compares the two runs of `mode=verify`, and if they differ, finds the first sample, layer or loss at which they do.

Where they first differ usually shows the cause, so each kind of place comes with its remedy.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainkit import fingerprint
from trainkit.modes.probes import Reading, Side, Summaries
from trainkit.nn.batchnorm import is_local_batchnorm
from trainkit.train.verify.evidence import LOCAL_COUNT, LOST_GRADIENT

PASSED, FAILED, INCONCLUSIVE = 0, 1, 2
TOLERANCE = 1e-8  # relative to the largest value of its kind; float64 rounding stays far below it

_UNSEEN_BY_VIRTUAL_RANKS = (
    "The loss depends on something that virtual ranks don't keep apart: a generator of its own, Python state that it "
    "changes, or torch.distributed's rank or size. Use the global generators, buffers, and trainkit.init().rank. "
    "Or its backward pass isn't linear, as with a hook that clamps gradients: then return a plain mean and no Mean."
)

Values = Mapping[str, object]  # by name


class StepRecord(NamedTuple):
    layers: list[Summaries]  # by rank
    losses: Values
    gradients: Values


@dataclasses.dataclass
class Record:
    """What one run left behind."""

    steps: list[StepRecord] = dataclasses.field(default_factory=list)
    parameters: Values = dataclasses.field(default_factory=dict)
    buffers: Values = dataclasses.field(default_factory=dict)
    predictions: Values = dataclasses.field(default_factory=dict)
    prediction_layers: list[Summaries] = dataclasses.field(default_factory=list)
    readings: set[Reading] = dataclasses.field(default_factory=set)
    has_drawn: bool = False  # random numbers, in the model or the loss
    first_draw: str = ""  # its line
    had_dropout: bool = False
    rank_mismatch: str = ""  # how their weights or rates came to differ from each other
    buffer_mismatch: str = ""

    def by_kind(self) -> dict[str, Values]:
        losses: dict[str, object] = {}
        gradients: dict[str, object] = {}
        for number, step in enumerate(self.steps, 1):
            losses |= _at_step(step.losses, number)
            gradients |= _at_step(step.gradients, number)
        return {
            "losses": losses,
            "gradients": gradients,
            "parameters": self.parameters,
            "buffers": self.buffers,
            "predictions": self.predictions,
        }


def _at_step(values: Values, number: int) -> dict[str, object]:
    return {f"{name} at step {number}": value for name, value in values.items()}


class Gap(NamedTuple):
    size: float  # relative to the largest value
    where: str

    @property
    def matters(self) -> bool:
        return self.size > TOLERANCE


class Verdict(NamedTuple):
    code: int  # to exit with
    lines: list[str]
    cause: str = ""  # of a failure, with its remedy
    may_be_rounding: bool = False  # in float32


def verdict(many: Record, one: Record, model: nn.Module, ranks: int, virtual_ranks: int | None) -> Verdict:
    theirs = many.by_kind()
    gaps = {kind: _largest_gap(theirs[kind], values) for kind, values in one.by_kind().items() if values}
    lines = [f"  {kind:<12} {gap.size:8.1e}  {gap.where if gap.matters else ''}".rstrip() for kind, gap in gaps.items()]
    if one.had_dropout:
        lines.append("Dropout was set aside for this comparison, since its draws differ by rank.")

    largest = max(gap.size for gap in gaps.values())
    if many.rank_mismatch:
        lines.append(f"FAILED: {ranks} ranks differ from each other, and so from one process.")
        return Verdict(FAILED, lines, many.rank_mismatch)
    has_same_data = many.readings == one.readings
    if has_same_data and (many.has_drawn or one.has_drawn):
        first = f" The first draw is at {one.first_draw}." if one.first_draw else ""
        lines.append(
            f"INCONCLUSIVE: the model or the loss draws random numbers, which differ by rank.{first} "
            f"The largest difference is {largest:.1e}.\nWith train.virtual_ranks={ranks}, or any other number, "
            "the draws are the same on any number of ranks, and mode=verify keeps them."
        )
        return Verdict(INCONCLUSIVE, lines)
    compared = f"one process, as {virtual_ranks} virtual ranks with their draws" if virtual_ranks else "one process"
    if has_same_data and largest <= TOLERANCE:
        lines.append(f"PASSED: {ranks} ranks equal {compared}. The largest relative difference is {largest:.1e}.")
        return Verdict(PASSED, lines)
    lines.append(f"FAILED: {ranks} ranks differ from {compared}. The largest relative difference is {largest:.1e}.")
    cause = _UNSEEN_BY_VIRTUAL_RANKS if virtual_ranks and has_same_data else _cause(many, one, model, gaps)
    if largest < 1e-5:
        cause += "\nA difference this small may be rounding in a part of the model that computes in float32."
    first_step = _largest_gap(many.steps[0].gradients, one.steps[0].gradients)  # before an optimiser has magnified it
    return Verdict(FAILED, lines, cause, may_be_rounding=has_same_data and first_step.size < 1e-4)


def _numbers(value: object) -> Tensor | None:
    if isinstance(value, Tensor):
        tensor = value.to_dense()
    elif isinstance(value, (int, float, np.ndarray, np.generic)) and np.asarray(value).dtype.kind in "biufc":
        tensor = torch.from_numpy(np.array(value))
    else:
        return None
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _largest_gap(many: Values, one: Values) -> Gap:
    largest, where, scale = 0.0, "", 0.0
    for name in {**one, **many}:
        found, expected = _numbers(many.get(name)), _numbers(one.get(name))
        if found is None and expected is None:
            difference = 0.0 if fingerprint.digest(many.get(name)) == fingerprint.digest(one.get(name)) else math.inf
        elif found is None or expected is None or found.shape != expected.shape:
            difference = math.inf
        elif expected.numel():
            is_same = (found == expected) | (found.isnan() & expected.isnan())
            difference = float((found - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max())
            scale = max(scale, float(expected.abs().nan_to_num(0, 0).max()))
        else:
            continue
        if difference > largest:
            largest, where = difference, name
    return Gap(largest / (scale or 1), where)


def _cause(many: Record, one: Record, model: nn.Module, gaps: dict[str, Gap]) -> str:
    """Describe the first thing that differs, in the order in which a run meets them."""
    odd_readings = many.readings ^ one.readings
    if odd_readings:
        return (
            f"They part in the data: sample {min(odd_readings).position} isn't the same on every rank or at every "
            "reading. It probably makes an unseeded generator of its own for each sample. Keep one in the data set, "
            "or use the global ones (torch.rand, np.random, random). Those are seeded for each sample."
        )
    if many.buffer_mismatch:
        return many.buffer_mismatch
    for number, (found, expected) in enumerate(zip(many.steps, one.steps), 1):
        cause = _cause_in_step(found, expected, model, number)
        if cause:
            return cause
    if "buffers" in gaps and gaps["buffers"].matters:
        return f"They part in the buffer {gaps['buffers'].where}. Update it from all ranks' rows, with Mean or gather."
    if one.prediction_layers:
        cause = _cause_in_layers(many.prediction_layers, one.prediction_layers[0], model)
        if cause:
            return f"In evaluation only: {cause}"
    kind = max(gaps, key=lambda kind: gaps[kind].size)
    return (
        f"They part in the {kind}, at {gaps[kind].where}. A sample's result must not depend on the others in its batch."
    )


def _cause_in_step(many: StepRecord, one: StepRecord, model: nn.Module, number: int) -> str:
    cause = _cause_in_layers(many.layers, one.layers[0], model)
    if cause:
        return cause
    gap = _largest_gap(many.losses, one.losses)
    if gap.matters:
        return f"They part in the loss ({gap.where} at step {number}), while the layers agree. {LOCAL_COUNT}"
    gap = _largest_gap(many.gradients, one.gradients)
    if gap.matters:
        return f"They part in the gradient of {gap.where} at step {number}, while the losses agree. {LOST_GRADIENT}"
    return ""


def _cause_in_layers(ranks: list[Summaries], one: Summaries, model: nn.Module) -> str:
    padding = ""  # where sizes first differed, which is harmless if the model masks it
    for side, expected in one.items():
        parts = [summaries[side] for summaries in ranks if side in summaries]
        total = sum(parts, torch.zeros_like(expected))
        # A layer's values are dealt out among the ranks or, like a position code, the same on each.
        if any(torch.allclose(value, expected, rtol=TOLERANCE, atol=0) for value in (total, *parts[:1])):
            continue
        layer = model.get_submodule(side.layer)
        where = _name(side, layer)
        has_other_size = total[0] != expected[0]
        if has_other_size and not padding:
            padding = f"{where} Its size depends on the batch. Mask the padding, or pad to the global batch's size."
        if has_other_size:
            continue
        if side.side == "output" and is_local_batchnorm(layer):
            return f"{where} This BatchNorm isn't synchronised: each rank has its own mean. Set train.sync_bn=true."
        return padding or (
            f"{where} The code just before it mixes the samples of this rank's batch (a batch mean, say), or draws "
            "from a per-rank generator. Take batch statistics over all ranks, with "
            "trainkit.Mean(x.sum(0), len(x)).reduce() or trainkit.gather."
        )
    return ""


def _name(side: Side, layer: nn.Module) -> str:
    owner = f"layer {side.layer!r}" if side.layer else "the model"
    return f"They part at the {side.side} of {owner} ({type(layer).__name__})."
