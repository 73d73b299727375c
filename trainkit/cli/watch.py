"""What each rank of `trainkit watch` does: run an unchanged script as Python would, with trainkit's monitor on."""

import os
import runpy
import sys
import traceback
from pathlib import Path
from types import TracebackType

from trainkit import compat, world
from trainkit.comm import launcher
from trainkit.comm.callsite import script_line
from trainkit.errors import missing_path

USAGE = """usage: trainkit watch [torchrun's flags] SCRIPT [ARGS ...]
       torchrun [torchrun's flags] -m trainkit.watch SCRIPT [ARGS ...]
       python -m trainkit.watch SCRIPT [ARGS ...]    for a script that starts its own ranks

Runs the script unchanged, and ends the job with each rank's line if the ranks part ways. SCRIPT may be -m MODULE."""
OLD_TORCH = (
    "trainkit: this torch has no hooks on collectives (2.14 has), so operations, sizes and subgroups aren't compared. "
    "An exception, a dead, frozen or slow rank, and replicas that differ are still reported."
)


def run_as_rank() -> None:
    run(*prepare(USAGE))


def prepare(usage: str) -> tuple[str, bool]:
    """Begin to watch, and leave the script its arguments. Give its name, and whether that is a module's."""
    arguments = sys.argv[1:]
    launchers_own = []  # torch.distributed.launch puts this before all others
    if arguments and arguments[0].startswith(("--local-rank=", "--local_rank=")):
        launchers_own.append(arguments.pop(0))
    is_module = arguments[:1] == ["-m"]
    if is_module:
        del arguments[0]
    if not arguments or arguments[0].startswith("-"):
        say_once(usage)
        sys.exit(0 if arguments[:1] in (["-h"], ["--help"]) else 2)
    target, *rest = arguments
    if not is_module and not os.path.exists(target):
        say_once(f"InputError: {missing_path('the script', Path(target))}")
        sys.exit(2)
    if not compat.has_collective_hooks():
        say_once(OLD_TORCH)

    world.watch()
    if not launcher.has_rendezvous():
        _watch_the_ranks_that_it_starts(target if is_module else os.path.abspath(target))
    sys.argv = [target, *launchers_own, *rest]
    return target, is_module


def say_once(text: str) -> None:
    if launcher.rank() == 0:
        print(text, file=sys.stderr)


def _watch_the_ranks_that_it_starts(target: str) -> None:
    """Have new interpreters, such as those of Lightning and mp.spawn, import children/sitecustomize.py first."""
    paths = [str(Path(__file__).with_name("children")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["TRAINKIT_WATCHED"] = target


def run(target: str, is_module: bool) -> None:
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(target))
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as exit:
        *_, (innermost, _) = traceback.walk_tb(exit.__traceback__)
        world.note_exit(script_line(innermost))
        raise
    except Exception as error:
        own = _from_the_script_on(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(own), own)
        sys.exit(1)


def _from_the_script_on(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
