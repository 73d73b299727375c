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
