"""`mode=extract`: writes the outputs of chosen layers to .npy files, with a row for each sample, in order.

The ranks' features are gathered on rank 0 and appended a batch at a time, so they needn't fit in memory.
"""

import contextlib
import functools
import logging
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from npy_append_array import NpyAppendArray
from torch import Tensor

from trainkit import tree
from trainkit.checkpoint import disk
from trainkit.comm.calls import Call
from trainkit.comm.handshake import handshake, on_main, shared_errors
from trainkit.data.fetch import Microbatch
from trainkit.errors import InputError
from trainkit.nn.capture import capturing, layer_names, select
from trainkit.train.config import Features
from trainkit.train.evaluate import rows_on_main
from trainkit.train.job import Job
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.tree import Tree

log = logging.getLogger("trainkit")
_CHECK = Call("checking the features")


def run_extract(job: Job, wanted: Features, split: str = "val") -> None:
    split = wanted.split or split
    with job.running():
        on_main(job.group, "trying the folder", lambda: disk.require_writable(job.out))
        job.recipe.run_split = split
        weights = job.read_weights(required=True)
        sets = job.data.for_evaluation(split, required=True)
        job.data.compare(sets)
        replica = job.build_replica()
        replica.distribute(weights, wrap=job.settings.shards)
        if not wanted.layers:
            names = sorted(layer_names(replica.model), key=lambda name: name.count("."))
            outermost = ", ".join(names[:30])
            raise InputError(f"mode=extract needs features.layers=[...]. The outermost layers are: {outermost}.")
        layers = list(select(replica.model, wanted.layers))
        job.open_reports()
        folder = job.out / ("features" if split == "val" else f"features-{_safe(split)}")
        log.info(f"The features of the split {split!r} go to {folder}.")
        for name, batches in sets.by_name.items():
            files = FeatureFiles(folder / _safe(name or ""))
            with contextlib.closing(files), sets.in_hand(job.recipe, name), replica.evaluating():
                for local_batches in batches.read():
                    features = _features(replica, local_batches, layers, wanted)
                    on_main(job.group, "writing the features", functools.partial(files.append, features))
                files.finish()


def _features(
    replica: Replica, local_batches: list[Microbatch], layers: list[str], wanted: Features
) -> dict[str, Tensor]:
    """One global batch's, on rank 0."""
    recipe = replica.recipe
    pool = functools.partial(tree.map_tensors, functools.partial(_pooled, wanted))

    def capture(turn: int) -> dict[str, Tree]:
        with capturing(select(replica.model, layers), pool) as captured:
            replica.infer(recipe.predict if defines(recipe, "predict") else recipe.loss, local_batches[turn])
        return captured

    by_turn = replica.in_turn(capture)
    own = {}
    with shared_errors(replica.group, _CHECK):
        for turn, captured in by_turn.items():
            own[turn] = _by_name(captured)
            # A glob may match layers that are never called, but a name must give something.
            named = [wanted.layers] if isinstance(wanted.layers, str) else wanted.layers
            _require_tensors(captured, [layer for layer in layers if layer in named or not own[turn]])
            _require_a_row_per_sample(own[turn], len(local_batches[turn].index) or 1)
    handshake(replica.group, _CHECK)
    return rows_on_main(
        replica, own, local_batches, "A layer must give one row per sample (features.pool=mean evens out sizes)"
    )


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
    """An output with several tensors, such as a pyramid, gives `layer.key` for each."""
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


class FeatureFiles:
    """They grow as .partial files, and get their names when all are whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.arrays: dict[str, NpyAppendArray] = {}

    def append(self, features: dict[str, Tensor]) -> None:
        if not self.arrays:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.arrays = {
                name: NpyAppendArray(self._path(name, "partial"), delete_if_exists=True) for name in features
            }
        odd = self.arrays.keys() ^ features.keys()
        if odd:
            raise InputError(f"layer {min(odd)!r} runs for some batches only, so it has no row for every sample.")
        for name, rows in features.items():
            array = self.arrays[name]
            try:
                array.append(np.ascontiguousarray(rows.numpy()))
            except ValueError:
                raise InputError(
                    f"layer {name!r} gave rows of shape {array.shape[1:]}, then {tuple(rows.shape[1:])}. Set "
                    "features.pool=mean, with features.channel_dim=-1 where the channels come last."
                ) from None

    def finish(self) -> None:
        for name, array in self.arrays.items():
            array.close()
            self._path(name, "partial").replace(self._path(name, "npy"))
            log.info(f"Wrote {self._path(name, 'npy')}: {array.shape}")

    def close(self) -> None:
        for name, array in self.arrays.items():
            array.close()
            self._path(name, "partial").unlink(missing_ok=True)

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{_safe(name)}.{suffix}"


def _safe(name: str) -> str:
    return "".join(letter if letter.isalnum() or letter in "#._- " else quote(letter, safe="") for letter in name)
