"""`mode=extract`: a .npy file for each layer, with a row per sample, written as the batches come."""

import contextlib
import logging
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from trainkit import tree
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange, on_main, shared_errors
from trainkit.errors import InputError
from trainkit.nn.capture import capture, layer_names, select
from trainkit.train.engine import Engine
from trainkit.train.evaluate import rows_on_main
from trainkit.train.job import Job
from trainkit.train.recipe import defines
from trainkit.train.settings import Features

log = logging.getLogger("trainkit")
_CHECK = Call("checking the features")


class Rows:
    """A .npy file that grows. NumPy leaves room in the header for the final number of rows."""

    def __init__(self, folder: Path, name: str, first: np.ndarray) -> None:
        safe = "".join(letter if letter.isalnum() or letter in "#._- " else quote(letter, safe="") for letter in name)
        self.name, self.path = name, folder / f"{safe}.npy"
        self.count, self.shape, self.dtype = 0, first.shape[1:], first.dtype
        self.file = open(folder / f"{safe}.partial", "wb")  # noqa: SIM115
        self._write_header()

    def _write_header(self) -> None:
        header = {
            "descr": np.lib.format.dtype_to_descr(self.dtype),
            "fortran_order": False,
            "shape": (self.count, *self.shape),
        }
        np.lib.format.write_array_header_1_0(self.file, header)

    def append(self, rows: np.ndarray) -> None:
        if rows.shape[1:] != self.shape:
            raise InputError(
                f"layer {self.name!r} gave rows of shape {self.shape}, then {rows.shape[1:]}. Set features.pool=mean, "
                "with features.channel_dim=-1 where the channels come last."
            )
        self.file.write(rows.astype(self.dtype, copy=False).tobytes())
        self.count += len(rows)

    def finish(self) -> None:
        self.file.seek(0)
        self._write_header()
        self.file.close()
        Path(self.file.name).replace(self.path)

    def discard(self) -> None:
        self.file.close()
        Path(self.file.name).unlink(missing_ok=True)


def run_extract(job: Job, wanted: Features) -> None:
    def pool(feature: Tensor) -> Tensor:
        feature = feature.float() if feature.dtype in (torch.bfloat16, torch.float16) else feature
        if wanted.pool == "none" or feature.dim() <= 2:
            return feature
        if not wanted.channel_dim % feature.dim() > 0 or abs(wanted.channel_dim) >= feature.dim():
            raise InputError(
                f"features.channel_dim={wanted.channel_dim} is no channel of the shape {tuple(feature.shape)}."
            )
        flat = feature.movedim(wanted.channel_dim, 1).flatten(2)
        return flat.amax(2) if wanted.pool == "max" else (flat if flat.is_floating_point() else flat.float()).mean(2)

    with job.running(), contextlib.ExitStack() as stack:
        load = job.read_weights(required=True)
        loader = job.loader(wanted.split, required=True)
        assert loader is not None
        engine = Engine(job.recipe, job.settings, load, wrap=job.settings.strategy == "fsdp")
        if not wanted.layers:
            names = sorted(layer_names(engine.model), key=lambda name: name.count("."))
            raise InputError(
                f"mode=extract needs features.layers=[...]. The outermost layers are: {', '.join(names[:30])}."
            )
        layers = list(select(engine.model, wanted.layers))
        job.open_reports()
        method = job.recipe.predict if defines(job.recipe, "predict") else job.recipe.loss
        folder, outputs = job.out / "features", dict[str, Rows]()

        def write(joined: dict[str, Tensor]) -> None:
            if not outputs:
                folder.mkdir(exist_ok=True)
                for name, rows in joined.items():
                    outputs[name] = Rows(folder, name, rows.numpy())
                    stack.callback(outputs[name].discard)
            for name in outputs.keys() ^ joined.keys():
                raise InputError(f"layer {name!r} runs for some batches only, so it has no row for every sample.")
            for name, rows in joined.items():
                outputs[name].append(rows.numpy())

        with engine.evaluating():
            for (part,) in loader._steps():
                with capture(engine.model, layers, lambda output: tree.map_tensors(pool, output)) as features:
                    engine.infer(method, part)
                with shared_errors(_CHECK):
                    mine = _by_name(features, len(part.index) or 1, layers, wanted.layers)
                exchange(_CHECK)
                joined = rows_on_main(
                    mine, part, "A layer must give one row per sample (features.pool=mean evens out sizes)"
                )
                on_main("writing the features", lambda: write(joined))  # noqa: B023
        for rows in outputs.values():
            rows.finish()
            log.info(f"Wrote {rows.path}: {(rows.count, *rows.shape)}")


def _by_name(features: dict[str, Any], samples: int, layers: list[str], asked: Any) -> dict[str, Tensor]:
    """An output with several tensors, such as a pyramid, gives `layer.key` for each."""
    named = {".".join(map(str, path)): leaf for path, leaf in tree.leaves(features) if isinstance(leaf, Tensor)}
    for layer in layers:  # a glob may match layers that are never called, but a name must give something
        if not tree.tensors(features.get(layer)) and (layer in asked or not named):
            raise InputError(
                f"layer {layer!r} gave no tensor: it isn't called in evaluation. Choose a layer inside it or before it."
            )
    for name, rows in named.items():
        if rows.dim() == 0 or len(rows) != samples:
            raise InputError(
                f"the rows of layer {name!r} aren't samples: "
                f"it gave the shape {tuple(rows.shape)} for {samples} samples. "
                "They may be points, nodes or boxes. Choose a layer after the pooling, "
                "or use trainkit.capture in your own loop."
            )
    return named
