"""Refuses torch.distributed's own collectives in a recipe's code, where the ranks that it sees aren't the real ones."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from trainkit import compat
from trainkit.comm.callsite import script_line
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.monitor import records


@contextlib.contextmanager
def refusing_raw_collectives(
    group: Group, refuse: Callable[[str], NoReturn], is_sharded: bool, but: object = None
) -> Iterator[None]:
    """Call `refuse` with the name of any such collective in the block, unless it is in the process group `but`."""

    def before(torch_group: object, operation: str, caller: FrameType | None) -> None:
        if torch_group in theirs and not records.moves_weights(caller):
            refuse(f"torch.distributed's {operation} ({script_line(caller)})")

    theirs: list[Any] = [each for each in compat.process_groups() if not group.owns(each) and each is not but]
    if not compat.has_collective_hooks():  # an older torch only counts them, with FSDP's
        so_far = sum(map(compat.raw_collectives, theirs))
        yield
        if sum(map(compat.raw_collectives, theirs)) > so_far and not is_sharded:
            refuse("a collective of torch.distributed in the recipe's loss or predict")
        return
    with contextlib.ExitStack() as undo:
        undo.enter_context(compat.replaced(context, "before_raw_collective", before))
        for torch_group in theirs if group.size == 1 else ():  # with more ranks, the monitor's hook calls it
            torch_group.register_pre_hook(id(before), functools.partial(_hook, before, torch_group))
            undo.callback(torch_group.unregister_pre_hook, id(before))
        yield


def _hook(before: Callable[..., None], torch_group: object, arguments: Any) -> None:
    if operation := records.operation_of(arguments):
        before(torch_group, operation, inspect.currentframe().f_back)  # type: ignore[union-attr]
