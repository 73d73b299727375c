"""`mode=export`: rebuilds the trained model in one piece on rank 0, and has the recipe write it out for deployment."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from trainkit import world
from trainkit.checkpoint import disk
from trainkit.checkpoint.fill import fill
from trainkit.checkpoint.run_config import settings_beside
from trainkit.checkpoint.weights import Weights
from trainkit.comm.handshake import on_main
from trainkit.data import rng
from trainkit.device import CPU
from trainkit.errors import InputError
from trainkit.parallel.chunks import Chunked
from trainkit.train.config import Settings
from trainkit.train.job import Job
from trainkit.train.meta import MetaModel, is_on_meta
from trainkit.train.recipe import Recipe, defines
from trainkit.train.replica import build_model

log = logging.getLogger("trainkit")


def export(recipe: Recipe, weights: str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Run `Recipe.export` on `weights`, a file or a run. Every rank must call it, and gets the output folder."""
    return run_export(Job(recipe, Settings(), "export", out, weights))


def run_export(job: Job) -> Path:
    recipe = job.recipe
    if not defines(recipe, "export"):
        raise InputError(
            f"mode=export needs {type(recipe).__name__}.export(self, model, folder), which writes the files. "
            "trainkit.load gives the model in Python."
        )
    with job.running():
        weights = job.read_weights(required=True)
        assert weights is not None
        folder = job.out / "export"

        def write() -> None:
            seed = job.settings.seed if job.config else settings_beside(weights.source).get("seed", 0)
            with _replacing(folder) as partial, world.alone():
                recipe.export(trained_model(recipe, weights, seed), partial)

        on_main(job.group, "Recipe.export", write)
        log.info(f"Done. The files are in {folder}")
    return folder


@contextlib.contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Give an empty folder, which takes the place of `folder` unless the block raises."""
    if folder.is_symlink():
        folder = folder.resolve()
    disk.require_writable(folder.parent, renames_folders=True)
    partial = disk.partial_name(folder)
    earlier = partial.with_suffix(".old")
    partial.mkdir()
    try:
        yield partial
    except BaseException:
        disk.remove(partial)
        raise
    with disk.writing(folder):
        if folder.exists():
            folder.replace(earlier)
        partial.replace(folder)
        for path in list(earlier.rglob("*")):
            if path.is_file() and (folder / path.relative_to(earlier)).is_file():
                path.unlink()
    if any(path.is_file() for path in earlier.rglob("*")):  # they may be the user's, or would be loaded with the model
        log.info(f"The files of {folder} that this export doesn't replace are now in {earlier}.")
    else:
        disk.remove(earlier)


def trained_model(recipe: Recipe, weights: Weights, seed: int) -> nn.Module:
    """Build the whole model with its weights, on the CPU and in eval mode. The recipe has its saved state already."""
    with world.alone(), rng.borrowed():
        try:
            model = build_model(recipe, CPU, seed)
        except AttributeError:  # it needs what `dataset` finds out, as in training. Otherwise the data isn't needed
            rng.seed_alike(CPU, seed, "dataset", "train")
            recipe.dataset("train")
            model = build_model(recipe, CPU, seed)
    dtypes = {value.dtype for value in weights.model.values() if isinstance(value, (Tensor, Chunked))}
    if {dtype for dtype in dtypes if dtype.is_floating_point} == {torch.float64}:
        model.double()
    if is_on_meta(model):
        MetaModel(model, recipe.init_weights, seed).materialise(CPU, weights)
    else:
        fill(model, weights)
    return model.cpu().eval()
