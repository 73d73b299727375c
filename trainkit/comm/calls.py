"""What a collective is and where it was called from, and the report for ranks that are in different ones."""

import contextlib
import functools
import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

import torch

from trainkit.errors import rank_table

_TORCH = os.path.dirname(torch.__file__)
_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARY = (_OURS + os.sep, _TORCH + os.sep, _TORCH + "vision" + os.sep, contextlib.__file__, "<frozen")

SAME_ORDER = "Every rank must make the same collective calls in the same order."
SAME_LAYERS = (
    "Every rank must call the same layers in the same order. Call the layer with an empty batch instead of skipping it."
)
SAME_LINE = (
    "Every rank must call the same reductions in the same order. "
    'If these lines are meant to meet, give both the same name="...".'
)
REACH_LOSS = (
    "A result that carries gradients must reach the loss on every rank, and every rank must call backward(). "
    "Where a rank has no use for it, add 0 * result.sum() to the loss."
)


class Call(NamedTuple):
    """The signature of one collective."""

    what: str  # shown in reports, and equal on all ranks
    site: str = ""  # shown in reports
    identity: str = ""  # equal on all ranks too
    remedy: str = SAME_ORDER
    # (this layer's number, the layers built so far). It parts layers of one name in two models. The
    # numbers are compared only where all ranks built equally many, since one rank may own a model more.
    serial: tuple[int, int] = (0, 0)

    def backward(self, count: int) -> "Call":
        """The signature of the backward pass of this call, which was the job's collective number `count`."""
        return Call(f"backward of {self.what}", self.site, f"{self.identity} {count}", REACH_LOSS)

    def __str__(self) -> str:
        return f"{self.what}   {self.site}".rstrip()


@functools.cache
def _user_file(filename: str) -> str | None:
    return None if filename.startswith(_LIBRARY) else os.path.basename(filename)


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line outside torch and trainkit. It has no folder, since that may differ by machine."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if file := _user_file(frame.f_code.co_filename):
            return f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"
        frame = frame.f_back
    return "trainkit's loop"


def reduction(what: str, name: str | None) -> Call:
    """A reduction is known by its name or else its line: two that are swapped would add up without an error."""
    site = user_line()
    line = site.rpartition(" in ")[0]  # torch.compile renames functions, on some ranks only
    return Call(what, site, line, SAME_LINE) if name is None else Call(f'{what} "{name}"', site)


def at_step(step: int | None) -> str:
    return "" if step is None else f" at step {step}"


def mismatch_report(calls: Mapping[int, Call], step: int | None) -> str:
    names = {rank: call.what for rank, call in calls.items()}
    remedies = {call.remedy for call in calls.values()}
    if len(set(names.values())) == 1 and len({call.serial for call in calls.values()}) > 1:
        names = {rank: f"{call.what} (layer #{call.serial[0]})" for rank, call in calls.items()}
    if len(remedies) > 1:
        remedies.discard(SAME_LINE)
    width = max(map(len, names.values()))
    table = rank_table({rank: f"{names[rank]:<{width}}  {call.site}" for rank, call in calls.items()})
    remedy = next(
        remedy for remedy in (REACH_LOSS, SAME_LAYERS, SAME_LINE, SAME_ORDER) if remedy in {*remedies, SAME_ORDER}
    )
    return f"the ranks are in different collectives{at_step(step)}.\n{table}\n{remedy}"
