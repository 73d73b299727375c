"""Whether the two runs of `mode=verify` agree; and if not, where they part and why."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainkit import tree
from trainkit.modes.probes import Reading, Side, Summaries
from trainkit.nn.batchnorm import is_local_batchnorm

log = logging.getLogger("trainkit")
PASSED, FAILED, INCONCLUSIVE = 0, 1, 2
TOLERANCE = 1e-8  # relative to the largest value of its kind; float64 rounding stays far below it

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
    had_dropout: bool = False
    ranks_part: str = ""  # how their weights or rates came to differ from each other
    buffers_part: str = ""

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


def verdict(many: Record, one: Record, model: nn.Module, ranks: int) -> int:
    """Log it, and return the exit code."""
    theirs = many.by_kind()
    gaps = {kind: _largest_gap(theirs[kind], values) for kind, values in one.by_kind().items() if values}
    for kind, gap in gaps.items():
        log.info(f"  {kind:<12} {gap.size:8.1e}  {gap.where if gap.matters else ''}".rstrip())
    if one.had_dropout:
        log.info("Dropout was set aside for this comparison, since its draws differ by rank.")

    largest = max(gap.size for gap in gaps.values())
    if many.ranks_part:
        log.info(f"FAILED: {ranks} ranks differ from each other, and so from one process.\n{many.ranks_part}")
        return FAILED
    has_same_data = many.readings == one.readings
    if has_same_data and (many.has_drawn or one.has_drawn):
        log.info(
            "INCONCLUSIVE: the model or the loss draws random numbers, which differ by rank. "
            f"The largest difference is {largest:.1e}."
        )
        return INCONCLUSIVE
    if has_same_data and largest <= TOLERANCE:
        log.info(f"PASSED: {ranks} ranks equal one process. The largest relative difference is {largest:.1e}.")
        return PASSED
    log.info(f"FAILED: {ranks} ranks differ from one process. The largest relative difference is {largest:.1e}.")
    log.info(_cause(many, one, model, gaps))
    if largest < 1e-5:
        log.info("A difference this small may be rounding in a part of the model that computes in float32.")
    return FAILED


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
            difference = 0.0 if tree.digest(many.get(name)) == tree.digest(one.get(name)) else math.inf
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
    """The first thing that differs, in the order in which a run meets them."""
    odd_readings = many.readings ^ one.readings
    if odd_readings:
        return (
            f"They part in the data: sample {min(odd_readings).position} isn't the same on every rank or at every "
            "reading. Its augmentation probably draws from a generator of its own. Use the global ones (torch.rand, "
            "np.random, random), which are seeded per sample."
        )
    if many.buffers_part:
        return many.buffers_part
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
        return (
            f"They part in the loss ({gap.where} at step {number}), while the layers agree. A loss divided by this "
            "rank's own count of tokens, boxes or points must return trainkit.Mean(total, count). One that compares "
            "samples must take them from trainkit.gather."
        )
    gap = _largest_gap(many.gradients, one.gradients)
    if gap.matters:
        return (
            f"They part in the gradient of {gap.where} at step {number}, while the losses agree. Values from other "
            "ranks must keep their gradients: use trainkit.gather and all_reduce in place of torch.distributed's."
        )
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
