"""Finds a run's checkpoints, of either format, and reads the newest one that isn't damaged."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.checkpoint import disk, io, sharded
from trainkit.collectives.objects import load_on_main
from trainkit.comm.group import Group
from trainkit.comm.handshake import on_main
from trainkit.errors import Damaged, InputError

State = dict[str, Any]


class Newest(NamedTuple):
    path: Path
    state: State
    damaged: dict[Path, Damaged]  # those that are newer, the newest first


def path_of(out: Path, step: int, is_sharded: bool) -> Path:
    return out / "checkpoints" / f"step-{step:08d}{'' if is_sharded else '.pt'}"


def paths_in(out: Path) -> list[Path]:
    """List a run's checkpoints, the oldest first."""
    folder = out / "checkpoints"
    paths = [folder / name for name in sorted(disk.names_in(folder)) if re.fullmatch(r"step-[0-9]+(\.pt)?", name)]
    return sorted(paths, key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def is_sharded_run(out: Path) -> bool:
    """Tell whether a run's newest checkpoint has format 2. There is then no model.pt."""
    return any(not path.suffix for path in paths_in(out)[-1:])


def read_newest(group: Group, out: Path, keys: Collection[str] | None = None) -> Newest | None:
    """Read the newest sound checkpoint on every rank, or give None without any. Of format 2, only `keys` are read."""
    damaged: dict[Path, Damaged] = {}
    for path in reversed(on_main(group, "looking for checkpoints", lambda: paths_in(out))):
        try:
            state = _read(group, path, keys)
        except Damaged as error:
            damaged[path] = error
            continue
        return Newest(path, state, damaged)
    if damaged:
        newest_reason = next(iter(damaged.values()))
        raise InputError(f"every checkpoint in {out} is damaged; {newest_reason} Restore it, or use another folder.")
    return None


def _read(group: Group, path: Path, keys: Collection[str] | None) -> State:
    if not path.suffix:
        return sharded.read(group, path, keys)
    state = load_on_main(group, "reading the checkpoint", lambda: io.load(path))
    if not isinstance(state, dict) or "format" not in state:
        raise Damaged(f"{path} is no checkpoint.")
    io.require_known_format(path, state["format"], known=1)
    return state
