"""Lets the differentiable collectives run inside a graph of torch.compile.

The compiler can't look into a handshake, so the graph holds a custom operator in its place. The operator runs the
collective as uncompiled code does, with the same checks and messages, and keeps that call's own small autograd graph
for a second operator in the backward pass. So a rank that runs a graph can meet one that doesn't. Tokens keep the
operators in order (comm/graph_tokens.py).
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed import ProcessGroup

from trainkit import compat, world
from trainkit.comm import callsite, graph_tokens
from trainkit.comm.context import context
from trainkit.comm.transport import needs_gradient
from trainkit.device import CPU
from trainkit.errors import InputError


class _Traced(NamedTuple):
    """A call that the compiler has met. A graph holds its place in `_traced`."""

    function: Callable[..., Tensor]
    arguments: tuple[object, ...]  # those after the tensors
    site: str
    is_grad_enabled: bool
    needs_gradient: bool


class _Graph(NamedTuple):
    """The autograd graph of one call."""

    input: Tensor
    result: GradientEdge
    tokens: list[Tensor]


_traced: list[_Traced] = []
# A compiled graph saves only tensors for its backward pass. So each call gives it one, whose storage is the key here.
_graphs: weakref.WeakKeyDictionary[torch.UntypedStorage, _Graph] = weakref.WeakKeyDictionary()


def takes(input: Any, has_all_rows: bool = False) -> bool:
    """Tell whether a collective of `input` becomes part of the graph that is being traced. If not, it ends that graph.

    A graph must know the result's dtype and shape, and whether it has a gradient, and the other ranks have a say in
    each. So it leaves out an empty input. Unless the user has asked for whole graphs, it also leaves out a constant
    one, and a result that `has_all_rows` of the ranks.
    """
    if not graph_tokens.is_tracing() or world.has_yet_to_join():
        return False
    if not isinstance(input, Tensor) or input.layout != torch.strided or compat.is_known_to_be_empty(input):
        return False
    may_gain_a_gradient = torch.is_grad_enabled() and input.is_floating_point() and not input.requires_grad
    return needs_no_operator() or compat.wants_whole_graphs() or not (has_all_rows or may_gain_a_gradient)


def needs_no_operator() -> bool:
    """Tell whether plain torch will do in place of `call`, since this pass has the whole batch."""
    return world.is_alone() and context.whole_batch is None


@compat.traced_with_its_caller
def call(
    function: Callable[..., Tensor],
    tensors: tuple[Tensor] | tuple[Tensor, Tensor],
    constants: tuple[object, ...],
    group: ProcessGroup | None,
    like: Tensor,
    has_all_rows: bool = False,
) -> Tensor:
    """Call `function(*tensors, *constants, group, site)` in the graph. Only the first tensor may have a gradient.

    `like` has the result's dtype and shape, and a gradient if that has. The compiler never computes it.
    """
    input = tensors[0] if needs_gradient(like) else tensors[0].detach()
    other = tensors[-1].detach() if len(tensors) > 1 else None
    number = _remember(function, group, torch.is_grad_enabled(), input.requires_grad, *constants)
    result, _ = graph_tokens.in_order(_collective, number, input, other, like.shape, like.dtype, has_all_rows)
    return result


@compat.constant_when_traced
def _remember(
    function: Callable[..., Tensor], group: object, is_grad_enabled: bool, needs_gradient: bool, *constants: object
) -> int:
    site = callsite.traced_line()
    _traced.append(_Traced(function, (*constants, group, site), site, is_grad_enabled, needs_gradient))
    return len(_traced) - 1


@graph_tokens.operator("collective")
def _collective(
    previous: Tensor | None,
    number: int,
    input: Tensor,
    other: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    has_all_rows: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the collective, and give a token, the result, and the key of the call's autograd graph."""
    traced = _traced[number]
    graph_tokens.collect()
    with context.tokens_apart() as tokens, compat.autograd_in_an_operator(traced.is_grad_enabled):
        input = input.detach().requires_grad_(traced.needs_gradient)
        tensors = [input] if other is None else [input, other]
        result = traced.function(*tensors, *traced.arguments)

    expected = (len(result), *shape[1:]) if has_all_rows else tuple(shape)
    if (result.shape, result.dtype, result.device) != (expected, dtype, input.device):
        raise InputError(
            f"the collective at {traced.site} was compiled for {dtype} of shape {expected} on {input.device}, but "
            f"gives {result.dtype} of shape {tuple(result.shape)} on {result.device}. Pass it alike on all ranks."
        )
    if result.requires_grad and not traced.needs_gradient:
        raise InputError(
            f"the collective at {traced.site} was compiled for a constant, but other ranks' inputs have gradients. "
            "Where a rank has nothing to add, pass 0 * x for an x that has a gradient, or compile without fullgraph."
        )
    key = torch.empty(1, device=CPU)
    if result.requires_grad:
        _graphs[key.untyped_storage()] = _Graph(input, get_gradient_edge(result), tokens)
    return graph_tokens.new(), result.detach().contiguous(), key


@_collective.register_fake
def _(
    previous: Tensor | None,
    number: int,
    input: Tensor,
    other: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    has_all_rows: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if has_all_rows:
        shape = [torch.library.get_ctx().new_dynamic_size(), *shape[1:]]  # type: ignore[list-item]
    return graph_tokens.new(), input.new_empty(shape, dtype=dtype), torch.empty(1, device=CPU)


@graph_tokens.operator("collective_backward")
def _collective_backward(
    of_token: Tensor | None,
    key: Tensor,
    gradient: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Give the gradients of the previous token and the input. A rank that has none of the result still takes part."""
    graph_tokens.forget_current()
    input, result, tokens = _graphs[key.untyped_storage()]
    roots: list[Any] = list(tokens)
    gradients = [token.detach() for token in tokens]
    if gradient is not None:
        roots.append(result)
        gradients.append(gradient)
    (of_input,) = torch.autograd.grad(roots, input, gradients, retain_graph=True, allow_unused=True)
    if of_input is None:
        return graph_tokens.new(), input.new_zeros(shape)
    return graph_tokens.new(), of_input.clone(memory_format=torch.contiguous_format)


@_collective_backward.register_fake
def _(
    of_token: Tensor | None,
    key: Tensor,
    gradient: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    return graph_tokens.new(), torch.empty(shape, dtype=dtype, device=device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, (_, result, key) = inputs[2], output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[key] if input.requires_grad else [key, result])
    ctx.save_for_backward(key)
    ctx.of_input = input.shape, input.dtype, input.device


def _backward(ctx: Any, of_token: Tensor | None, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    of_input = None
    if ctx.needs_input_grad[2]:
        of_token, of_input = _collective_backward(of_token, *ctx.saved_tensors, gradient, *ctx.of_input)
    return of_token if ctx.needs_input_grad[0] else None, None, of_input, None, None, None, None


_collective.register_autograd(_backward, setup_context=_save)
