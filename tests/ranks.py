"""Real processes for tests: reused pools of gloo ranks, and whole jobs through torchrun. All have deadlines."""

import contextlib
import functools
import importlib
import inspect
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import psutil
import pytest

from tests import nursery
from tests.gpu import hardware
from tests.gpu.simulator import journal

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
POOLS = {}
NURSERIES = {}  # by the GPUs that they see


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment_for(gpus, journals, simulated=False):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    environment.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)  # this process's import of trainkit has set it
    return environment | (hardware.environment(gpus, journals, simulated) if gpus else {"CUDA_VISIBLE_DEVICES": ""})


def start(command, folder, environment, log, fresh=False):
    """A process, from the nursery where that can give it. Real GPUs don't survive a fork."""
    program, *arguments = map(str, command)
    gpus = environment["CUDA_VISIBLE_DEVICES"]
    has_real_gpus = gpus and "SIMULATED_GPUS" not in environment
    with open(log, "a") as file:
        if fresh or has_real_gpus or program not in ("python", "torchrun", "trainkit") or arguments[:1] == ["-c"]:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            return subprocess.Popen([str(BIN / program), *arguments], cwd=folder, env=environment, **streams)
    if gpus not in NURSERIES:
        NURSERIES[gpus] = nursery.Nursery(
            environment_for(len(gpus.split(",")) if gpus else 0, tempfile.gettempdir(), True)
        )
    if program != "python":
        arguments.insert(0, str(BIN / program))
    return nursery.Child(NURSERIES[gpus], arguments, folder, environment, log)


def serve(address, device):
    """One rank of a pool."""
    import trainkit
    from trainkit.cli import tuning
    from trainkit.comm import notices

    tuning.preload_for_workers()
    pipe = Client(address)
    pipe.send(int(os.environ["RANK"]))
    trainkit.init(device)
    while True:
        module, name, args, kwargs = pickle.loads(pipe.recv_bytes())
        notices.forget()
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pool:
    """Ranks that stay alive between tests. `device` is "cpu", "cuda" for a GPU each, or "cuda:0" to share one."""

    def __init__(self, size, device):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "output.txt")
        environment = environment_for({"cpu": 0, "cuda": size}.get(device, 1), self.folder.name)
        environment |= {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        address = os.path.join(self.folder.name, "socket")
        with Listener(address, backlog=size) as listener:
            listener._listener._socket.settimeout(180)
            command = ["python", "-m", "tests.ranks", address, device]
            self.processes = [
                start(command, os.getcwd(), environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, self.log)
                for rank in range(size)
            ]
            self.pipes = sorted((listener.accept() for _ in range(size)), key=lambda pipe: pipe.recv())

    def run(self, function, args, kwargs, deadline):
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        for pipe in waiting:
            # `send` would pass a tensor by a file descriptor, which only multiprocessing's own children can take.
            pipe.send_bytes(pickle.dumps((function.__module__, function.__name__, args, kwargs)))
        results, end = {}, time.monotonic() + deadline
        try:
            while waiting:
                ready = wait(list(waiting), max(0, end - time.monotonic()))
                try:
                    ok, results[waiting[ready[0]]] = ready[0].recv()
                except (IndexError, EOFError, OSError):
                    journal.check(self.folder.name, finished=False)
                    pytest.fail(f"ranks {[*waiting.values()]} died, or gave no answer in {deadline} s", pytrace=False)
                rank = waiting.pop(ready[0])
                if not ok:
                    pytest.fail(f"rank {rank} of {len(self.pipes)}: {results[rank]}", pytrace=False)
        finally:
            print(self.log.read_text(errors="replace"), end="")
            os.truncate(self.log, 0)
        journal.check(self.folder.name)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.send_signal(signal.SIGKILL)
        while any(process.poll() is None for process in self.processes):
            time.sleep(0.01)
        self.folder.cleanup()


def run_on(size, function, *args, deadline=120, device="cpu", **kwargs):
    """Call a module-level function on every rank of a pool, and return each rank's result."""
    key = (size, device)
    if key not in POOLS:
        POOLS[key] = Pool(size, device)
    try:
        return POOLS[key].run(function, args, kwargs, deadline)
    except BaseException:
        POOLS.pop(key).close()
        raise


def on_ranks(*sizes, device="cpu", deadline=120):
    """Run a test's body on every rank, for each of these numbers of ranks. A test's own `device` comes first."""

    def decorate(function):
        @functools.wraps(function)
        def test(**kwargs):
            for size in sizes:
                own = {**kwargs}
                if "tmp_path" in own:
                    (path := own["tmp_path"] / f"on-{size}").mkdir()
                    own["tmp_path"] = path
                arguments = [own.pop(name) for name in inspect.signature(function).parameters if name in own]
                run_on(size, function, *arguments, device=kwargs.get("device", device), deadline=deadline)

        return test

    return decorate


class Job:
    """A command in the background, with its output in a file. It sees `gpus` GPUs, real or simulated."""

    def __init__(self, folder, *command, name="output", env=None, gpus=0, simulated=False, fresh=False, start=start):
        self.log = Path(folder) / f"{name}.txt"
        self.log.write_text("")
        self.journals = Path(folder) / f"{name}-journals"
        if gpus:
            self.journals.mkdir()
        environment = environment_for(gpus, self.journals, simulated) | (env or {})
        self.process = start(command, folder, environment, self.log, fresh or "PYTHONPATH" in (env or {}))
        self.family = set()

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.family.update(psutil.Process(self.process.pid).children(recursive=True))
        alive = []
        for process in self.family:
            with contextlib.suppress(psutil.NoSuchProcess):
                alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return alive

    def rank(self, number):
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)[number]

    def until(self, condition, deadline=120):
        end = time.monotonic() + deadline
        while not condition():
            if time.monotonic() > end or (
                self.process.poll() is not None and not self.descendants() and not condition()
            ):
                self.kill()
                pytest.fail(f"the job ended or ran past its deadline:\n{self.output}", pytrace=False)
            self.descendants()
            time.sleep(0.05)

    def finish(self, deadline=120, launches_in_order=True):
        """Wait for the launcher, and then briefly for everything that it started."""
        self.until(lambda: self.process.poll() is not None, deadline)
        self.ended, self.code = time.time(), self.process.returncode
        self.until(lambda: not self.descendants(), 5)
        if launches_in_order:
            journal.check(self.journals, finished=self.code == 0)
        return self

    def kill(self):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)


def torchrun(folder, ranks, *arguments, **options):
    return Job(folder, "torchrun", "--standalone", f"--nproc-per-node={ranks}", *arguments, **options)


def run_release(tmp_path, *arguments):
    """Run a command with the last release, which takes git's history."""
    release = tmp_path / "release"
    if not release.exists():
        archive = subprocess.run(
            ["git", "archive", "b6257ce", "trainkit", "recipes", "configs"], cwd=ROOT, capture_output=True
        )
        if archive.returncode:
            pytest.skip("this checkout doesn't have the commit b6257ce")
        release.mkdir()
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=release, check=True)
        for name in ("recipes", "configs"):
            os.rename(release / name, release / f"trainkit_{name}")
    done = torchrun(tmp_path, 1, "-m", "trainkit.run", *arguments, env={"PYTHONPATH": str(release)}).finish()
    assert done.code == 0, done.output


def metrics(out, key="train/loss"):
    lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    return [(line["step"], line[key]) for line in lines if key in line]


@contextlib.contextmanager
def one_warning(pattern):
    """On rank 0, the block must give exactly one warning, which fits; on other ranks, none. None expects none."""
    from trainkit.comm import notices

    notices.forget()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    texts = [str(warning.message) for warning in caught if warning.category is UserWarning]
    expected = 1 if pattern and os.environ.get("RANK", "0") == "0" else 0
    assert len(texts) == expected and all(re.search(pattern, text) for text in texts), texts


def logged_warnings(out):
    return re.findall("WARNING (.*)", (Path(out) / "train.log").read_text())


def uneven(count, rank, size):
    """A rank's slice of `count` rows, with shares that grow with the rank."""
    bounds = [count * k * (k + 1) // (size * (size + 1)) for k in range(size + 1)]
    return slice(bounds[rank], bounds[rank + 1])


if __name__ == "__main__":
    serve(*sys.argv[1:])
