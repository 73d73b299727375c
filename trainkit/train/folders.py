"""The run's folder: one name for all ranks, one job at a time, one log."""

import contextlib
import errno
import fcntl
import itertools
import logging
import time
import uuid
from pathlib import Path

from trainkit.comm import world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import on_main, share
from trainkit.errors import InputError, name_ranks
from trainkit.train import files
from trainkit.train.report import Console

log = logging.getLogger("trainkit")
log.propagate = False  # a job's lines appear once, whatever the root logger does
log.addHandler(logging.NullHandler())
_folders_made = itertools.count()


def new_folder(name: str) -> Path:
    """A new folder under runs/, the same on all ranks, and the same again after a torchrun restart."""
    number = next(_folders_made)

    def make() -> Path:
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            with contextlib.suppress(FileExistsError):
                _make_folder(path.parent)
                path.mkdir()
                break
        if (first := Path(world.remember(f"out/{number}", str(path)))) != path:
            path.rmdir()
        return first

    return on_main("choosing a folder", make)


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"can't make the folder {path}: {error.strerror}. Choose another out.") from None


def holds_training(out: Path) -> bool:
    return any((out / name).exists() for name in ("checkpoints", "model.pt", "train.log"))


def occupy(folder: Path, mode: str, stack: contextlib.ExitStack) -> None:
    """Lock the folder and log to it, until `stack` closes. Only rank 0 calls it, so only its lines appear."""
    _make_folder(folder)
    try:
        lock = stack.enter_context(open(folder / ".lock", "a"))  # noqa: SIM115
    except OSError as error:
        raise InputError(f"can't write to {folder}: {error.strerror}. Choose another out.") from None
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it goes with the process, and workers don't inherit it
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # anything else: a file system without locks
            raise InputError(f"another job is using {folder}. Wait for it, or choose another out.") from None
    file, console = logging.FileHandler(folder / f"{mode}.log", encoding="utf-8"), Console(None)
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    stack.callback(file.close)
    console.setLevel(logging.INFO)
    log.setLevel(logging.DEBUG)
    for handler in (file, console):
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)


def check_shared(out: Path) -> None:
    """Rank 0 alone reads and writes the folder. But after a restart, rank 0 may be on another machine."""
    call = Call("probing the folder")
    probe = out / share(call, f".probe-{uuid.uuid4().hex}")[0]
    on_main(call.what, probe.touch)
    seen, newest = zip(*share(call, (probe.exists(), [path.name for path in files.checkpoints(out)][-1:])))
    on_main(call.what, probe.unlink)
    blind = [rank for rank, visible in enumerate(seen) if not visible]
    if ahead := [rank for rank in blind if newest[rank] > newest[0]]:
        raise InputError(
            f"{out} isn't on a shared file system, and the newest checkpoint is on the machine of "
            f"{name_ranks(ahead)}, where rank 0 can't read it. Copy the folder to shared storage and set out to that."
        )
    if blind:
        log.warning(
            f"{name_ranks(blind)} can't see {out}. Without a shared file system, a resume needs rank 0 on this machine."
        )
