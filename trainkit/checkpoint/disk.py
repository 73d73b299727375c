"""Reads, writes and removes files in a way that outlasts a file system's faults, or else names them.

A network file system fails a read now and then, and a bucket's mount may lack renaming or locks. None of that says
anything about a checkpoint's bytes, so none of it is reported as damage.
"""

import contextlib
import errno
import fcntl
import io
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar

from trainkit.errors import Damaged, InputError

T = TypeVar("T")
PAUSES = (0.2, 1.0)  # seconds before each further try of a read
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _File(io.FileIO):
    """Remembers a read that has failed. zipfile and torch.load would hide it, or take it for a file's wrong content."""

    failure: OSError | None = None

    def readinto(self, buffer: Any) -> int | None:
        return self._remembering(super().readinto, buffer)

    def readall(self) -> bytes:
        return self._remembering(super().readall)

    def _remembering(self, read: Callable[..., T], *args: object) -> T:
        try:
            return read(*args)
        except OSError as error:
            self.failure = error
            raise


def read(path: Path, parse: Callable[[BinaryIO], T]) -> T:
    """Return `parse(file)`, from a try in which no read has failed."""

    def attempt() -> T:
        with _File(path) as file:
            try:
                return parse(io.BufferedReader(file))
            finally:
                if file.failure:
                    raise file.failure

    try:
        return _retrying(path, attempt)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None


def names_in(folder: Path) -> list[str]:
    """List a folder, which needn't exist. `glob` would take one that can't be read for an empty one."""
    try:
        return _retrying(folder, lambda: os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _retrying(path: Path, attempt: Callable[[], T]) -> T:
    for pause in (0, *PAUSES):
        time.sleep(pause)
        try:
            return attempt()
        except (FileNotFoundError, NotADirectoryError):
            raise
        except OSError as error:
            reason = error.strerror or error
    raise InputError(f"can't read {path}: {reason}. Nothing was changed; run again when it can be read.")


def cannot_write(path: Path, cause: BaseException) -> InputError:
    is_full = any(os.strerror(number) in str(cause) for number in _FULL)  # safetensors' errors have only the words
    remedy = "make room and run again" if is_full else "run again when it can be written"
    return InputError(f"can't write {path}: {cause}. Earlier checkpoints are whole; {remedy}.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


def write_text(path: Path, text: str) -> None:
    """Replace a small file at once, so that a full disk leaves the old one whole."""
    partial = partial_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    """Name an unfinished folder, anew each time: on NFS, another machine may still know what an old name led to."""
    return path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so that none is left half empty under its own name."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    if path.suffix != ".partial":
        path = path.replace(partial_name(path))
    shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that a reader has open, until the next try


def try_lock(file: IO[Any]) -> bool:
    """Lock an open file, unless another process has. On a file system without locks, nobody has."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def require_writable(folder: Path, renames_folders: bool = False, changes_modes: bool = False) -> None:
    """Do in `folder` all that a save will, so that a job is refused before its work and not after it."""
    first, second = partial_name(folder / ".probe"), partial_name(folder / ".probe")
    what = "write a file"
    try:
        first.write_bytes(b"1")
        second.write_bytes(b"2")
        sync(first)
        sync(folder)
        what = "rename a file"
        os.replace(first, second)
        if changes_modes:
            what = "change a file's permissions"
            os.chmod(second, folder.stat().st_mode & 0o666)
        second.unlink()
        if renames_folders:
            what = "rename a folder"
            first.mkdir()
            os.replace(first, second)
    except OSError as error:
        remedy = "Make room" if error.errno in _FULL else "Choose an out on a file system that can"
        raise InputError(f"can't {what} in {folder}, which saving needs: {error.strerror}. {remedy}.") from None
    finally:
        with contextlib.suppress(OSError):
            remove(first)
            remove(second)
