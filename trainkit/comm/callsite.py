"""Finds the line of the user's code that a collective was called from, so that a report can name it.

It walks up the stack, past the frames whose module belongs to trainkit, torch or Python's own machinery.
"""

import functools
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType

from trainkit import compat

_LIBRARIES = {"trainkit", "torch", "torchvision", "contextlib", "runpy", "importlib", "_frozen_importlib"}


@compat.uncompiled
def user_line(frame: FrameType | None = None) -> str:
    """The innermost line outside torch and trainkit. It has no folder, since that may differ by machine."""
    frame = _first_of_the_users(frame or inspect.currentframe())
    return _describe(frame) if frame else "trainkit's loop"


@compat.constant_when_traced
def traced_line() -> str:
    """As `user_line`, among the frames that torch.compile is tracing. It is empty if none of them is the user's."""
    return next((_describe(frame) for frame in compat.traced_frames() if not is_in_a_library(frame)), "")


def user_lines() -> tuple[str, ...]:
    """All such lines, the innermost first."""
    frames = _user_frames(inspect.currentframe())
    return tuple(f"{_basename(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in frames)


def script_line(innermost: FrameType | None = None) -> str:
    """As `user_line`, but outside all installed packages where there is such a line: Lightning's would say nothing.

    It is only for showing. Nothing may be decided by it, since packages lie in other places on other machines.
    """
    # A variable that held this very frame would keep all the callers' variables alive, such as a destroyed group.
    for frame in _user_frames(innermost or inspect.currentframe()):
        if not _is_installed(frame.f_code.co_filename):
            return _describe(frame)
    return user_line(innermost)


def is_in_a_library(frame: FrameType) -> bool:
    """Under `python -m trainkit.run` the module's name is "__main__", so its package comes first."""
    return _is_library(frame.f_globals.get("__package__") or frame.f_globals.get("__name__"))


def _user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    frame = _first_of_the_users(frame)
    while frame is not None:
        yield frame
        frame = _first_of_the_users(frame.f_back)


def _first_of_the_users(frame: FrameType | None) -> FrameType | None:
    """It repeats `is_in_a_library`, since a call for each frame would be a large part of a handshake's time."""
    while frame is not None and _is_library(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def _describe(frame: FrameType) -> str:
    return f"{_basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"


_basename = functools.cache(os.path.basename)


@functools.cache
def _is_library(module: str | None) -> bool:
    """The code that torch.compile generates is in no module."""
    return module is None or module.partition(".")[0] in _LIBRARIES


@functools.cache
def _is_installed(filename: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [path for path in sys.path if path.endswith("-packages")]
    return filename.startswith(("<", *(os.path.join(folder, "") for folder in folders)))
