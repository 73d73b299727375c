"""`mode=verify`: a few float64 steps on the job's ranks and in one process, and where they part."""

import copy
import dataclasses
import itertools
import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import IterableDataset

from trainkit import tree
from trainkit.comm import world
from trainkit.comm.exchange import on_main
from trainkit.comm.objects import all_gather_object, broadcast
from trainkit.data.fetch import MapFetcher, Part, raise_returned
from trainkit.data.sampler import share_of
from trainkit.nn.batchnorm import SyncBatchNorm
from trainkit.train import probes
from trainkit.train.engine import Engine
from trainkit.train.evaluate import predictions
from trainkit.train.job import Job
from trainkit.train.recipe import defines
from trainkit.train.stepper import Factory, Stepper
from trainkit.train.wrapping import whole

log = logging.getLogger("trainkit")
PASSED, FAILED, INCONCLUSIVE = 0, 1, 2
STEPS = 3
TOLERANCE = 1e-8  # relative to the largest value of its kind; float64 rounding stays far below it
KINDS = ("losses", "gradients", "parameters", "buffers", "predictions")


@dataclasses.dataclass
class Record:
    """What one run left on rank 0."""

    values: dict[str, dict[str, Any]] = dataclasses.field(default_factory=lambda: {kind: {} for kind in KINDS})
    layers: list[list[dict[tuple[str, str], Tensor]]] = dataclasses.field(default_factory=list)  # by step and rank
    samples: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    random: bool = False
    dropout: bool = False


def run_verify(job: Job, optimizer: Factory, scheduler: Factory) -> int:
    """Returns the exit code."""
    job.settings = dataclasses.replace(job.settings, precision="fp64", compile=False)
    with job.running():
        size = job.world.size
        if size == 1:
            log.info("INCONCLUSIVE: one rank has nothing to be compared with. Run the same arguments on two:")
            log.info("  torchrun --nproc-per-node=2 -m trainkit.run mode=verify ...")
            return INCONCLUSIVE
        load = job.read_weights()
        count = 2 * size + 3
        train = job.dataset("train", required=True)
        val = job.dataset("val")
        data = [_indexable(dataset, STEPS * 2 * count) for dataset in (train, train if val is None else val)]
        job.open_reports()
        state = copy.deepcopy(job.recipe.state_dict())
        log.info(f"Comparing {STEPS} steps in float64, with batches of {count} in unequal shares, some of them empty.")
        engine = Engine(job.recipe, job.settings, load)
        start = whole(engine.model.state_dict())
        many = _run(engine, data, count, optimizer, scheduler)

        def compare() -> int:
            if state:
                job.recipe.load_state_dict(state)
            with world.alone():
                reference = Engine(job.recipe, job.settings, lambda model: model.load_state_dict(start), wrap=False)  # type: ignore[arg-type]
                one = _run(reference, data, count, optimizer, scheduler)
            return _verdict(many, one, reference.model, size)

        return on_main("the one-process run", compare)


def _indexable(dataset: Any, most: int) -> Any:
    return broadcast(list(itertools.islice(dataset, most))) if isinstance(dataset, IterableDataset) else dataset


def _share(batch: list[int], step: int) -> tuple[list[int], bool]:
    """Rank 0 has the most; then the last rank has none; then rank 0. Local BatchNorm needs two samples a share."""
    me = world.current()
    if me.size == 1:
        return batch, False
    if step % 3 == 0:
        return batch[:5] if me.is_main else batch[3 + 2 * me.rank :][:2], False
    place = me.rank if step % 3 == 1 else me.rank - 1
    return (batch[share_of(len(batch), place, me.size - 1)], False) if 0 <= place < me.size - 1 else (batch[:2], True)


def _run(engine: Engine, data: list[Any], count: int, optimizer: Factory, scheduler: Factory) -> Record:
    record, recipe, model, dropout = Record(), engine.recipe, engine.model, probes.NoDropout()
    dropout.clear(model)
    stepper = Stepper(engine, optimizer, scheduler, STEPS)
    minibatches = min(engine.settings.accumulate, 2)
    order = itertools.cycle(np.random.RandomState(0).permutation(len(data[0]))[: STEPS * 2 * count].tolist())
    watched = probes.Watched(data[0])
    for step in range(STEPS):
        shares = [_share(list(itertools.islice(order, count)), step) for _ in range(minibatches)]
        parts = _fetch(watched, engine, shares)
        stepper.seed()
        before = probes.random_state()
        with dropout, probes.layer_summaries(model) as layers:
            losses, _ = stepper.gradients(parts)
        record.random |= probes.random_state() != before
        record.layers.append(all_gather_object(layers))
        record.values["losses"] |= {f"{key} at step {step + 1}": value for key, value in losses.items()}
        record.values["gradients"] |= whole(
            {f"{name} at step {step + 1}": p.grad for name, p in model.named_parameters()}
        )
        stepper.update()
        recipe.global_step = stepper.done
    stepper.usage.close()
    recipe.global_step = 0
    record.values["parameters"] = whole(dict(model.named_parameters()))
    record.values["buffers"] = whole(dict(model.named_buffers()))
    if defines(recipe, "predict"):
        with engine.evaluating(), dropout, probes.layer_summaries(model) as layers:
            (part,) = _fetch(data[1], engine, [_share([k % len(data[1]) for k in range(count)], 0)])
            joined = predictions(engine, part)
        record.layers.append(all_gather_object(layers))
        record.values["predictions"] = {tree.name_path(path, "prediction"): leaf for path, leaf in tree.leaves(joined)}
    for digests, random in all_gather_object((watched.digests, record.random)):
        record.samples.update(digests)
        record.random |= random
    record.dropout = dropout.found
    return record


def _fetch(dataset: Any, engine: Engine, shares: list[tuple[list[int], bool]]) -> list[Part]:
    return raise_returned(MapFetcher(dataset, engine.recipe.collate, engine.settings.seed)[0, shares])


def _numbers(value: Any) -> Tensor | None:
    if isinstance(value, (Tensor, int, float)) or (
        isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc"
    ):
        tensor = value.to_dense() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return None


def _difference(many: dict[str, Any], one: dict[str, Any]) -> tuple[float, str]:
    """The largest difference, relative to the largest value, and where it is."""
    worst, scale = (0.0, ""), 0.0
    for name in {**one, **many}:
        a, b = _numbers(many.get(name)), _numbers(one.get(name))
        if a is None or b is None or a.shape != b.shape:
            same = a is None and b is None and tree.digest(many.get(name)) == tree.digest(one.get(name))
            gap = 0.0 if same else math.inf
        elif a.numel():
            same_value = (a == b) | (a.isnan() & b.isnan())
            gap = float((a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same_value, 0).max())
            scale = max(scale, float(b.abs().nan_to_num(0, 0).max()))
        else:
            continue
        worst = max(worst, (gap, name), key=lambda pair: pair[0])
    return worst[0] / (scale or 1), worst[1]


def _verdict(many: Record, one: Record, model: nn.Module, size: int) -> int:
    gaps = {kind: _difference(many.values[kind], one.values[kind]) for kind in KINDS if one.values[kind]}
    for kind, (gap, where) in gaps.items():
        log.info(f"  {kind:<12} {gap:8.1e}  {where if gap > TOLERANCE else ''}".rstrip())
    if one.dropout:
        log.info("Dropout was set aside for this comparison, since its draws differ by rank.")
    largest = max(gap for gap, _ in gaps.values())
    if many.samples == one.samples and (many.random or one.random):
        log.info(
            "INCONCLUSIVE: the model or the loss draws random numbers, which differ by rank. "
            f"The largest difference is {largest:.1e}."
        )
        return INCONCLUSIVE
    if largest <= TOLERANCE and many.samples == one.samples:
        log.info(f"PASSED: {size} ranks equal one process. The largest relative difference is {largest:.1e}.")
        return PASSED
    log.info(f"FAILED: {size} ranks differ from one process. The largest relative difference is {largest:.1e}.")
    log.info(_cause(many, one, model, gaps))
    if largest < 1e-5:
        log.info("A difference this small may be rounding in a part of the model that computes in float32.")
    return FAILED


def _cause(many: Record, one: Record, model: nn.Module, gaps: dict[str, tuple[float, str]]) -> str:
    if odd := many.samples ^ one.samples:
        return (
            f"They part in the data: sample {min(odd)[0]} isn't the same on every rank or at every reading. "
            "Its augmentation "
            "probably draws from a generator of its own. Use the global ones (torch.rand, np.random, random), "
            "which are seeded per sample."
        )
    for step in range(STEPS):
        if found := _first_layer(many.layers[step], one.layers[step][0], model):
            return found
        at = f" at step {step + 1}"
        for kind, remedy in _REMEDIES.items():
            gap, where = _difference(
                *({k: v for k, v in run.values[kind].items() if k.endswith(at)} for run in (many, one))
            )
            if gap > TOLERANCE:
                return remedy.format(where)
    if gaps.get("buffers", (0,))[0] > TOLERANCE:
        return f"They part in the buffer {gaps['buffers'][1]}. Update it from all ranks' rows, with Mean or gather."
    if found := _first_layer(many.layers[-1], one.layers[-1][0], model):
        return f"In evaluation only: {found}"
    kind = max(gaps, key=gaps.__getitem__)
    return f"They part in the {kind}, at {gaps[kind][1]}. A sample's result must not depend on the others in its batch."


_REMEDIES = {
    "losses": (
        "They part in the loss ({}), while the layers agree. A loss divided by this rank's own count of tokens, "
        "boxes or "
        "points must return trainkit.Mean(total, count). One that compares samples must take them from trainkit.gather."
    ),
    "gradients": (
        "They part in the gradient of {}, while the losses agree. Values from other ranks must keep their gradients: "
        "use trainkit.gather and all_reduce in place of torch.distributed's."
    ),
}


def _first_layer(
    ranks: list[dict[tuple[str, str], Tensor]], one: dict[tuple[str, str], Tensor], model: nn.Module
) -> str:
    padded = ""
    for (name, side), expected in one.items():
        parts = [found[name, side] for found in ranks if (name, side) in found]
        total = sum(parts, torch.zeros_like(expected))
        # A layer's values are dealt out among the ranks or, like a position code, the same on each.
        if any(torch.allclose(value, expected, rtol=TOLERANCE, atol=0) for value in (total, *parts[:1])):
            continue
        layer = model.get_submodule(name)
        where = f"They part at the {side} of {f'layer {name!r}' if name else 'the model'} ({type(layer).__name__})."
        if total[0] != expected[0]:  # other sizes: padding, which is harmless where the model masks it
            padded = (
                padded or f"{where} Its size depends on the batch. Mask the padding, or pad to the global batch's size."
            )
            continue
        if side == "output" and isinstance(layer, _BatchNorm) and not isinstance(layer, SyncBatchNorm):
            return f"{where} This BatchNorm isn't synchronised: each rank has its own mean. Set train.sync_bn=true."
        return padded or (
            f"{where} The code just before it mixes the samples of this rank's batch (a batch mean, say), "
            "or draws from a per-rank "
            "generator. Take batch statistics over all ranks, with trainkit.Mean(x.sum(0), "
            "len(x)).reduce() or trainkit.gather."
        )
    return ""
