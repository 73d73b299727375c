"""`mode=extract`: writes the outputs of chosen layers and of `Recipe.predict`, with a row for each sample, in order.

The ranks' rows are gathered on rank 0 and appended a batch at a time, so they needn't fit in memory.
"""

import functools
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from trainkit import tree
from trainkit.checkpoint import disk
from trainkit.comm.calls import Call
from trainkit.comm.handshake import handshake, on_main, shared_errors
from trainkit.comm.notices import warn_once
from trainkit.data.fetch import Microbatch
from trainkit.errors import InputError
from trainkit.modes.row_files import RowFiles, safe_name
from trainkit.nn.capture import capturing, layer_names, select
from trainkit.train.config import Features
from trainkit.train.datasets import DataSets
from trainkit.train.evaluate import ROW_PER_SAMPLE, rows_on_main
from trainkit.train.job import Job
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.tree import Tree

log = logging.getLogger("trainkit")
_CHECK = Call("checking the features")


def run_extract(job: Job, wanted: Features, split: str = "val") -> None:
    splits = wanted.split or split
    first, *others = map(str, splits if isinstance(splits, list) else [splits])
    with job.running():
        on_main(job.group, "trying the folder", lambda: disk.require_writable(job.out))
        job.recipe.run_split = first
        weights = job.read_weights(from_out=True)
        if weights is None:
            log.info("No weights are given, so the model has those that Recipe.model gives it.")
        sets = _data_of(job, first)
        replica = job.build_replica()
        replica.distribute(weights, wrap=job.settings.shards)
        if not (wanted.layers or defines(job.recipe, "predict")):
            outermost = ", ".join(sorted(layer_names(replica.model), key=lambda name: name.count("."))[:30])
            raise InputError(f"mode=extract needs features.layers=[...]. The outermost layers are: {outermost}.")
        layers = list(select(replica.model, wanted.layers)) if wanted.layers else []
        job.open_reports()
        _extract(job, replica, sets, layers, wanted)
        for other in others:  # a recipe may hold only one split's data at a time
            _extract(job, replica, _data_of(job, other), layers, wanted)


def _data_of(job: Job, split: str) -> DataSets:
    job.recipe.run_split = split
    sets = job.data.for_evaluation(split, required=True)
    job.data.compare(sets)
    return sets


def _extract(job: Job, replica: Replica, sets: DataSets, layers: list[str], wanted: Features) -> None:
    split = sets.split
    folder = job.out / ("features" if split == "val" else f"features-{safe_name(split)}")
    log.info(f"The features of the split {split!r} go to {folder}.")
    for name, batches in sets.by_name.items():
        features, predictions = RowFiles(folder / safe_name(name or "")), RowFiles(folder / safe_name(name or ""))
        with features, predictions, sets.in_hand(job.recipe, name), replica.evaluating():
            predicts = defines(job.recipe, "predict")
            for local_batches in batches.read():
                rows, results = _run(replica, local_batches, layers, wanted)
                if layers:
                    on_main(job.group, "writing the features", functools.partial(features.append, rows))
                predicts = predicts and _write_predictions(replica, local_batches, results, predictions, layers)


def _run(
    replica: Replica, local_batches: list[Microbatch], layers: list[str], wanted: Features
) -> tuple[dict[str, Tensor], dict[int, Tree]]:
    """Give one global batch's features on rank 0, and what the recipe has returned in each of this rank's turns."""
    recipe = replica.recipe
    pool = functools.partial(tree.map_tensors, functools.partial(_pooled, wanted))

    def capture(turn: int) -> tuple[dict[str, Tree], Tree]:
        with capturing(select(replica.model, layers), pool) as captured:
            result = replica.infer(recipe.predict if defines(recipe, "predict") else recipe.loss, local_batches[turn])
        return captured, result

    named = [wanted.layers] if isinstance(wanted.layers, str) else wanted.layers
    own, results = {}, {}
    by_turn = replica.in_turn(capture)
    with shared_errors(replica.group, _CHECK):
        for turn, (captured, result) in by_turn.items():
            own[turn], results[turn] = _by_name(captured), result
            # A glob may match layers that are never called, but a name must give something.
            _require_tensors(captured, [layer for layer in layers if layer in named or not own[turn]])
            _require_a_row_per_sample(own[turn], len(local_batches[turn].index) or 1)
    handshake(replica.group, _CHECK)
    if not layers:
        return {}, results
    rule = "A layer must give one row per sample (features.pool=mean evens out sizes)"
    return rows_on_main(replica, own, local_batches, rule) or {}, results


def _write_predictions(
    replica: Replica, local_batches: list[Microbatch], results: dict[int, Tree], files: RowFiles, layers: list[str]
) -> bool:
    """Append `predict`'s rows, and tell whether that worked. It needn't, if `predict` only serves to run `layers`."""
    stem = "Recipe.predict" if "predictions" in layers else "predictions"

    def write(rows: Tree) -> None:
        if rows is None and not layers:
            raise InputError("Recipe.predict gives nothing, so mode=extract needs features.layers=[...].")
        files.append({".".join(map(str, path)): leaf for path, leaf in _columns(rows, (stem,))})

    try:
        rows = rows_on_main(replica, results, local_batches, ROW_PER_SAMPLE)
        on_main(replica.group, "writing the predictions", functools.partial(write, rows))
    except InputError as error:
        if not layers:
            raise
        files.discard()
        if on_main(replica.group, "looking for predictions", lambda: files.has_finished(stem)):
            raise InputError(
                f"{error}\nThe new features would lie beside an earlier job's predictions in {files.folder}. Mend "
                "Recipe.predict, or choose another out."
            ) from None
        warn_once(f"Only the features are written, and not what Recipe.predict gives. {error}")
        return False
    return True


def _columns(rows: Tree, path: tree.Path) -> Iterator[tuple[tree.Path, Tree]]:
    """Yield each tensor, array or list of samples, with its path."""
    fields = tree.fields(rows)
    if fields is None and rows is not None:
        yield path, rows
    for key, child in (fields or {}).items():
        yield from _columns(child, (*path, key))


def _pooled(wanted: Features, feature: Tensor) -> Tensor:
    if feature.dtype in (torch.bfloat16, torch.float16):
        feature = feature.float()
    if wanted.pool == "none" or feature.dim() <= 2:
        return feature
    if not 0 < abs(wanted.channel_dim) < feature.dim():
        raise InputError(
            f"features.channel_dim={wanted.channel_dim} is no channel of the shape {tuple(feature.shape)}."
        )
    flat = feature.movedim(wanted.channel_dim, 1).flatten(2)
    if wanted.pool == "max":
        return flat.amax(2)
    return flat.mean(2) if flat.is_floating_point() else flat.float().mean(2)


def _by_name(captured: dict[str, Tree]) -> dict[str, Tensor]:
    """Name the captured tensors. An output with several, such as a pyramid, gives `layer.key` for each."""
    return {".".join(map(str, path)): leaf for path, leaf in tree.leaves(captured) if isinstance(leaf, Tensor)}


def _require_tensors(captured: dict[str, Tree], layers: list[str]) -> None:
    for layer in layers:
        if not tree.tensors(captured.get(layer)):
            raise InputError(
                f"layer {layer!r} gave no tensor: it isn't called in evaluation. Choose a layer inside it or before it."
            )


def _require_a_row_per_sample(features: dict[str, Tensor], samples: int) -> None:
    for name, rows in features.items():
        if rows.dim() == 0 or len(rows) != samples:
            raise InputError(
                f"the rows of layer {name!r} aren't samples: it gave the shape {tuple(rows.shape)} for {samples} "
                "samples. They may be points, nodes or boxes. Choose a layer after the pooling, "
                "or use trainkit.capture in your own loop."
            )
