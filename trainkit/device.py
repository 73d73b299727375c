"""Everything that differs between a CPU and a GPU, so that the rest of trainkit needn't ask which it is on."""

import contextlib
import functools
import gc
import os
import re
import resource
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import deterministic as determinism

from trainkit import tree
from trainkit.errors import InputError

CPU = torch.device("cpu")

# torch's CPU allocator, CUDA itself, cuBLAS, cuDNN and their like raise a plain RuntimeError, so only its words tell.
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|CUDA (driver )?error: out of memory"
    r"|\bCU[A-Z_]+_ALLOC(ATION)?_FAILED"
)


def choose(wanted: str | torch.device, local_rank: int | None) -> torch.device:
    """Choose the device, and make a GPU current. One that isn't named is that of `local_rank`, else the current one."""
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    if str(wanted).partition(":")[0] not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu or cuda, not {wanted!r}.")
    device = torch.device(wanted)
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise InputError("device is cuda, but torch sees no GPU. Use auto or cpu.")
    if device.index is None:
        device = current_gpu() if local_rank is None else torch.device("cuda", local_rank % gpu_count())
    torch.cuda.set_device(device)
    return device


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def gpu_count() -> int:
    return torch.cuda.device_count()


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def has_chosen_a_gpu() -> bool:
    """Tell whether someone has made a GPU current. With the first, that can't be told from nobody choosing."""
    return torch.cuda.is_initialized() and torch.cuda.current_device() > 0


def identity(device: torch.device) -> str:
    """Give what tells a GPU from all others, however a process numbers it. A CPU has none."""
    return str(torch.cuda.get_device_properties(device).uuid) if is_gpu(device) else ""


def describe(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if is_gpu(device) else "cpu"


def seed(device: torch.device, value: int) -> None:
    """Seed the device's own generator, where it has one."""
    if is_gpu(device):
        torch.cuda.manual_seed(value)


def random_state(device: torch.device) -> torch.Tensor | None:
    return torch.cuda.get_rng_state(device) if is_gpu(device) else None


def set_random_state(device: torch.device, state: torch.Tensor | None) -> None:
    if state is not None:
        torch.cuda.set_rng_state(state, device)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Have equal inputs give equal bits in the block, on one thread: their number decides how a CPU splits its sums."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch asks for it before cuBLAS's first call
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        was_on = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
        torch.use_deterministic_algorithms(True)
        for module, name in ((torch.backends.cudnn, "benchmark"), (determinism, "fill_uninitialized_memory")):
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, False)
        yield


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Have a GPU multiply float32 with all its digits in the block."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        for kernels in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        yield


def tf32_rounding(device: torch.device) -> float:
    return 2**-10 if is_gpu(device) else 0.0


def move(batch: tree.Tree, device: torch.device) -> tree.Tree:
    """Move the tensors, and whatever else has a `.to`, to `device`."""
    non_blocking = is_gpu(device)

    def moved(node: tree.Tree) -> tree.Tree:
        if isinstance(node, torch.Tensor):
            return node.to(device, non_blocking=non_blocking)
        if not _is_movable(node):
            return node
        result = node.to(device)
        return node if result is None else result  # some move in place

    return tree.map_leaves(moved, batch, _is_movable)


def _is_movable(node: tree.Tree) -> bool:
    return callable(getattr(type(node), "to", None))


def read(tensors: list[torch.Tensor]) -> list[float]:
    """Give the values of tensors that hold one each, with one wait for a GPU however many lie there."""
    on_gpu = [tensor.reshape(()) for tensor in tensors if tensor.is_cuda]
    if not on_gpu:
        return [tensor.item() for tensor in tensors]
    values = iter(torch.stack(on_gpu).tolist())
    return [next(values) if tensor.is_cuda else tensor.item() for tensor in tensors]


def is_capturing() -> bool:
    """Tell whether a CUDA graph is being recorded, which a read would spoil."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def peak_memory(device: torch.device) -> int:
    """Give the most bytes in use since the process began: by tensors on a GPU, and else by the whole process."""
    if is_gpu(device):
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def spare_memory(device: torch.device, sharing: int = 1) -> int:
    """Give the bytes that this process could still allocate there, if `sharing` processes take as much."""
    if is_gpu(device):
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(allowed, free // sharing + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)
    import psutil

    own, addresses = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_AS)[0]
    left = [limit // sharing - own.rss for limit in _limits_of_the_container()]
    left += [] if addresses == resource.RLIM_INFINITY else [addresses - own.vms]
    return min([psutil.virtual_memory().available // sharing, *left])


@functools.cache
def _limits_of_the_container() -> list[int]:
    """List the memory limits of this process's cgroup and those around it, as Docker and Slurm set them."""
    limits = []
    own = Path("/proc/self/cgroup")
    for kind, group in re.findall(r"(?m)^\d+:(memory)?:(.*)", own.read_text() if own.exists() else ""):
        name = "memory.limit_in_bytes" if kind else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path(f"/sys/fs/cgroup/{kind}{folder}", name).read_text()))
    return limits


def wait_for(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.current_stream(device).synchronize()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def free_memory(device: torch.device) -> None:
    gc.collect()
    if is_gpu(device):
        torch.cuda.empty_cache()


def keep_backward_on_this_thread() -> None:
    """Run the backward passes that this thread starts on it alone from now on, in one order on all ranks.

    Autograd would run the GPU's nodes on a second thread, beside the CPU's, so that two collectives could race.
    """
    if torch.cuda.is_initialized():
        torch.autograd.set_multithreading_enabled(False)


class Event:
    """A CUDA event: a point in the device's queue of work. A CPU is always past it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._event = torch.cuda.Event() if is_gpu(device) else None

    def record(self) -> None:
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(self.device))

    @contextlib.contextmanager
    def side_stream(self, patience: float) -> Iterator[None]:
        """Queue the block's work behind the event, but not behind later work, which may be stuck in a collective."""
        if self._event is None:
            yield
            return
        torch.cuda.set_device(self.device)
        deadline = time.monotonic() + patience
        while not self._event.query():
            if time.monotonic() > deadline:
                raise TimeoutError("the GPU doesn't answer")
            time.sleep(0.01)
        with torch.cuda.stream(torch.cuda.Stream(self.device)):
            yield


class Probe(threading.Thread):
    """A thread that lives until the GPU is through with the work queued so far, or has failed.

    Even asking may block, where the GPU's queue is full.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(name="trainkit-probe", daemon=True)
        self.device = device
        self.error: RuntimeError | None = None

    def run(self) -> None:
        try:
            torch.cuda.set_device(self.device)
            marker = torch.cuda.default_stream(self.device).record_event()
            while not marker.query():
                time.sleep(0.05)
        except RuntimeError as error:
            self.error = error
