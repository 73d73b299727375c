"""The `trainkit` command: count the devices, and hand over to torchrun."""

import logging
import os
import signal
import sys

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

MAX_CPU_RANKS = 4
_OURS = {"-h", "--help", "-m"}  # torchrun has these too


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """torchrun's flags with their values, wherever they stand, and the rest."""
    actions = torchrun.get_args_parser()._option_string_actions
    theirs, ours, words = list[str](), list[str](), iter(argv)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in actions or flag in _OURS:
            ours.append(word)
        else:
            theirs += [word] if equals or actions[flag].nargs == 0 else [word, next(words, "")]
    return theirs, ours


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_ranks(ours: list[str]) -> int:
    if {"-h", "--help", "-c", "--cfg", "--cfg=job"} & set(ours):
        return 1
    gpus = 0 if "train.device=cpu" in ours else torch.cuda.device_count()
    return max(gpus or min(cores(), MAX_CPU_RANKS), 2 if "mode=verify" in ours else 1)


def main() -> int:
    theirs, ours = split(sys.argv[1:])
    flags = {word.partition("=")[0].replace("_", "-") for word in theirs}
    if "--nproc-per-node" not in flags and "PET_NPROC_PER_NODE" not in os.environ:
        theirs.append(f"--nproc-per-node={default_ranks(ours)}")
    if not any(flag.startswith(("--nnodes", "--rdzv", "--master", "--node-rank")) for flag in flags):
        theirs.append("--standalone")  # a free port, so that two jobs can share a machine
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
    args = torchrun.parse_args([*theirs, "-m", "trainkit.run"])
    args.training_script_args = ours
    if str(args.nproc_per_node).isdigit():
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // max(1, int(args.nproc_per_node)))))
    # The ranks have said what went wrong; torchrun's traceback would bury it.
    for name in ("multiprocessing.api", "agent.server.api"):
        logging.getLogger(f"torch.distributed.elastic.{name}").setLevel(logging.CRITICAL)
    try:
        torchrun.run(args)
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"Rank {rank} was ended by {signal.Signals(-failure.exitcode).name}.", file=sys.stderr)
        return failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
    return 0
