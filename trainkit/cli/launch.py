"""The `trainkit` command. It works out how many ranks to start and where they meet, and hands over to torchrun."""

import logging
import os
import re
import signal
import sys

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from trainkit import compat
from trainkit import device as devices
from trainkit.cli import compare
from trainkit.cli.relay import SignalRelay
from trainkit.comm import launcher
from trainkit.errors import InputError

MAX_CPU_RANKS = 4
CORES_PER_RANK = 2  # at least. On two cores, one rank with two threads is faster than two ranks
_OURS = {"-h", "--help", "-m"}  # torchrun has these too
_NEED_ONE_RANK = {"-h", "--help", "--hydra-help", "--version", "-c", "--cfg", "-i", "--info", "mode=export"}
_MAY_ASK_FOR_A_SWEEP = re.compile(r"-m$|--multirun$|--config-|-c[pnd]|\+*hydra")  # others needn't wait for Hydra here
_SAY_WHERE_TO_MEET = ("nnodes", "node_rank", "master_", "rdzv_", "standalone")


def main() -> int:
    try:
        return _launch(sys.argv[1:])
    except InputError as error:
        sys.exit(f"InputError: {error}")


def _launch(argv: list[str]) -> int:
    if argv[:1] == ["compare"]:
        return compare.main(argv[1:])
    theirs, ours = split(argv)
    module = "trainkit.run"
    if ours[:1] in (["watch"], ["check"]):
        module, ours = f"trainkit.{ours[0]}", ours[1:]
    settings = ours if module == "trainkit.run" else ours[:1] or ["--help"]  # a script's arguments are its own
    given = _given_options(theirs)
    has_rendezvous = any(option.startswith(_SAY_WHERE_TO_MEET) for option in given)
    has_ranks = "nproc_per_node" in given
    is_only_launcher = not _has_other_machines(theirs, given) and launcher.size() == 1
    if module == "trainkit.run" and is_only_launcher and any(_MAY_ASK_FOR_A_SWEEP.match(word) for word in ours):
        from trainkit.cli import sweep

        sys.path[0] = os.getcwd()  # as under `python -m`, for a recipe of the user's
        exit_code = sweep.run_if_asked(theirs, ours)
        if exit_code is not None:
            return exit_code
    ranks = default_ranks(settings, is_watching=module != "trainkit.run")
    if not given and ranks == 1 and launcher.size() == 1 and module == "trainkit.run":
        from trainkit.cli.main import run_as_rank

        sys.path[0] = os.getcwd()  # as under `python -m`, for a recipe of the user's
        run_as_rank()  # a launcher would only import torch once more
    if not has_ranks:
        theirs.append(f"--nproc-per-node={ranks}")
    if has_rendezvous:
        return _torchrun(theirs, module, ours)
    if launcher.srun_tasks() == 1:
        return _torchrun([*theirs, "--standalone"], module, ours)  # a free port, so that jobs can share a machine

    # The tasks of an srun make one job. A task is one rank, unless it has a machine's GPUs to itself.
    has_machine_to_itself = launcher.srun_tasks() == launcher.srun_machines()
    if not has_ranks and not (has_machine_to_itself and _gpus(settings) > 1):
        launcher.adopt_srun()
        os.execv(sys.executable, [sys.executable, "-m", module, *ours])
    host, port = launcher.srun_meeting_point()
    theirs += [f"--nnodes={launcher.srun_tasks()}", f"--node-rank={launcher.rank()}"]
    return _torchrun([*theirs, f"--master-addr={host}", f"--master-port={port}"], module, ours)


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Part torchrun's flags and their values from the rest. They may stand anywhere but after a watched script."""
    flags = compat.flags_of(torchrun.get_args_parser())
    theirs: list[str] = []
    ours: list[str] = []
    words = iter(argv)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in flags or flag in _OURS:
            ours.append(word)
            if flag == "--steps" and ours[0] == "check":
                ours += [] if equals else [next(words, "")]
            elif ours[0] in ("watch", "check") and len(ours) > 1:
                ours += words
            continue
        theirs.append(word)
        if not equals and flags[flag].nargs != 0:
            theirs.append(next(words, ""))
    return theirs, ours


def _given_options(theirs: list[str]) -> set[str]:
    """Name the options given to torchrun, such as `nproc_per_node`: by flags, or by variables as in Kubeflow."""
    flags = [word.partition("=")[0] for word in theirs if word.startswith("--")]
    variables = [name for name in os.environ if name.startswith("PET_")]
    from_flags = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    return from_flags | {name.removeprefix("PET_").lower() for name in variables}


def _has_other_machines(theirs: list[str], given: set[str]) -> bool:
    return "nnodes" in given and torchrun.parse_args([*theirs, "script"]).nnodes not in ("1", "1:1")


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _gpus(ours: list[str]) -> int:
    return 0 if "train.device=cpu" in ours else devices.gpu_count()


def default_ranks(ours: list[str], is_watching: bool = False) -> int:
    if _NEED_ONE_RANK & {*ours, *(word.partition("=")[0] for word in ours)}:
        return 1
    on_cpus = max(2 if is_watching else 1, min(_cores() // CORES_PER_RANK, MAX_CPU_RANKS))
    ranks = _gpus(ours) or on_cpus
    return max(ranks, 2) if "mode=verify" in ours else ranks


def _torchrun(theirs: list[str], module: str, ours: list[str]) -> int:
    relay = SignalRelay() if module == "trainkit.run" else None  # a watched script may not end at a signal
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGINT,SIGHUP,SIGQUIT" + ("" if relay else ",SIGTERM,SIGUSR1"))
    args = torchrun.parse_args([*theirs, "-m", module])
    if len(set(args.nnodes.split(":"))) > 1:  # with a shared store, torchrun dies when a further machine joins
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    args.training_script_args = ours
    if str(args.nproc_per_node).isdigit():
        threads = _cores() // max(1, int(args.nproc_per_node))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
    # The ranks have said what went wrong; torchrun's traceback would bury it.
    for name in ("multiprocessing.api", "agent.server.api"):
        logging.getLogger(f"torch.distributed.elastic.{name}").setLevel(logging.CRITICAL)
    try:
        torchrun.run(args)
    except SignalException as error:
        return relay.exit_code if relay and relay.exit_code is not None else 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode >= 0:
            return failure.exitcode or 1
        number = -failure.exitcode
        print(f"Rank {rank} was ended by {signal.Signals(number).name}.", file=sys.stderr)
        return 128 + number
    return 0


if __name__ == "__main__":
    sys.exit(main())
