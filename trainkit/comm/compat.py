"""All that differs between the supported torch versions, and every use of torch's private API."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """Keep torch.compile out of `function`. torch.compiler.disable would add a second to `import trainkit`."""
    return cast(F, torch._disable_dynamo(function))


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def raw_collectives(group: Any) -> int:
    """How many collectives this rank has started on `group`, DDP's among them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # a backend that doesn't count
        return 0


def ddp_without_buffer_sync(module: torch.nn.Module) -> DistributedDataParallel:
    """DDP without its buffer broadcast, which is an unchecked collective in every forward call."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(module, **options)


def hide_worker_info() -> None:
    """Make `get_worker_info()` return None in this loader worker, so that a stream doesn't shard itself."""
    torch.utils.data._utils.worker._worker_info = None


def pinned(batch: Any) -> Any:
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def uses_nccl() -> bool:
    """`get_backend` says "undefined" for a group that was made without naming one."""
    return dist.is_initialized() and torch.cuda.is_available() and "nccl" in dist.get_backend_config()


def timeout_of(group: Any) -> float:
    """The seconds that the group's maker chose, or else torch's default."""
    try:
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return 1800.0
