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
    """Name the innermost line outside torch and trainkit, without its folder, which may differ by machine."""
    frame = _first_of_the_users(frame or inspect.currentframe())
    return _describe(frame) if frame else "trainkit's loop"


@compat.constant_when_traced
def traced_line() -> str:
    """Name the user's innermost line among the frames that torch.compile is tracing, if there is one."""
    return next((_describe(frame) for frame in compat.traced_frames() if not is_in_a_library(frame)), "")


def user_lines() -> tuple[str, ...]:
    """Name all of the user's lines on the stack, the innermost first."""
    frames = _user_frames(inspect.currentframe())
    return tuple(f"{_basename(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in frames)


def script_line(innermost: FrameType | None = None) -> str:
    """Name the innermost line outside all installed packages, where there is one: Lightning's would say nothing.

    It is only for showing. Nothing may be decided by it, since packages lie in other places on other machines.
    """
    # A variable that held this very frame would keep all the callers' variables alive, such as a destroyed group.
    for frame in _user_frames(innermost or inspect.currentframe()):
        if not is_installed(frame.f_code.co_filename):
            return _describe(frame)
    return user_line(innermost)


def is_in_a_library(frame: FrameType) -> bool:
    """Tell by the frame's package, since under `python -m trainkit.run` its module's name is "__main__"."""
    return _is_library(frame.f_globals.get("__package__") or frame.f_globals.get("__name__"))


def _user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    frame = _first_of_the_users(frame)
    while frame is not None:
        yield frame
        frame = _first_of_the_users(frame.f_back)


def _first_of_the_users(frame: FrameType | None) -> FrameType | None:
    """Walk up to the user's frame. A call of `is_in_a_library` for each would be much of a handshake's time."""
    while frame is not None and _is_library(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def _describe(frame: FrameType) -> str:
    return f"{_basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"


_basename = functools.cache(os.path.basename)


@functools.cache
def _is_library(module: str | None) -> bool:
    """Tell whether a module is torch's, trainkit's or Python's. Code that torch.compile generates has none."""
    return module is None or module.partition(".")[0] in _LIBRARIES


@functools.cache
def is_installed(filename: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    folders += [path for path in sys.path if path.endswith("-packages")]
    return filename.startswith(("<", *(os.path.join(folder, "") for folder in folders)))
