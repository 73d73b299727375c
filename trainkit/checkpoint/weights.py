"""Finds and reads the weights that a job starts from: a file, a run, or a Hugging Face folder or name.

Rank 0 reads a file of `torch.save`, and sends it to the others. Safetensors files are mapped by each rank that can see
them, so that it later reads only its own shards. fill.py puts the weights into a model.
"""

import copy
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainkit import fingerprint
from trainkit.checkpoint import chunk_files, io, listing, sharded
from trainkit.collectives.objects import load_on_main, main_first
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, on_main
from trainkit.comm.transport import as_bytes
from trainkit.errors import Damaged, InputError, missing_path, override
from trainkit.parallel.chunks import Chunked

_READING = "reading the weights"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_KEYS = ("model", "recipe", "best", "ema", "eval_weights")  # of a checkpoint


class Weights(NamedTuple):
    model: Mapping[str, Any]  # a state dict, whose tensors may be `Chunked`
    recipe: dict[str, Any]  # the state that was saved with them, such as the classes
    source: Path


def read(group: Group, path: Path, averaged: bool) -> Weights:
    """Read the weights on every rank. With `averaged`, a run or checkpoint gives those of `train.ema`, if any."""
    if on_main(group, _READING, lambda: is_hub_name(path)):
        with main_first():
            path = _download(path)
    if on_main(group, _READING, lambda: _sharded_run_of(path)):
        is_seen = all(all_gather_values(group, Call(_READING), _sharded_run_of(path) is not None))
        if is_seen:
            return _read_sharded(group, path, averaged)
        return load_on_main(group, _READING, lambda: _read_sharded(Group(), path, averaged))

    source = on_main(group, _READING, lambda: _file_in(path, averaged) if path.is_dir() else path)
    if not source.name.endswith((".safetensors", ".safetensors.index.json")):
        return load_on_main(group, _READING, lambda: _read_torch_file(source, averaged))
    recipe = load_on_main(group, _READING, lambda: _recipe_state_beside(source))
    own_source = path / source.name if path.is_dir() else path  # each machine may have downloaded it elsewhere
    return Weights(_read_safetensors(group, own_source), recipe, own_source)


# ---- Hugging Face ----


def is_hub_name(path: Path) -> bool:
    """Tell whether a path names a model on Hugging Face. `runs/mistyped` doesn't, if there is a folder `runs`."""
    looks_like_one = _HUB_NAME.fullmatch(path.as_posix()) and path.suffix not in _SUFFIXES
    return bool(looks_like_one) and not Path(path.parts[0]).exists()


def _download(name: Path) -> Path:
    import huggingface_hub

    wanted = ["config.json", "model*.safetensors*", "diffusion_pytorch_model.safetensors"]
    try:
        return Path(huggingface_hub.snapshot_download(name.as_posix(), allow_patterns=wanted))
    except Exception as error:  # its kind depends on the version's HTTP client
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{missing_path('weights', name)} Hugging Face gives no such model either: {reason}") from None


def _file_in(folder: Path, averaged: bool) -> Path:
    names = ["model.pt", "model.safetensors", "model.safetensors.index.json"]
    for name in ["ema.pt", *names] if averaged else names:
        if (folder / name).is_file():
            return folder / name
    for pattern in ("*.safetensors.index.json", "*.safetensors", "pytorch_model.bin"):
        found = list(folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{folder} holds several files of weights. Name one: {override('weights', min(found))}")
    raise InputError(f"weights: {folder / 'model.pt'} doesn't exist, and the folder holds no safetensors file.")


def _read_safetensors(group: Group, source: Path) -> Mapping[str, Any]:
    """Map the files on each rank. If some rank lacks them, or has others under their names, rank 0 sends its own."""
    try:
        own = _mapped(source)
    except (InputError, OSError):
        own = None
    starts = [as_bytes(chunk.values)[:256] for tensor in (own or {}).values() for chunk in tensor.chunks]
    digests = all_gather_values(group, Call(_READING), own and fingerprint.digest([list(own), starts]))
    if not own or len(set(map(str, digests))) > 1:
        own = load_on_main(group, _READING, lambda: _mapped(source))
    return {name: tensor.chunks[0].values if len(tensor.chunks) == 1 else tensor for name, tensor in own.items()}


def _mapped(source: Path) -> dict[str, Chunked]:
    if not source.is_file():
        raise missing_path("weights", source)
    if source.suffix != ".json":
        return chunk_files.read([source])
    try:
        names = set(json.loads(source.read_bytes())["weight_map"].values())
        files = [source.with_name(name) for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"can't read {source}: it is damaged, or no index of safetensors files.") from None
    return chunk_files.read(files)


# ---- Runs ----


def _read_torch_file(path: Path, averaged: bool) -> Weights:
    if not path.is_file():
        raise missing_path("weights", path)
    try:
        content = io.load(path)
    except Damaged as error:
        others = [each for each in listing.paths_in(sharded.run_of(path)) if each != path]
        if not others:
            raise
        remedy = f"For the model of step {listing.step_of(others[-1])}, give {others[-1]} as the weights."
        raise Damaged(f"{error} {remedy}") from None
    if isinstance(content, dict) and {"format", "model", "recipe"} <= content.keys():
        return Weights(averaged_model(content) if averaged else plain_model(content), content["recipe"], path)
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), ...).")
    return Weights(content, _recipe_state_beside(path), path)


def _recipe_state_beside(path: Path) -> dict[str, Any]:
    beside = path.with_name("recipe.pt")
    return io.load(beside) if beside.is_file() else {}


def _sharded_run_of(path: Path) -> Path | None:
    """Find the run of format 2 that `path` names. It has no model.pt, best.pt or ema.pt, but takes those names."""
    if sharded.is_checkpoint(path):
        return sharded.run_of(path)
    run = path.parent if path.stem in ("model", "best", "ema") and not path.exists() else path
    return run if listing.is_sharded_run(run) else None


def _read_sharded(group: Group, path: Path, averaged: bool) -> Weights:
    run = _sharded_run_of(path)
    assert run is not None
    if sharded.is_checkpoint(path):
        source, state = path, sharded.read(group, path, _KEYS)
    else:
        newest = listing.read_newest(group, run, _KEYS)
        assert newest is not None
        for damage in newest.damaged.values():
            raise InputError(
                f"the newest checkpoint of {run} is damaged: {damage} For the older model of step "
                f"{listing.step_of(newest.path)}, give {newest.path} as the weights."
            )
        source, state = newest.path, newest.state

    part = path.stem if path not in (run, source) else "ema" if averaged and "ema" in state else "model"
    if not state.get(part) and part != "model":
        reason = "hasn't been evaluated" if part == "best" else "has no train.ema"
        raise InputError(f"weights: there is no {path}, since the run {reason}.")
    if part == "best":
        return Weights(state["best"]["model"], state["recipe"], source)
    return Weights(averaged_model(state) if part == "ema" else plain_model(state), state["recipe"], source)


def plain_model(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give what model.pt holds. With a schedule-free optimiser, that is its eval weights."""
    return _replaced(checkpoint["model"], checkpoint.get("eval_weights", {}))


def averaged_model(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    return _replaced(plain_model(checkpoint), checkpoint.get("ema", {}))


def _replaced(model: Any, others: Mapping[str, Any]) -> Mapping[str, Any]:
    state = copy.copy(model)
    for name, tensor in others.items():
        if name in state:
            state[name] = tensor.to(state[name].dtype) if isinstance(tensor, Tensor) else tensor
    return state
