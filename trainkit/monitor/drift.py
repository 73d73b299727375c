"""Warns when the replicas of a script's own DDP model have drifted apart, which DDP itself never notices.

Every so often, before an optimiser's step, each rank leaves two numbers for each parameter in the store, and compares
them with those of the rank that came first. That is no collective, so it can't make a sound script hang.
"""

import contextlib
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainkit import compat
from trainkit import device as devices
from trainkit.comm.callsite import script_line
from trainkit.comm.context import context
from trainkit.comm.trace import hashed
from trainkit.monitor.shutdown import say
from trainkit.monitor.store import Store, Unreachable

FIRST = (2, 4, 8, 16, 32)  # the steps that are compared, and then every
EVERY = 50
CAUSES = (
    "DDP only shares gradients. Look for a forward pass that goes round the wrapper (model.module), a step that some "
    "ranks skip or make under no_sync, a rate that differs, or a change to the weights on some ranks only."
)

Sums = dict[str, tuple[float, float]]  # each parameter's norm and sum


class Drift:
    def __init__(self, store: Store, on_ddp: Callable[[nn.Module], None]) -> None:
        """`on_ddp` is told of each model that DDP wraps."""
        self.store = store
        self.on_ddp = on_ddp
        self._made_at: weakref.WeakKeyDictionary[DistributedDataParallel, str] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._hooks = [nn.modules.module.register_module_module_registration_hook(self._on_submodule)]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_submodule(self, owner: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(owner, DistributedDataParallel) and name == "module":
            if len(self._hooks) == 1:
                self._hooks.append(register_optimizer_step_pre_hook(self._before_step))
            self._made_at[owner] = script_line()
            self.on_ddp(child)

    def _before_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if torch.compiler.is_compiling() or context.step is not None:  # trainkit's own loop has its own checks
            return
        step = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if (step in FIRST or step % EVERY == 0) and not devices.is_capturing():
            with contextlib.suppress(Unreachable):
                self._compare(optimizer, step)

    def _compare(self, optimizer: Optimizer, step: int) -> None:
        updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for ddp, site in list(self._made_at.items()):
            if "localsgd" in compat.comm_hook(ddp).lower():  # its replicas are meant to differ
                continue
            parameters = {
                name: parameter.detach()
                for name, parameter in ddp.module.named_parameters()
                if id(parameter) in updated and name not in ddp.parameters_to_ignore and is_comparable(parameter)
            }
            if parameters:
                self._compare_model(ddp.process_group, site, step, parameters)

    def _compare_model(self, group: dist.ProcessGroup, site: str, step: int, parameters: dict[str, Tensor]) -> None:
        """Compare with the first rank that came to this point: the same step, after equally many collectives."""
        ranks = dist.get_process_group_ranks(group)
        key = f"drift/{step}/{compat.raw_collectives(group)}/{hashed(str((site, ranks, list(parameters))))}"
        own, store = sums(parameters), self.store
        first_rank, first = json.loads(store.ask("compare_set", key, "", json.dumps([self.store.rank, own])))
        if store.ask("add", f"{key}/seen", 1) == len(ranks):
            store.ask("delete_key", key)
            store.ask("delete_key", f"{key}/seen")
        for name in own:
            if differ(own[name], first[name]):
                if self.store.claim("drift"):
                    one, other = sorted([first_rank, self.store.rank])
                    say(
                        f"trainkit: warning: the replicas of the DDP model made at {site} differ before step {step} "
                        f'({script_line()}).\n  "{name}" differs between rank {one} and rank {other}.\n{CAUSES}'
                    )
                self._made_at.clear()
                return


def differ(one: Sequence[float], other: Sequence[float]) -> bool:
    """Tell whether two lists of numbers differ by more than the rounding of the first, such as a norm."""
    return any(abs(a - b) > torch.finfo(torch.float32).eps ** (2 / 3) * one[0] for a, b in zip(one, other))


def is_comparable(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.layout == torch.strided


def sums(parameters: dict[str, Tensor]) -> Sums:
    numbers = []
    for values in parameters.values():
        wide = torch.promote_types(values.dtype, torch.float32)
        numbers += [torch.linalg.vector_norm(values, dtype=wide), values.sum(dtype=wide)]
    read = devices.read(numbers)
    return dict(zip(parameters, zip(read[::2], read[1::2])))
