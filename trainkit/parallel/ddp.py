"""Averages gradients with DistributedDataParallel, which keeps a whole model on every rank.

DDP waits for a gradient of every parameter, and hangs if a rank's loss leaves one out. So after the real backward pass,
a second one visits the parameters that it missed. In a world of one, and for inference, there is no wrapper at all.
On GPUs, gradient_buckets.py decides when the all-reduces are launched.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit import compat
from trainkit.comm.group import Group
from trainkit.errors import InputError
from trainkit.parallel.gradient_buckets import Buckets
from trainkit.parallel.unused_parameters import REQUIRES_GRAD_CHANGED, UsedParameters, token_for

T = TypeVar("T")


class Replicated:
    is_whole_on_main = True
    can_stop_a_pass = True

    def __init__(self, group: Group, wrapped: nn.Module, model: nn.Module) -> None:
        self.group = group
        self.wrapped = wrapped
        self.used = UsedParameters(model)
        self._ddp = next((each for each in wrapped.modules() if isinstance(each, DistributedDataParallel)), None)
        self._sparse = {id(layer.weight) for layer in model.modules() if getattr(layer, "sparse", None) is True}
        self._buckets: Buckets | None = None
        self._survives_oom = False
        self._handshakes_before = 0  # the last forward pass
        self._hooks = contextlib.ExitStack()
        self.seconds_waited = 0.0  # for DDP's all-reduce, after this rank's last gradient
        self._will_share = False  # DDP has prepared for that in the last forward pass

    def prepare_to_train(self, survives_oom: bool) -> None:
        """Add the hooks for training. Every rank must call it. With `survives_oom`, `recover` will work."""
        if self._ddp is None and self.group.size > 1:
            raise InputError("Recipe.wrap returned neither DDP nor FSDP, so the ranks would not share gradients.")
        has_sparse = any(each.is_cuda and id(each) in self._sparse for each in self.used.parameters)
        if has_sparse and self.group.size > 1 and compat.uses_nccl():
            raise InputError(
                "the model has an embedding with sparse=True, whose gradients NCCL can't add up over the ranks. "
                "Build it with sparse=False, and use a dense optimiser in place of SparseAdam."
            )
        self._survives_oom = survives_oom
        for number, parameter in enumerate(self.used.parameters):
            self._hooks.enter_context(parameter.register_hook(functools.partial(self.used.note, number)))
        if self._ddp is None:
            return
        can_order = Buckets.can_order(self.group, self._ddp)
        if survives_oom and not can_order:
            raise InputError(
                "train.accumulate=auto needs a DDP with no communication hook, find_unused_parameters or static_graph, "
                "on the default process group. Drop these from Recipe.wrap; unused parameters work without them."
            )
        if can_order and (self.group.has_nccl or survives_oom):
            self._buckets = Buckets(self.group, self._ddp)
        self._lay_out_buckets()

    def _lay_out_buckets(self) -> None:
        """Make DDP's first pass, after which it rearranges its buckets. Their layout decides the order of additions.

        With that pass made here, a resumed run rounds as the uninterrupted one does.
        """
        if self._waits_for_every_parameter():
            self.share_gradients()
            self.used.zero_grad()

    def lost_change(self) -> str:
        return ""

    def recover(self) -> None:
        """Reset DDP, after all ranks have abandoned a pass."""
        if self._ddp is not None and self._buckets is not None:
            self._buckets.discard()
            compat.reset_reducer(self._ddp)
            self._ddp.require_forward_param_sync = True  # ranks that left in different microbatches would disagree
            self._lay_out_buckets()

    def close(self) -> None:
        self._hooks.close()
        self.group.held.clear()

    def forward(self, work: Callable[[], T], is_only_pass: bool) -> T:
        """Run `work` as the wrapper's forward. Of several passes, none knows yet whether it will be the last."""
        self._handshakes_before = self.group.handshakes.length
        self._will_share = is_only_pass or self._ddp is None
        with contextlib.nullcontext() if self._will_share or self._ddp is None else self._ddp.no_sync():
            return self.wrapped(work)

    def backward(self, roots: list[Tensor], gradients: list[Tensor], is_last: bool) -> None:
        """Go backward. The last pass of a step averages the gradients over the ranks."""
        if is_last and not self._will_share:
            roots = self.wrapped(functools.partial(list, roots))
        if self._buckets is not None:
            # One handshake has pooled the losses' counts.
            had_collectives = self.group.handshakes.length > self._handshakes_before + 1
            self._buckets.must_agree = had_collectives or (self._survives_oom and self.group.size > 1)
        self.used.reached = 0
        self.used.reached_at = time.perf_counter()
        if roots:
            torch.autograd.backward(roots, gradients)
        if is_last and self._waits_for_every_parameter():
            self._visit_the_unreached()
        if self._ddp is not None:
            if self._buckets is None:  # else it has waited in a handshake
                self.seconds_waited += time.perf_counter() - self.used.reached_at
            self.used.require_frozen_to_stay_so()

    def begin_turns(self) -> bool:
        """Prepare for virtual ranks, and tell whether the wrapper wants all of them to have rank 0's buffers.

        DDP's first forward call may hold collectives, which a rank without a turn must join too.
        """
        if self._ddp is None:
            return False
        if not self._waits_for_every_parameter():
            raise InputError(
                "train.virtual_ranks needs a DDP without find_unused_parameters or static_graph. Drop these from "
                "Recipe.wrap; unused parameters work without them."
            )
        self.forward(lambda: None, is_only_pass=False)
        return self._ddp.broadcast_buffers

    def share_gradients(self) -> None:
        """Average the gradients over the ranks, where no pass has."""
        self.forward(lambda: None, is_only_pass=True)
        self.backward([], [], is_last=True)

    def forget_pass(self) -> None:
        pass

    def infer(self, work: Callable[[], T]) -> T:
        return work()

    def end_inference(self) -> None:
        pass

    def callable_directly(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _waits_for_every_parameter(self) -> bool:
        return self._ddp is not None and not (self._ddp.find_unused_parameters or self._ddp.static_graph)

    def _visit_the_unreached(self) -> None:
        """Run a second backward pass, which tells DDP that no gradient will come for them."""
        unreached = self.used.outside(self.used.reached)
        if not unreached:
            return
        if not all(parameter.requires_grad for parameter in unreached):
            raise InputError(REQUIRES_GRAD_CHANGED)
        # A token each, since their order becomes that of DDP's buckets.
        tokens = [token_for([parameter], [self._no_gradient(parameter)]) for parameter in unreached]
        used = self.used.with_gradient
        torch.autograd.backward(tokens, [token.detach() for token in tokens])
        self.used.with_gradient = used

    def _no_gradient(self, parameter: Tensor) -> Tensor | None:
        """Give None, or zeros: DDP insists on sparse ones where a layer gives such, and a user's hook on a tensor."""
        if id(parameter) in self._sparse:
            return torch.zeros_like(parameter).to_sparse(1)
        return torch.zeros_like(parameter) if len(compat.gradient_hooks(parameter)) > 1 else None  # one is ours
