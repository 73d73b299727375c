"""Python processes that start at once, since they are forked from one that has imported torch already.

That import would be most of the tests' time. A torchrun from here is the real one, except that it forks its ranks too.
trainkit isn't imported beforehand. The interpreter's own start and end aren't run, so some tests ask for `fresh` jobs.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import stat
import subprocess
import sys
import threading

IMPORTED = ["torch._dynamo", "torch.distributed.run", "torch.distributed.fsdp", "torch.utils.tensorboard"]
IMPORTED += ["torchvision", "hydra", "psutil", "pytest"]


class Nursery:
    def __init__(self, environment, wrapper=()):
        """`wrapper` is a command that becomes the rest of its command line, as `unshare` does."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen([*wrapper, sys.executable, __file__], env=environment, text=True, **pipes)
        self.pid = self._server.pid

    def ask(self, *request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def close(self):
        self._server.communicate()


class Child:
    """As much of a Popen as the tests use. `arguments` are those of `python`."""

    def __init__(self, nursery, arguments, folder, environment, log):
        self._nursery = nursery
        self.pid = nursery.ask("start", arguments, str(folder), dict(environment), str(log))
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._nursery.ask("poll", self.pid)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


class _ForkedRank(subprocess.Popen):
    def _execute_child(self, arguments, *_options):
        self.pid = os.fork()
        if self.pid == 0:
            os.setsid()
            _become([word for word in arguments[1:] if word != "-u"], self.environment)
        self._child_created = True


def _fork_a_rank(_handler, arguments, environment):
    return type("Rank", (_ForkedRank,), {"environment": environment})(arguments)


def _become(arguments, environment):
    import numpy
    import torch

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    torch.default_generator.seed()
    numpy.random.seed()
    code = 0
    try:
        _run(*arguments)
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


def _run(first, *rest):
    if first == "-m":
        sys.argv, sys.path[0] = list(rest), os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


def _start(arguments, folder, environment, log):
    pid = os.fork()
    if pid == 0:
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
        os.dup2(1, 2)
        _become(arguments, environment)
    return pid


def _poll(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _serve():
    sys.path[0] = os.getcwd()
    gc.disable()
    import torch

    # Once torch has asked CUDA for its devices, it refuses them to a forked process.
    torch._C._cuda_getDeviceCount = lambda: int(os.environ.get("SIMULATED_GPUS", 0))
    for name in IMPORTED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    SubprocessHandler._popen = _fork_a_rank
    sys.dont_write_bytecode = False
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        print(json.dumps({"start": _start, "poll": _poll}[verb](*arguments)), flush=True)


if __name__ == "__main__":
    _serve()
