"""Finds a run's checkpoints, of either format, and reads the newest one that isn't damaged."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.checkpoint import io, sharded
from trainkit.collectives.objects import load_on_main
from trainkit.comm.group import Group
from trainkit.comm.handshake import on_main
from trainkit.comm.notices import warn_once
from trainkit.errors import InputError

State = dict[str, Any]


class Newest(NamedTuple):
    path: Path
    state: State
    damaged: list[Path]  # those that are newer


def path_of(out: Path, step: int, is_sharded: bool) -> Path:
    return out / "checkpoints" / f"step-{step:08d}{'' if is_sharded else '.pt'}"


def paths_in(out: Path) -> list[Path]:
    """A run's checkpoints, the oldest first."""
    steps = {}
    for path in sorted((out / "checkpoints").glob("step-*")):
        step = path.stem.removeprefix("step-")
        if step.isdigit() and (path.suffix == ".pt" or sharded.is_checkpoint(path)):
            steps[path] = int(step)
    return sorted(steps, key=steps.__getitem__)


def is_sharded_run(out: Path) -> bool:
    """Whether its newest checkpoint has format 2. There is then no model.pt."""
    return any(path.is_dir() for path in paths_in(out)[-1:])


def read_newest(group: Group, out: Path, keys: Collection[str] | None = None) -> Newest | None:
    """On every rank. None if there is no checkpoint. Of format 2, only those `keys` are read."""
    damaged: dict[Path, InputError] = {}
    for path in reversed(on_main(group, "looking for checkpoints", lambda: paths_in(out))):
        try:
            state = _read(group, path, keys)
        except InputError as error:
            damaged[path] = error
            continue
        require_known_format(path, state)
        for reason in damaged.values():
            warn_once(f"A checkpoint is damaged, so the run falls back to {path.name}: {reason}")
        return Newest(path, state, list(damaged))
    if damaged:
        newest_reason = next(iter(damaged.values()))
        raise InputError(f"every checkpoint in {out} is damaged; {newest_reason} Restore it, or choose another out.")
    return None


def _read(group: Group, path: Path, keys: Collection[str] | None) -> State:
    if not path.suffix:
        return sharded.read(group, path, keys)
    state = load_on_main(group, "reading the checkpoint", lambda: io.load(path))
    if not isinstance(state, dict) or "format" not in state:
        raise InputError(f"{path} is no checkpoint.")
    return state


def require_known_format(path: Path, state: State) -> None:
    known = 1 if path.suffix else sharded.FORMAT
    if state["format"] > known:
        raise InputError(f"{path} has format {state['format']}, and this trainkit reads up to {known}. Upgrade it.")
