"""Manages the folder that a run writes to.

All ranks must agree on its name, also after torchrun has restarted them. A lock keeps a second job out. The folder also
holds the job's one log.
"""

import contextlib
import fcntl
import itertools
import logging
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from trainkit import world
from trainkit.checkpoint import disk, listing
from trainkit.comm import launcher
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, on_main
from trainkit.errors import InputError, name_ranks
from trainkit.metrics.reporter import Console, LogFile

log = logging.getLogger("trainkit")
log.propagate = False  # a job's lines appear once, whatever the root logger does
log.addHandler(logging.NullHandler())
_choices_made = itertools.count()


def lasting_choice(group: Group, what: str, choose: Callable[[], str]) -> str:
    """Give rank 0's choice on all ranks, and the same again after torchrun has restarted them."""
    call = Call(f"choosing {what}")
    key = f"trainkit-choice-{next(_choices_made)}"
    recalled = [text for text in all_gather_values(group, call, launcher.recall(key, world.lasting_store())) if text]
    choice = recalled[0] if recalled else on_main(group, call.what, choose)
    launcher.remember(key, choice, world.lasting_store())
    return choice


def new_folder(group: Group, name: str) -> Path:
    return Path(lasting_choice(group, "a folder", lambda: str(_make_new_folder(name))))


def _make_new_folder(name: str) -> Path:
    _make_folder(Path("runs"))
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path("runs", stem)
    for attempt in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
        path = Path("runs", f"{stem}-{attempt}")
    return path


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"can't make the folder {path}: {error.strerror}. Choose another out.") from None


def holds_training(out: Path) -> bool:
    return any((out / name).exists() for name in ("checkpoints", "model.pt", "train.log"))


def folder_of(mode: str, out: Path, has_training: bool) -> Path:
    """Give the folder for a mode's files, which in a training run is a subfolder. export/ is the model's alone."""
    return out / ("exporting" if mode == "export" else mode) if has_training and mode != "train" else out


def occupy(folder: Path, mode: str, stack: contextlib.ExitStack) -> None:
    """Lock the folder and log to it, until `stack` closes. Only rank 0 calls it, so only its lines appear."""
    _make_folder(folder)
    _lock(folder, stack)
    file = LogFile(folder / f"{mode}.log", encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    stack.callback(file.close)
    console = Console(logging.INFO)
    log.setLevel(logging.DEBUG)
    for handler in (file, console):
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)


def _lock(folder: Path, stack: contextlib.ExitStack) -> None:
    """Lock the folder against other jobs. The lock goes with the process, however that ends."""
    try:
        file = stack.enter_context((folder / ".lock").open("a"))
    except OSError as error:
        raise InputError(f"can't write to {folder}: {error.strerror}. Choose another out.") from None
    if not disk.try_lock(file):
        raise InputError(f"another job is using {folder}. Wait for it, or choose another out.")

    @stack.callback
    def unlock() -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # closing isn't enough while a forked worker has the file too


def check_shared(group: Group, out: Path) -> list[int]:
    """List the ranks that can't see the folder. Only rank 0 needs it for format 1, but may move to another machine."""
    call = Call("probing the folder")
    probe = out / on_main(group, call.what, lambda: f".probe-{uuid.uuid4().hex}")
    on_main(group, call.what, disk.writing(out)(probe.touch))
    own_newest = max((path.name for path in listing.paths_in(out)), default="")
    sees_probe, newest = zip(*all_gather_values(group, call, (probe.exists(), own_newest)))
    on_main(group, call.what, probe.unlink)

    blind = [rank for rank in range(group.size) if not sees_probe[rank]]
    ahead = [rank for rank in blind if newest[rank] > newest[0]]
    if ahead:
        raise InputError(
            f"{out} isn't on a shared file system, and the newest checkpoint is on the machine of "
            f"{name_ranks(ahead)}, where rank 0 can't read it. Copy the folder to shared storage and set out to that."
        )
    if blind:
        log.warning(
            f"{name_ranks(blind)} can't see {out}. Without a shared file system, a resume needs rank 0 on this machine."
        )
    return blind


def require_shared(out: Path, blind: list[int]) -> None:
    if blind:
        raise InputError(
            f"{name_ranks(blind)} can't see {out}, and each rank writes and reads its own part of a sharded "
            "checkpoint. Put out on a shared file system, or start a new run with train.sharded_checkpoints=false."
        )
