"""Turns what torch tells a hook about a collective into a `Record`: words for a report, and a hash to compare."""

import functools
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainkit import compat
from trainkit.comm.callsite import is_in_a_library, script_line
from trainkit.comm.trace import Record, hashed

COMPARING = "comparing torch's own collectives"
# By torch's HookOpName. From 2.16 on, it tells the forms of one operation apart, which may still meet each other.
_OPERATIONS = {
    **{name: name.lower() for name in ("SEND", "RECV", "BROADCAST", "REDUCE", "BARRIER", "SCATTER", "GATHER")},
    **dict.fromkeys(["ALLREDUCE", "ALLREDUCE_COALESCED"], "all_reduce"),
    **dict.fromkeys(["ALLGATHER", "ALLGATHER_BASE"], "all_gather"),
    **dict.fromkeys(["ALLGATHER_COALESCED", "ALLGATHER_INTO_TENSOR_COALESCED"], "all_gather"),
    **dict.fromkeys(["REDUCE_SCATTER", "REDUCE_SCATTER_BASE", "REDUCE_SCATTER_TENSOR_COALESCED"], "reduce_scatter"),
    **dict.fromkeys(["ALLTOALL", "ALLTOALL_BASE"], "all_to_all"),
    **dict.fromkeys(["SPLIT", "NEW_WINDOW", "RECONFIGURE"], ""),  # these move no data
}
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_SIZED_BY_OUTPUT = ("all_gather", "scatter", "recv")
_CALLERS = {
    "torch.distributed.fsdp": "of FSDP",
    "torch.distributed.tensor": "of DTensor",
    "torch.nn.parallel": "of DDP",
    "torch.autograd": "in the backward pass",
}


@compat.needed_for(COMPARING, otherwise="")
def operation_of(arguments: Any) -> str:
    """Give torch's name for the function that a hook is called for, or an empty one if that isn't compared."""
    return _operation_of(arguments.name)


@functools.cache  # asking the enum for a name takes longer than all the rest
def _operation_of(kind: Any) -> str:
    if kind.name not in _OPERATIONS:
        compat.turn_off(f"comparing the collective {kind.name}", "trainkit doesn't know it")
    return _OPERATIONS.get(kind.name, "")


def tensors_of(operation: str, arguments: Any) -> list[Tensor]:
    """Give the tensors whose sizes all ranks must agree on."""
    return arguments.output_tensors if operation in _SIZED_BY_OUTPUT else arguments.input_tensors


def record_of(operation: str, tensors: list[Tensor], root: int | None, label: str, caller: FrameType | None) -> Record:
    return _record(
        operation,
        _reduction(caller) if operation in _REDUCING else "",
        tuple((tensor.dtype, tensor.shape) for tensor in tensors),
        root,
        _origin(caller) + label,
        script_line(caller),
    )


def counts_own_values(operation: str, arguments: Any, caller: FrameType | None) -> bool:
    """Tell whether it joins or adds up values of this rank's, other than weights, gradients, zeros or an extreme."""
    if _origin(caller) or compat.in_backward():
        return False
    if operation in _REDUCING:
        reduction = _reduction(caller)
        if reduction == "sum":
            return any(tensor.any() for tensor in arguments.input_tensors)
        return reduction in ("avg", "product", "premul_sum")
    return operation in ("all_gather", "gather", "all_to_all")


def moves_weights(caller: FrameType | None) -> bool:
    return _origin(caller) in (", of DDP", ", of FSDP", ", of DTensor")


def is_a_wrappers(caller: FrameType | None) -> bool:
    """Tell whether DDP or FSDP makes the collective. DDP's buckets are launched by the backward pass itself."""
    origin = _origin(caller)
    if origin == ", in the backward pass":  # a script's hook there would have called one of torch's functions
        return caller is None or caller.f_globals is not vars(dist.distributed_c10d)
    return origin in (", of DDP", ", of FSDP")


def _reduction(caller: FrameType | None) -> str:
    """Read the reduction from the argument `op` of torch's function, since the hook isn't told. DDP's are sums."""
    if caller is None or caller.f_globals is not vars(dist.distributed_c10d):
        return "sum"
    given = caller.f_locals.get("op")
    return _name_of_reduction(getattr(given, "op", given))


@functools.cache
def _name_of_reduction(kind: object) -> str:
    return str(getattr(kind, "name", "sum")).lower()


def _origin(frame: FrameType | None) -> str:
    """Name the part of torch that made the call, where that says more than the operation does."""
    while frame is not None and is_in_a_library(frame):
        words = _origin_in(frame.f_globals.get("__name__", ""))
        if words:
            return f", {words}"
        frame = frame.f_back
    return ""


@functools.cache
def _origin_in(module: str) -> str:
    return next((words for package, words in _CALLERS.items() if module.startswith(package)), "")


@functools.lru_cache(maxsize=4096)
def _record(
    operation: str,
    reduction: str,
    tensors: tuple[tuple[torch.dtype, torch.Size], ...],
    root: int | None,
    origin: str,
    site: str,
) -> Record:
    """Word and hash a collective. The hash has the number of values and not the shapes, and for all_to_all neither."""
    shown = f"{operation}({reduction})" if reduction else operation
    if root is not None:
        shown += f" from rank {root}" if operation in ("broadcast", "scatter", "recv") else f" to rank {root}"
    must_be_equal = shown
    if tensors:
        dtype = str(tensors[0][0]).removeprefix("torch.")
        values = sum(shape.numel() for _, shape in tensors)
        if operation != "all_to_all":
            must_be_equal += f" {dtype} {values}"
        are_alike = len({shape for _, shape in tensors}) == 1
        sizes = str(list(tensors[0][1])) if are_alike else f"{values} values"
        if len(tensors) > 1 and are_alike:
            sizes = f"{len(tensors)} x {sizes}"
        shown += f" of {dtype} {sizes}"
    return Record(operation, hashed(must_be_equal), shown + origin, site)
