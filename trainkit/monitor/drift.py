"""Warns when the replicas of a script's own DDP model have drifted apart, which DDP itself never notices.

Every so often, before an optimiser's step, each rank leaves two numbers for each parameter in the store, and compares
them with those of the rank that came first. That is no collective, so it can't make a sound script hang.
"""

import contextlib
import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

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
    def __init__(self, store: Store) -> None:
        self.store = store
        self._made_at: weakref.WeakKeyDictionary[DistributedDataParallel, str] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._hook: RemovableHandle | None = None

    def watch(self, ddp: DistributedDataParallel) -> None:
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
        self._made_at[ddp] = script_line()

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None

    def _before_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if torch.compiler.is_compiling() or context.step is not None:  # trainkit's own loop has its own checks
            return
        step = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if (step in FIRST or step % EVERY == 0) and not devices.is_capturing():
            with contextlib.suppress(Unreachable):
                self._compare(optimizer, step)

    def _compare(self, optimizer: Optimizer, step: int) -> None:
        updated = set(map(id, parameters_of(optimizer)))
        for ddp, site in list(self._made_at.items()):
            if parameters := replicated_parameters(ddp, updated):
                self._compare_model(ddp.process_group, site, step, parameters)

    def _compare_model(self, group: dist.ProcessGroup, site: str, step: int, parameters: dict[str, Tensor]) -> None:
        """Compare with the first rank that came to this point: the same step, after equally many collectives."""
        ranks = dist.get_process_group_ranks(group)
        key = f"drift/{step}/{compat.raw_collectives(group)}/{hashed(str((site, ranks, list(parameters))))}"
        own, store = sums(parameters), self.store
        first_rank, first = json.loads(store.ask("compare_set", key, "", json.dumps([store.rank, own])))
        if store.ask("add", f"{key}/seen", 1) == len(ranks):
            store.ask("delete_key", key)
            store.ask("delete_key", f"{key}/seen")
        name = next((name for name in own if differ(own[name], first[name])), None)
        if name is None:
            return
        if store.claim("drift"):
            one, other = sorted([first_rank, store.rank])
            say(
                f"trainkit: warning: the replicas of the DDP model made at {site} differ before step {step} "
                f'({script_line()}).\n  "{name}" differs between rank {one} and rank {other}.\n{CAUSES}'
            )
        self._made_at.clear()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def replicated_parameters(ddp: DistributedDataParallel, ids: set[int]) -> dict[str, Tensor]:
    """Give the parameters with these ids that should be equal on all of DDP's ranks."""
    if "localsgd" in compat.comm_hook(ddp).lower():  # its replicas are meant to differ
        return {}
    return {
        name: parameter
        for name, parameter in ddp.module.named_parameters()
        if id(parameter) in ids and name not in ddp.parameters_to_ignore and is_comparable(parameter)
    }


def differ(one: Sequence[float], other: Sequence[float]) -> bool:
    """Tell whether two lists of numbers differ by more than the rounding of the first, such as a norm."""
    return any(abs(a - b) > torch.finfo(torch.float32).eps ** (2 / 3) * one[0] for a, b in zip(one, other))


def is_comparable(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.is_floating_point() and parameter.layout == torch.strided


def sums(parameters: dict[str, Tensor]) -> Sums:
    numbers = []
    for values in (each.detach() for each in parameters.values()):
        wide = torch.promote_types(values.dtype, torch.float32)
        numbers += [torch.linalg.vector_norm(values, dtype=wide), values.sum(dtype=wide)]
    read = devices.read(numbers)
    return dict(zip(parameters, zip(read[::2], read[1::2])))
