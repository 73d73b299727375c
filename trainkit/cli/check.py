"""What each rank of `trainkit check` does: watch a script with the checks on, and sum up their findings."""

import gc
import json
import math
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from trainkit import compat
from trainkit.checks import findings
from trainkit.checks.session import PATIENCE, STOPPED, Session
from trainkit.cli import watch
from trainkit.comm import launcher
from trainkit.monitor import shutdown

USAGE = """usage: trainkit check [--steps N] [torchrun's flags] SCRIPT [ARGS ...]
       torchrun [torchrun's flags] -m trainkit.check [--steps N] SCRIPT [ARGS ...]
       python -m trainkit.check [--steps N] SCRIPT [ARGS ...]    for a script that starts its own ranks

Runs the script unchanged, as `trainkit watch` does, and reports its silent bugs. The exit code is 1 if there is an
error, or if nothing could be checked. --steps ends the script after N updates. SCRIPT may be -m MODULE."""
FOR_CHILDREN = "TRAINKIT_CHECKED"


def run_as_rank() -> None:
    steps = _take_steps()
    script = watch.prepare(USAGE)
    descriptor, name = tempfile.mkstemp(prefix="trainkit-check-")
    os.close(descriptor)
    session = Session(Path(name), steps, is_a_child=False)
    session.open()
    closing, pid = threading.Lock(), os.getpid()

    def sum_up(code: object) -> int:
        """Print the summary, once and on rank 0, and give the exit code that it calls for. `code` is the script's."""
        if os.getpid() != pid or not closing.acquire(blocking=False):
            return 0
        text, has_passed = findings.summary(session.file.read_text(encoding="utf-8"))
        session.file.unlink()
        if not session.is_main:
            return 0
        shutdown.say(text + "\nThe script didn't come to its end." * bool(code))
        if not has_passed:
            time.sleep(0.5)  # torchrun ends the other ranks once one fails, and they may be closing their files
        return int(not has_passed)

    shutdown.last_words.append(sum_up)
    if not launcher.has_rendezvous():
        os.environ[FOR_CHILDREN] = json.dumps([name, steps])
        if steps:
            threading.Thread(target=_end_with_the_children, args=(session.file,), daemon=True).start()
    code: object = 0
    try:
        watch.run(*script)
    except SystemExit as exit:
        code = exit.code
    except KeyboardInterrupt:
        if session.hooks.run:
            shutdown.exit_now(130)
        code = 130
    # All that Python would still do comes first, since it may save or communicate.
    compat.join_threads()
    compat.run_exit_handlers()
    gc.collect()
    session.leave(math.inf if launcher.hosts_the_store() and not code else PATIENCE)
    verdict = sum_up(code)
    sys.exit(code or verdict)  # type: ignore[arg-type]


def check_a_child() -> None:
    """Check a rank that the checked script has started."""
    name, steps = json.loads(os.environ[FOR_CHILDREN])
    Session(Path(name), steps, is_a_child=True).open()


def _take_steps() -> int | None:
    """Take --steps out of the arguments. It stands before the script, and perhaps after the launcher's --local-rank."""
    position = 1 + (sys.argv[1:2] != [] and sys.argv[1].startswith("--local"))
    flag, equals, value = "".join(sys.argv[position : position + 1]).partition("=")
    if flag != "--steps":
        return None
    value = value if equals else "".join(sys.argv[position + 1 : position + 2])
    del sys.argv[position : position + (1 if equals else 2)]
    if not value.isdecimal() or int(value) < 1:
        watch.say_once(f"InputError: --steps takes a number of updates, not {value!r}.")
        sys.exit(2)
    return int(value)


def _end_with_the_children(file: Path) -> None:
    """End a script whose ranks have come to --steps, before it goes on as if they had finished."""
    while file.exists() and STOPPED not in file.read_text(encoding="utf-8"):
        time.sleep(0.1)
    if file.exists() and launcher.rank() == 0 and not compat.process_groups():
        shutdown.exit_now(0)
