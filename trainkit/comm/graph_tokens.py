"""Keeps the collectives of a compiled graph in the order of the source, forward and backward.

A compiler may reorder operations that don't depend on each other, differently for each rank's sizes, and drops those
whose result isn't used. inductor reorders even operators that are declared to have an ordered effect. So each of ours
takes the token of the one before it and gives a new one, and its backward operator does the same with the tokens'
gradients. A graph's last token is one of its outputs, from which the training loop can reach them all (context.py).
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit import compat
from trainkit.comm.context import context
from trainkit.device import CPU


class _Outputs:
    """Each graph sets an attribute of its own here, when it ends.

    One that appended to `context.tokens` would be compiled anew for each length of that list.
    """


_outputs = _Outputs()
_numbers = itertools.count()
_attributes: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()  # by the graph that is being traced


def operator(name: str) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """Define a custom operator that communicates. A CUDA graph's replay would leave its handshake out."""
    return torch.library.custom_op(f"trainkit::{name}", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])


def is_tracing() -> bool:
    """Tell whether the compiler is tracing code whose collectives can be part of its graph.

    Replay must stop a virtual rank between two operations, and no token would order what a backward pass recomputes.
    """
    return torch.compiler.is_dynamo_compiling() and context.virtual is None and not compat.is_tracing_a_subgraph()


def new() -> Tensor:
    """Make a token, or the gradient of one. Its value is never read."""
    return torch.zeros(1, device=CPU)


def in_order(operator: Callable[..., tuple[Tensor, ...]], *arguments: object) -> tuple[Tensor, ...]:
    """Call an operator that takes a token first and returns one first, in traced code, and return the rest."""
    if not torch.compiler.is_dynamo_compiling():  # the compiler has given up on the caller, after `is_tracing`
        token, *results = operator(None, *arguments)
        context.keep(token)
        return tuple(results)
    attribute, is_first = _attribute_of_the_graph()
    previous = None if is_first else getattr(_outputs, attribute)
    with torch.enable_grad():  # a call without gradients mustn't cut the others off
        token, *results = operator(previous, *arguments)
    setattr(_outputs, attribute, token)
    return tuple(results)


@compat.constant_when_traced
def _attribute_of_the_graph() -> tuple[str, bool]:
    graph = compat.tracer()
    is_first = graph not in _attributes
    if is_first:
        _attributes[graph] = f"token_{next(_numbers)}"
    return _attributes[graph], is_first


def collect() -> None:
    """Hand the graphs' tokens to the loop. Each operator does so too, before its graph overwrites its last one."""
    left = vars(_outputs)
    while left:
        context.keep(left.popitem()[1])


def forget_current() -> None:
    """Drop the running graph's token from a backward operator, since the loss has gone through that graph."""
    collect()
    context.forget_token_of(compat.current_node())
