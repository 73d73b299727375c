"""Builds the simulator, and gives the environment that puts a process on it.

python -m tests.gpu.simulator.build                   builds it
python -m tests.gpu.simulator.build 3 COMMAND ...     runs a command on three devices, and checks its journals
"""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from tests.gpu.simulator import journal

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SITE = Path(sysconfig.get_path("purelib"))
# The CUDA wheels lack the compiler's own headers, which Triton's has.
INCLUDES = [SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include", SITE / "nvidia/nccl/include"]
# nccl.h would pull in the half-precision headers, which need nvcc.
SKIPPED_HEADERS = ["-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__", "-D__CUDA_FP8_H__"]
SOURCES = [HERE / "runtime.cpp", HERE / "nccl.cpp"]


class Unavailable(Exception):
    """The simulator can't be built on this machine."""


@functools.cache
def build():
    """The folder with the library. It is made once for each version of the sources and of torch."""
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("the simulated GPU needs Linux and g++")
    version = metadata.version("torch")
    if not all(folder.is_dir() for folder in INCLUDES):
        raise Unavailable(f"the simulated GPU needs a build of torch for CUDA 13, and {version} is another")
    key = hashlib.sha256(version.encode())
    for path in [*SOURCES, HERE / "device.h", Path(__file__)]:
        key.update(path.read_bytes())
    folder = ROOT / "build" / f"simulator-{key.hexdigest()[:12]}"
    if not (folder / "libcuda.so.1").exists():
        _register_with_torch(folder)
        _compile(folder)
    return folder


def _register_with_torch(folder):
    """At the end of its import, torch calls each `torch.backends` entry point on Python's path."""
    package = folder / "simulated_gpu-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-gpu\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[torch.backends]\nsimulated = tests.gpu.simulator.operators:install\n")


def _write_refusals(folder):
    """A weak definition of each function that the real NCCL exports, which holds where nccl.cpp has none."""
    listing = subprocess.check_output(["nm", "-D", "--defined-only", SITE / "nvidia/nccl/lib/libnccl.so.2"], text=True)
    names = re.findall(r" [TW] (nccl\w+)", listing)
    stubs = [f'__attribute__((weak)) void {name}() {{ simulator_refuse("{name}"); }}' for name in names]
    path = folder / "refusals.cpp"
    path.write_text("\n".join(['extern "C" {', "void simulator_refuse(const char*);", *stubs, "}"]))
    return path


def _compile(folder):
    partial = folder / f"partial-{os.getpid()}"
    command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    command += [*SKIPPED_HEADERS, *(f"-I{path}" for path in INCLUDES), *SOURCES, _write_refusals(folder), "-o", partial]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"the simulated GPU doesn't compile:\n{result.stderr[-2000:]}")
    partial.replace(folder / "libcuda.so.1")


def environment(devices, folder):
    """The variables for the processes of one job, whose messages and journals go into `folder`."""
    paths = [str(build()), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "LD_PRELOAD": str(build() / "libcuda.so.1"),
        "PYTHONPATH": os.pathsep.join(paths),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
        "SIMULATED_GPUS": str(devices),
        "SIMULATOR_FOLDER": str(folder),
    }


def main(arguments):
    try:
        build()
    except Unavailable as reason:
        print(reason, file=sys.stderr)
        return 1
    if not arguments:
        return 0
    with tempfile.TemporaryDirectory() as folder:
        code = subprocess.call(arguments[1:], env=os.environ | environment(int(arguments[0]), folder))
        journal.check(folder, finished=code == 0)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
