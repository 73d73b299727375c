"""Weights and checkpoints on disk: written whole or not at all, and read without running code from the file."""

import io
import logging
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit.errors import InputError, missing_path

log = logging.getLogger("trainkit")
FORMAT = 1
KEEP = 2  # checkpoints: the newest, and one to fall back on


def save(value: Any, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # the new name must be on disk before an older checkpoint goes
        finally:
            os.close(folder)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        partial.unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise InputError(
            f"can't write {path}: {cause}. Earlier checkpoints are whole; make room and run again."
        ) from error


def load(path: Path) -> Any:
    if not path.is_file():
        raise missing_path("weights", path)
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # torch.load doesn't look at the checksums. They are 0 where a user turned them off.
                if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                    raise ValueError(f"{name} has a wrong checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:
        reason = (
            "it holds more than tensors and plain data" if "eights only" in str(error) else str(error).split(". ")[0]
        )
        raise InputError(f"can't read {path}: {reason or 'it is empty'}.") from error


def require_storable(value: Any, name: str) -> None:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{name} may hold only tensors, numbers, text, lists and dicts, not {found[1] if found else error}."
        ) from None


def checkpoints(out: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in (out / "checkpoints").glob("step-*.pt") if path.stem[5:].isdigit()]
    return sorted(found, key=lambda path: int(path.stem[5:]))


def save_checkpoint(state: dict[str, Any], out: Path) -> None:
    for name, value in state["model"].items():
        if isinstance(value, torch.Tensor) and value.isnan().any():
            raise InputError(
                f"{name} holds NaN after step {state['step']}, so nothing was saved. The losses were finite, but a "
                "gradient wasn't: look for a square root, norm or logarithm at 0."
            )
    (out / "checkpoints").mkdir(exist_ok=True)
    save({"format": FORMAT, **state}, out / "checkpoints" / f"step-{state['step']:08d}.pt")
    for old in [*checkpoints(out)[:-KEEP], *(out / "checkpoints").glob("*.partial")]:
        old.unlink()


def load_checkpoint(out: Path) -> dict[str, Any] | None:
    """The newest one that is whole, or None in a folder where no training has been saved."""
    damaged: dict[Path, Exception] = {}
    for path in reversed(checkpoints(out)):
        try:
            state = load(path)
            if not isinstance(state, dict) or "format" not in state:
                raise InputError(f"{path} is no checkpoint.")
        except InputError as error:
            damaged[path] = error
            continue
        if state["format"] > FORMAT:
            raise InputError(
                f"{path} has format {state['format']}, and this trainkit reads up to {FORMAT}. Upgrade it."
            )
        for bad, reason in damaged.items():
            log.warning(f"A checkpoint is damaged, so the run falls back to {path.name}: {reason}")
            bad.replace(bad.with_suffix(".damaged"))
        return state
    if damaged:
        raise InputError(f"every checkpoint in {out} is damaged; {next(iter(damaged.values()))} Choose another out.")
    if (out / "model.pt").exists():
        raise InputError(
            f"{out} holds a model.pt but no checkpoint to resume. Choose another out; "
            f"weights={out / 'model.pt'} starts from it."
        )
    return None


def export(state: dict[str, Any], out: Path, best: bool) -> None:
    """The files that users load: they follow the checkpoint, so a resume can always write them again."""
    if state["recipe"]:
        save(state["recipe"], out / "recipe.pt")
    if best and state["best"]:
        save(state["best"]["model"], out / "best.pt")
    save(state["model"], out / "model.pt")


def load_weights(path: Path) -> tuple[Mapping[str, Any], Any]:
    """A state dict, and the recipe's state that lies beside it. A run's folder and a checkpoint serve too."""
    path = path / "model.pt" if path.is_dir() else path
    weights = load(path)
    if isinstance(weights, dict) and {"format", "model", "recipe"} <= weights.keys():
        return weights["model"], weights["recipe"]
    if not isinstance(weights, Mapping) or not any(isinstance(value, torch.Tensor) for value in weights.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), ...).")
    beside = path.with_name("recipe.pt")
    return weights, load(beside) if beside.is_file() else {}


def fill(model: nn.Module, weights: Mapping[str, Any], source: object) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        problems = [line.strip()[:200] for line in str(error).splitlines()[1:]]
        raise InputError(
            f"{source} doesn't fit the model. Give the recipe the settings in that run's config.yaml.\n  "
            + "\n  ".join(problems[:3] + ["..."] * (len(problems) > 3))
        ) from None
