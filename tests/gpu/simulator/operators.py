"""Gives torch's CUDA operators their values.

Each operator first runs its real host code, as a rehearsal in which kernel launches do nothing. So its errors, its
outputs' dtypes and strides, and its waits for the device are torch's own. The values then come from the CPU kernel,
on the same memory.
"""

import ctypes
import importlib.util
import re
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from tests.gpu import simulator

CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
# These only allocate, copy or describe memory, so their real code is enough.
NEED_NO_KERNEL = re.compile(
    r"aten::(empty|resize_|set_|_local_scalar_dense|record_stream|is_set_to|_reshape_alias|_fused_sdp_choice"
    r"|_efficientzero|is_pinned|_pin_memory|_resize_output|_to_sparse|_nested)"
)
# These would call cuBLAS, cuDNN, cuSOLVER or cuFFT, which aren't simulated.
CALL_A_LIBRARY = re.compile(r"aten::(mm|addmm|bmm|baddbmm|addbmm|addmv|dot|vdot|convolution|_addmm|.*linalg|.*fft)")
# These read their result's size back from a kernel, which a rehearsal can't give them.
SIZED_BY_DATA = re.compile(r"aten::(nonzero$|nonzero\.|_?unique|masked_select|repeat_interleave)|torchvision::nms")
# What a rehearsal raises where it needs more of CUDA than is simulated, such as the compiler for complex numbers.
NOT_SIMULATED = re.compile(r"CUDA error|CUDA driver|nvrtc|NVRTC|CUBLAS|libcuda")
# They have no CUDA kernel of their own, but choose one by device.
COMPOSITES = ("aten::convolution", "aten::convolution_backward")

_libraries = []  # a kernel stays registered while its library lives


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def on_host(tensor):
    """A CPU tensor on the same memory."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def copy_on(device, tensor):
    copy = torch.empty_like(tensor, device=device)
    on_host(copy).copy_(on_host(tensor))
    return copy


def catch_up(device):
    """Values are computed at once, so the collectives that are earlier on the stream must have finished."""
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    simulator.library.simulator_catch_up(ctypes.c_void_p(stream))


class Kernel:
    """Takes the place of one operator's CUDA kernel. Its methods pass the call's arguments around as a dict."""

    def __init__(self, name, operator):
        self.name = name
        self.operator = operator
        self.real = torch.library.get_kernel(operator, "CUDA")
        self.schema = operator._schema
        arguments = self.schema.arguments
        self.names = [argument.name for argument in arguments]
        self.written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
        self.tensor_names = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
        self.is_sized_by_data = bool(SIZED_BY_DATA.match(name))
        self.is_foreach = name.startswith("aten::_foreach")
        self.only_overwrites = name.startswith(("aten::zero_", "aten::fill_."))
        self.can_rehearse = not (self.is_sized_by_data or self.is_foreach or CALL_A_LIBRARY.match(name))
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags

    def __call__(self, keys, *args, **kwargs):
        def call(function, values, *first):
            positional = [values[name] for name in self.names[: len(args)]]
            return function(*first, *positional, **{name: values[name] for name in kwargs})

        with torch._C.DisableTorchFunction():
            given = self._with_tensors_for_numbers(dict(zip(self.names, args)) | kwargs)
            device = self._device(given)
            catch_up(device)
            rehearsed, outputs = self._rehearse(call, keys, given)
            if not rehearsed:
                self._do_what_the_host_code_would(given, device)
            on_cpu = self._for_the_cpu(given, widen=rehearsed)
            with self._draws_of_the_device(given, device):
                values = call(self.operator, on_cpu)
            self._write_back(given, on_cpu)
            if self.written and self.schema.returns and all(result.alias_info for result in self.schema.returns):
                return self._written_results(given, kwargs)
            return _filled(outputs, values, device)

    def _with_tensors_for_numbers(self, given):
        """The 2 of `x + 2` is a tensor inside torch, and reaches a Python kernel as a number again."""
        for name in self.tensor_names:
            if isinstance(given.get(name), (int, float, complex)):
                dtype = torch.result_type(tensors_in(list(given.values()))[0], given[name])
                given[name] = torch.tensor(given[name], dtype=dtype, device=CPU)
        return given

    def _device(self, given):
        for tensor in tensors_in(list(given.values())):
            if tensor.is_cuda:
                return tensor.device
        index = torch.device(given.get("device") or "cuda").index
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)

    def _rehearse(self, call, keys, given):
        """Whether the real kernel could be called, and its outputs, which hold no values yet."""
        has_undefined_tensors = any(given.get(name, ...) is None for name in self.tensor_names)
        if not self.can_rehearse or has_undefined_tensors:
            return False, None
        # Host code may clear or copy into what the kernel would write. The copies count in the peak of memory.
        to_keep = [] if self.only_overwrites else self.written
        spare = {name: map_tensors(lambda t: copy_on(t.device, t), given.get(name)) for name in to_keep}
        try:
            return True, call(self.real.call_boxed, given | spare, keys)
        except RuntimeError as error:
            if not NOT_SIMULATED.search(str(error)):
                raise
            return False, None

    def _do_what_the_host_code_would(self, given, device):
        for tensor in tensors_in(list(given.values())):
            is_cpu_scalar = tensor.is_cpu and tensor.dim() == 0
            if tensor.device != device and not is_cpu_scalar and not self.is_foreach:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.name} got {device} and {tensor.device}"
                )
        if self.is_sized_by_data:
            torch.cuda.current_stream(device).synchronize()

    def _for_the_cpu(self, given, widen):
        on_cpu = {}
        for name, value in given.items():
            if isinstance(value, torch.device):
                on_cpu[name] = CPU
            elif isinstance(value, torch.Generator):
                on_cpu[name] = None
            else:
                on_cpu[name] = map_tensors(on_host, value)
        if not widen or self.written or "dtype" in given:
            return on_cpu
        # A GPU computes halves in float32. The rehearsal's outputs have the dtypes to round to.
        on_cpu = {name: map_tensors(_widened, value) for name, value in on_cpu.items()}
        if "half_to_float" in on_cpu:
            on_cpu["half_to_float"] = False
        if on_cpu.get("input_dtype") in HALVES:
            on_cpu["input_dtype"] = torch.float32
        return on_cpu

    @contextmanager
    def _draws_of_the_device(self, given, device):
        """Draws follow the device's generator, which the rehearsal has advanced, and leave the CPU's alone."""
        if not self.is_random:
            yield
            return
        generator = given.get("generator") or torch.cuda.default_generators[device.index]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
            yield

    def _write_back(self, given, on_cpu):
        """The CPU kernel has written in place, unless it had to resize an `out`."""
        for name in self.written:
            for tensor, result in zip(tensors_in(given.get(name)), tensors_in(on_cpu.get(name))):
                if tensor.is_cuda and (tensor.shape != result.shape or tensor.data_ptr() != result.data_ptr()):
                    on_host(tensor.resize_(result.shape)).copy_(result)

    def _written_results(self, given, kwargs):
        count = len(self.schema.returns)
        has_out = any(name in kwargs for name in self.written)
        names = self.written[-count:] if has_out else self.written[:count]
        results = tuple(given[name] for name in names)
        return results[0] if count == 1 else results


def _widened(tensor):
    return tensor.float() if tensor.dtype in HALVES else tensor


def _filled(outputs, values, device):
    """`values` in the rehearsal's `outputs`, or in new tensors where there are none that fit."""
    if isinstance(values, (list, tuple)):
        if not isinstance(outputs, (list, tuple)) or len(outputs) != len(values):
            outputs = [None] * len(values)
        filled = [_filled(output, value, device) for output, value in zip(outputs, values)]
        return filled if isinstance(values, list) else tuple(filled)
    if not isinstance(values, Tensor):
        return values
    if isinstance(outputs, Tensor) and outputs.shape == values.shape:
        on_host(outputs).copy_(values)
        return outputs
    return copy_on(device, values)


def _copy_kernel():
    """Copies to and from the host are memcpy's, which work. Within the device, most need a kernel."""
    real = torch.library.get_kernel(torch.ops.aten.copy_.default, "CUDA")

    def copy(keys, target, source, non_blocking=False):
        with torch._C.DisableTorchFunction():
            if not isinstance(source, Tensor):
                source = torch.tensor(source, dtype=target.dtype, device=CPU)
            catch_up(target.device if target.is_cuda else source.device)
            real.call_boxed(keys, target, source, non_blocking)
            if target.is_cuda and source.is_cuda and target.data_ptr() != source.data_ptr():
                on_host(target).copy_(on_host(source))
        return target

    return copy


def _kernels(namespace):
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith(f"{namespace}::") or NEED_NO_KERNEL.match(name):
            continue
        if name in COMPOSITES or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            base, _, overload = name.partition("::")[2].partition(".")
            operator = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
            if not operator.is_view:
                yield operator, Kernel(name, operator)
    if namespace == "aten":
        yield torch.ops.aten.copy_.default, _copy_kernel()


def install():
    """torch calls this at the end of its import."""
    # torchvision's operators alone: importing the package would take seconds, and needs torch's import to be over.
    for path in Path(importlib.util.find_spec("torchvision").origin).parent.glob("_C*.so"):
        torch.ops.load_library(path)
    for namespace in ("aten", "torchvision"):
        library = torch.library.Library(namespace, "IMPL")
        _libraries.append(library)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that kernels are being replaced
            for operator, kernel in _kernels(namespace):
                library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
