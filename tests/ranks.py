"""Real processes for tests: reused pools of gloo ranks, and whole jobs through torchrun. All have deadlines."""

import contextlib
import functools
import importlib
import inspect
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest

from tests.gpu import hardware
from tests.gpu.simulator import journal

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
POOLS = {}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(pipe, rank, size, port, device):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as under torchrun
    import torch

    import trainkit
    from trainkit.comm import notices

    torch.set_num_threads(1)
    trainkit.init(device)
    while True:
        module, name, args, kwargs = pipe.recv()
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
        environment = {}
        if device != "cpu":
            environment = hardware.environment(size if device == "cuda" else 1, self.folder.name)
        context, port = multiprocessing.get_context("spawn"), free_port()
        self.pipes, self.processes = [], []
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            if "PYTHONPATH" in environment:  # a spawned process takes over this one's path
                patch.syspath_prepend(environment["PYTHONPATH"].split(os.pathsep)[0])
            for rank in range(size):
                ours, theirs = context.Pipe()
                self.pipes.append(ours)
                self.processes.append(context.Process(target=_serve, args=(theirs, rank, size, port, device)))
                self.processes[-1].start()

    def run(self, function, args, kwargs, deadline):
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        for pipe in waiting:
            pipe.send((function.__module__, function.__name__, args, kwargs))
        results, end = {}, time.monotonic() + deadline
        while waiting:
            ready = wait([*waiting, *(process.sentinel for process in self.processes)], max(0, end - time.monotonic()))
            ready = [pipe for pipe in ready if pipe in waiting]
            if not ready:
                journal.check(self.folder.name, finished=False)
                pytest.fail(f"ranks {list(waiting.values())} died, or gave no answer in {deadline} s", pytrace=False)
            rank = waiting.pop(ready[0])
            ok, results[rank] = ready[0].recv()
            if not ok:
                pytest.fail(f"rank {rank} of {len(self.pipes)}: {results[rank]}", pytrace=False)
        journal.check(self.folder.name)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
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

    def __init__(self, folder, *command, name="output", env=None, gpus=0, simulated=False):
        self.log = Path(folder) / f"{name}.txt"
        self.journals = Path(folder) / f"{name}-journals"
        environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        if gpus:
            self.journals.mkdir()
            environment |= hardware.environment(gpus, self.journals, simulated)
        else:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        environment |= env or {}
        with open(self.log, "w") as log:
            command = [str(BIN / command[0]), *map(str, command[1:])]
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, stdin=subprocess.DEVNULL
            )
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
        return next(p for p in psutil.Process(self.process.pid).children() if p.environ().get("RANK") == str(number))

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

    def finish(self, deadline=120):
        """Wait for the launcher, and then briefly for everything that it started."""
        self.until(lambda: self.process.poll() is not None, deadline)
        self.ended, self.code = time.time(), self.process.returncode
        self.until(lambda: not self.descendants(), 5)
        journal.check(self.journals, finished=self.code == 0)
        return self

    def kill(self):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)


def torchrun(folder, ranks, *arguments, **options):
    return Job(folder, "torchrun", "--standalone", f"--nproc-per-node={ranks}", *arguments, **options)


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
