"""Every use of a private API of torch's or Python's, and all that differs between the supported versions of torch.

They are kept in this one file, so that a new release of torch can break only this one. ruff enforces that. Where a
private name only serves a check or saves time, a torch without it turns that off, and the job goes on.
"""

import argparse
import atexit
import contextlib
import ctypes
import functools
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.spectral_norm import SpectralNorm

F = TypeVar("F", bound=Callable[..., Any])

BatchNorm = _BatchNorm  # the base of all of torch's BatchNorm layers
NormBase = _NormBase  # and of its InstanceNorm layers too
_NOTHING = contextlib.nullcontext()
_turned_off: set[str] = set()


def turn_off(what: str, reason: object) -> None:
    """Say once, on rank 0, that `what` doesn't work with this torch."""
    if os.environ.get("RANK", "0") == "0" and what not in _turned_off:
        _turned_off.add(what)
        print(f"trainkit: {what} is off with torch {torch.__version__}: {reason}", file=sys.stderr, flush=True)


def needed_for(what: str, otherwise: object = None) -> Callable[[F], F]:
    """Decorate a function that only `what` needs. It returns `otherwise` where torch's private names have changed."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, TypeError) as error:
                turn_off(what, error)
                return otherwise

        return cast(F, guarded)

    return decorate


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give a class or module another attribute in the block."""
    before = vars(owner).get(name, _NOTHING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _NOTHING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


# ---- Process groups ----


def default_store() -> dist.Store:
    everyone: Any = dist.group.WORLD
    return everyone.get_group_store()


def uses_nccl(group: dist.ProcessGroup | None = None) -> bool:
    """Tell whether the group has NCCL. `get_backend` says "undefined" for one that was made without naming any."""
    return dist.is_initialized() and torch.cuda.is_available() and "nccl" in dist.get_backend_config(group)


@needed_for("counting torch's own collectives", otherwise=0)
def raw_collectives(group: dist.ProcessGroup | None) -> int:
    """Tell how many collectives this rank has started on `group`, DDP's among them."""
    if group is None:
        return 0
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # a backend that doesn't count
        return 0


def has_collective_hooks() -> bool:
    return hasattr(dist.ProcessGroup, "register_pre_hook")


def process_groups() -> list[dist.ProcessGroup]:
    return _all_process_groups() or list(filter(None, [dist.group.WORLD]))


@needed_for("watching the subgroups that exist already")
def _all_process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map)


def is_destroyed(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:
        return True
    return False


class C10dFunction(NamedTuple):
    name: str
    serves: str


NEW_GROUP = C10dFunction("_new_group_with_tag", "watching new_group")
REGISTER_GROUP = C10dFunction("_register_process_group", "watching new process groups")
UNREGISTER_GROUP = C10dFunction("_unregister_process_group", "letting go of destroyed subgroups")
SET_DEFAULT_GROUP = C10dFunction("_update_default_pg", "watching init_process_group and destroy_process_group")


def wrap_in_c10d(private: C10dFunction, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Have torch call `wrapper(function, ...)` in place of one of its private functions. Returns how to undo that.

    torch looks these functions up at each call, so it doesn't matter how a script has imported the public ones.
    """
    c10d, name = dist.distributed_c10d, private.name
    function = getattr(c10d, name, None)
    if function is None:
        turn_off(private.serves, f"it has no {name}")
        return lambda: None
    setattr(c10d, name, functools.update_wrapper(functools.partial(wrapper, function), function))
    return functools.partial(setattr, c10d, name, function)


@needed_for("counting torch's own collectives")
def nccl_backend(group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """Give the part of a group that serves GPUs. It can have gloo beside it, and each counts its own collectives."""
    return cast(dist.ProcessGroup, group._get_backend(torch.device("cuda")))


def all_gather_into_one(output: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> None:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, own, group=group)


def timeout_of(group: dist.ProcessGroup) -> float:
    """Give the seconds that the group's maker chose, or else torch's default."""
    try:
        backend: Any = group._get_backend(group._device_types[0])
        return float(backend.options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return 1800.0


@needed_for("changing the backend's own timeout")
def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    timeout = timedelta(seconds=seconds)
    if hasattr(dist, "set_timeout"):
        dist.set_timeout(timeout, group)
        return
    for device in group._device_types:
        backend: Any = group._get_backend(device)
        backend._set_default_timeout(timeout)


# ---- DDP and autograd ----


def ddp_without_buffer_sync(module: nn.Module, gradient_as_bucket_view: bool) -> DistributedDataParallel:
    """Wrap the module in DDP without its buffer broadcast, which is an unchecked collective in every forward call."""
    options: dict[str, Any] = {"broadcast_buffers": False}
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        options = {"forward_sync_buffers": False}
    return DistributedDataParallel(module, gradient_as_bucket_view=gradient_as_bucket_view, **options)


def fsdp_takes(module: nn.Module) -> bool:
    """Tell whether FSDP takes it as a block. An older torch refuses a list or dict of modules, even with a forward."""
    return torch.__version__ >= "2.14" or not isinstance(module, (nn.ModuleList, nn.ModuleDict))


@needed_for("ordering DDP's buckets", otherwise="unknown")
def comm_hook(ddp: DistributedDataParallel) -> str:
    """Give the name of DDP's communication hook, or "" if it has none."""
    return str(ddp._get_ddp_logging_data().get("comm_hook") or "")


def reset_reducer(ddp: DistributedDataParallel) -> None:
    """Let DDP go on after a backward pass that didn't finish. It lays its buckets out anew after the next."""
    ddp.reducer._reset_state()  # type: ignore[attr-defined]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_the_graph() -> bool:
    """Tell whether the backward pass that is running has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def share_gradient_hooks(old: Tensor, new: Tensor) -> None:
    """Give `new` the very dicts of hooks that `old` has, so that their handles still remove them."""
    for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(old, kind) and not getattr(new, kind):
            setattr(new, kind, getattr(old, kind))


def has_spectral_norm(layer: nn.Module) -> bool:
    """Tell whether each call of the layer in training mode takes a step of the power iteration."""
    has_hook = any(isinstance(hook, SpectralNorm) for hook in layer._forward_pre_hooks.values())
    return has_hook or isinstance(layer, nn.utils.parametrizations._SpectralNorm)


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call it at the end of the backward pass that is running. Callbacks run in the order in which they were added."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def current_node() -> object:
    """Give the autograd node whose backward is running."""
    return torch._C._current_autograd_node()


def gives_one_number(node: Any) -> bool:
    return all(each.shape in ((), (1,), [], [1]) for each in node._input_metadata)


def scaling_of(node: Any) -> tuple[float, float]:
    """Give the constant that an autograd node has multiplied by, and the one or the count that it has divided by."""

    def saved(name: str) -> Any:
        """Give a saved value, or None if unpacking it could run the script's code again, as checkpointing does."""
        raw = getattr(node, f"_raw_saved_{name}", None)
        return None if getattr(raw, "unpack_hook", None) else getattr(node, f"_saved_{name}", None)

    kind = node.name()
    constants = [name for name, (before, _) in zip(("self", "other"), node.next_functions) if before is None]
    if kind in ("MulBackward0", "DivBackward0") and constants and (value := saved(constants[0])) is not None:
        return (float(value), 1.0) if kind == "MulBackward0" else (1.0, float(value) if "other" in constants else 1.0)
    if kind == "MeanBackward0":
        return 1.0, float(node._saved_self_sym_numel)
    if getattr(node, "_saved_reduction", None) == 1:  # a loss function's mean
        total, values = saved("total_weight"), saved("self")
        return 1.0, float(total if total is not None else 1 if values is None else values.numel())
    return 1.0, 1.0


def is_transforming() -> bool:
    """Tell whether torch.func or torch.jit is tracing, whose tensors have no values to read."""
    return torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None


# ---- torch.compile. Its public decorators would import it, which adds a second to `import trainkit` ----


def eager() -> contextlib.AbstractContextManager[object]:
    """Have compiled parts of a model run uncompiled in the block."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def traced_with_its_caller(function: F) -> F:
    """Compile `function`, and all that it calls, only as part of a caller's graph. They get no graphs of their own."""
    _skip_frames_of(function.__code__)
    return function


@needed_for("keeping torch.compile out of trainkit's own functions")
def _skip_frames_of(code: CodeType, and_what_it_calls: bool = True) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(
        code, frames._FrameExecStrategy(skip, skip if and_what_it_calls else frames._FrameAction.DEFAULT)
    )


def hooked(function: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Give a stand-in that calls `hook(function, ...)`. Under torch.compile it is `function`, with the same graphs."""
    compiler_at_work = torch._C._dynamo.eval_frame.get_eval_frame_callback  # type: ignore[attr-defined]

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or compiler_at_work() is not None:
            return function(*args, **kwargs)
        return hook(function, *args, **kwargs)

    _skip_frames_of(stand_in.__code__, and_what_it_calls=False)
    return functools.update_wrapper(stand_in, function)


def uncompiled(function: F) -> F:
    """Keep the function out of all graphs, as `torch.compiler.disable` does."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return traced_with_its_caller(function)


def constant_when_traced(function: F) -> F:
    """Have the compiler call it while it traces, and the graph not, as `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def autograd_in_an_operator(is_grad_enabled: bool) -> Iterator[None]:
    """Turn autograd back on in a custom operator, which runs below it, so that torch's operations record a graph."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),  # type: ignore[attr-defined]
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.set_grad_enabled(is_grad_enabled),
    ):
        yield


def tracer() -> Any:
    """Give the tracer of the graph that is being built. Each graph has its own, and uncompiled code has None."""
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)


def traced_frames() -> Iterator[Any]:
    """Give the frames that are being traced, the innermost first. Each has `f_globals`, `f_code` and `f_lineno`."""
    frame = tracer() and tracer().output.current_tx
    while frame is not None:
        yield SimpleNamespace(f_globals=frame.f_globals, f_code=frame.f_code, f_lineno=frame.lineno)
        frame = frame.parent


@constant_when_traced
def is_tracing_a_subgraph() -> bool:
    """Tell whether a subgraph is being traced, such as the function that activation checkpointing runs twice."""
    return tracer().output.current_tracer.parent is not None


@constant_when_traced
def wants_whole_graphs() -> bool:
    """Tell whether `fullgraph=True` or `capture_dynamic_output_shape_ops` is set for the code that is being traced."""
    return bool(tracer().output.shape_env.allow_dynamic_output_shape_ops)


def is_known_to_be_empty(tensor: Tensor) -> bool:
    """Tell whether the tensor is surely empty, in traced code, where a size may depend on the data."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(tensor.numel() == 0)


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Assert a condition without ending the graph or waiting for a GPU."""
    torch._assert_async(condition, message)


@needed_for("counting torch.compile's graphs", otherwise=0)
def graphs_made() -> int:
    """Count the graphs that torch.compile has made in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextlib.contextmanager
def compiler_settings(recompilations: int) -> Iterator[None]:
    """Have compiled code do what uncompiled code would in the block. A function gets at least so many graphs."""
    from torch._dynamo import config as dynamo
    from torch._dynamo.variables import misc
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    with (
        _patched(
            dynamo,
            recompile_limit=max(getattr(dynamo, "recompile_limit", 0), recompilations),
            suppress_errors=True,  # a function that can't be compiled gets torch's warning, and runs as it is
            trace_numpy=False,  # or np.random would draw from torch's generator, which differs between the ranks
            skip_nnmodule_hook_guards=False,  # or a hook that is added later would never be called
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # or transformers' checkpointed layers stay uncompiled
        ),
        _patched(inductor, fallback_random=True),
        _patched(autograd, donated_buffer=False),  # or a loss couldn't take gradients with retain_graph=True
        # It would draw from a random.Random once, as for random.shuffle, and keep the result in the graph.
        replaced(getattr(misc, "RandomVariable", misc), "is_supported_random_obj", staticmethod(lambda _: False)),
    ):
        yield


def _patched(config: Any, **settings: object) -> contextlib.AbstractContextManager[object]:
    for name in [name for name in settings if not hasattr(config, name)]:
        turn_off(f"setting {name} for torch.compile", "it has no such setting")
        del settings[name]
    return config.patch(settings)


# ---- Tensors and modules ----


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    if tensors and factor != 1:
        torch._foreach_mul_(tensors, factor)


def largest_gaps(tensors: list[Tensor], others: list[Tensor]) -> Tensor:
    """Give each pair's largest difference, over the largest value of its second tensor."""
    gaps = torch._foreach_norm(torch._foreach_sub(tensors, others), torch.inf)
    return torch.stack(list(gaps)) / torch.stack(list(torch._foreach_norm(others, torch.inf)))


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Give the layer's own buffers by name. `named_buffers` would hide those that are None so far."""
    return module._buffers


def stored_buffers(module: nn.Module) -> list[str]:
    """Name the layer's own buffers that its state dict has, without calling that, which may communicate."""
    left_out = getattr(module, "_non_persistent_buffers_set", ())
    return [name for name, _ in module.named_buffers(recurse=False) if name not in left_out]


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Give the layer's own parameters, a tied one under each name, far faster than `named_parameters` does."""
    return module._parameters


def resetter(module: nn.Module) -> Callable[[], None] | None:
    """Give the layer's `reset_parameters`, if it has one. MultiheadAttention has the method under a private name."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def initialiser_of_transformers(module: nn.Module) -> Callable[[nn.Module], None] | None:
    """Give the method with which a model of transformers' initialises one of its layers."""
    return getattr(module, "_init_weights", None) if hasattr(type(module), "base_model_prefix") else None


def shard_offsets(sharded: Any) -> tuple[int, ...]:
    """Say where this rank's shard of a DTensor begins, as it tells torch.distributed.checkpoint."""
    (chunk,) = sharded.__create_chunk_list__()
    return tuple(chunk.offsets)


def version(tensor: Tensor) -> int:
    """Give the tensor's version, which rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def norms(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors)) if tensors else []


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Give the module's children by name, None among them. `named_children` would hide a layer's second name."""
    held = module._modules
    return held if isinstance(held, dict) else dict(held.items())  # a ScriptModule's is no dict


def subclass_state(tensor: Tensor) -> object:
    """Give what a subclass of Tensor holds besides its numbers, as its pickle would."""
    return torch._utils._get_obj_state(tensor)


def as_subclass(plain: Tensor, kind: type[Tensor], state: object) -> Tensor:
    return torch._tensor._rebuild_from_type_v2(lambda: plain, kind, (), state)


def untyped(storage: torch.TypedStorage | torch.UntypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def storage_of(data: Tensor, dtype: torch.dtype | None) -> torch.TypedStorage | torch.UntypedStorage:
    if dtype is None:
        return data.untyped_storage()
    return torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)


# ---- Loader workers, and the process ----


def profiled_as(name: str) -> contextlib.AbstractContextManager[object]:
    """Name the block for a running profiler. `record_function` takes 10 microseconds even where there is none."""
    is_running = getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
    return torch.profiler.record_function(name) if is_running else _NOTHING


@needed_for("checking DataLoaders", otherwise=([], []))
def loader_methods() -> tuple[list[type], list[str]]:
    """Name what starts and restarts a DataLoader's pass, takes its indices and batches, and fetches one in a worker."""
    from torch.utils.data import _utils, dataloader

    base, fetch = dataloader._BaseDataLoaderIter, _utils.fetch
    owners: list[Any] = [base, base, base, base, fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher]
    methods = [base.__init__, base._reset, base._next_index, base.__next__, owners[4].fetch, owners[5].fetch]
    return owners, [method.__name__ for method in methods]


def hide_worker_info() -> None:
    """Make `get_worker_info()` return None in this loader worker, so that a stream doesn't shard itself."""
    torch.utils.data._utils.worker._worker_info = None


def pinned(batch: object) -> object:
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


def memory_file(name: str) -> int:
    """Do what `os.memfd_create` does, on Linux. conda builds its Pythons without that function and the next."""
    return _from_libc("memfd_create", name.encode(), 1)  # MFD_CLOEXEC


def process_descriptor(pid: int) -> int:
    """Open a descriptor that becomes readable when the process ends, as `os.pidfd_open` does."""
    return _from_libc("syscall", 434, pid, 0)  # the number is the same on all of Linux's architectures


def end_with_the_parent() -> None:
    """Have Linux send this process SIGTERM when its parent ends, however that does."""
    if sys.platform == "linux":
        _from_libc("prctl", 1, int(signal.SIGTERM))  # PR_SET_PDEATHSIG


def _from_libc(function: str, *arguments: object) -> int:
    descriptor = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def flags_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return parser._option_string_actions


def unchecked_parser(make: Callable[[], argparse.ArgumentParser]) -> argparse.ArgumentParser:
    """Make a parser without Python 3.14's check that each help is a string. One of Hydra 1.3's only prints as one."""
    with replaced(argparse.ArgumentParser, "_check_help", lambda *_: None):
        parser = make()
    for action in parser._actions:
        action.help = action.help and str(action.help)
    return parser


def frames_by_thread() -> dict[int, FrameType]:
    """Give the other threads' frames. The caller's own would make a cycle, which keeps all alive until a collection."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def main_threads_frame() -> FrameType | None:
    return sys._current_frames().get(main_thread())


def main_thread() -> int:
    return threading.main_thread().ident or 0


def responsible_thread() -> int:
    """Give this thread, or the main one if Python didn't start this one: autograd's threads only work for another."""
    is_foreign = type(threading.current_thread()) is threading._DummyThread  # type: ignore[attr-defined]
    return main_thread() if is_foreign else threading.get_ident()


def excepthook_under_torchs() -> Callable[..., object]:
    """Give `sys.excepthook`, without the wrapper that each `init_process_group` puts around it."""
    hook = sys.excepthook
    while getattr(hook, "__name__", "") == "_distributed_excepthook":
        hook = inspect.getclosurevars(hook).nonlocals["old_hook"]
    return hook


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def join_threads() -> None:
    """Wait for the threads that Python would wait for before it runs the exit handlers."""
    threading._shutdown()  # type: ignore[attr-defined]
