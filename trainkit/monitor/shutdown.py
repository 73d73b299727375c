"""Ends a job that has failed, with one headline, every rank's traceback, and no process left.

When one rank fails, the others soon fail too, with errors that only distract. So each rank posts its traceback or stack
to the store, and only the first prints its headline and collects the tracebacks for failure.txt. A timer that needs
neither Python nor another rank ends the process if any of this hangs.
"""

import contextlib
import ctypes
import faulthandler
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from trainkit import compat
from trainkit.comm.calls import SAME_ORDER
from trainkit.comm.callsite import script_line
from trainkit.comm.context import context
from trainkit.errors import MAX_GROUPS, at_step, group_ranks, headline_of, name_ranks, rank_table, traceback_of
from trainkit.monitor.local_ranks import LocalRanks
from trainkit.monitor.store import Store, Unreachable

log = logging.getLogger("trainkit")
# In seconds:
FIRST_WORD = 0.5  # in which a rank that has broken a connection may still say why
COLLECTING = 2.5  # that the ranks get to post their tracebacks
REPORTING = 15.0  # for all of that, with a store that hangs
LAST_ACT = 10.0  # for one that doesn't set a deadline of its own
EXIT_HANDLERS = 2.0  # for the user's, such as an experiment tracker's
MAX_TRACEBACK = 16_000  # characters
# gloo raises a plain RuntimeError when a peer is gone, also inside DDP's backward pass, so only its words tell.
_LOST_PEER = re.compile(
    r"closed by peer|reset by peer|Broken pipe|remote process exited|Read error|Socket closed", re.I
)

in_progress = threading.Lock()  # held by the thread that ends this process
last_words: list[Callable[[int], int | None]] = []  # called with its exit code. One may give a higher


class EndTheJob(Exception):
    """Raised on the monitor's thread. Without a headline, another rank has given one."""

    def __init__(self, headline: str = "", shows_stacks: bool = False) -> None:
        self.headline = headline
        self.shows_stacks = shows_stacks


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"\n{text}\n", end="", file=sys.stderr, flush=True)


def exit_now(code: int = 1) -> NoReturn:
    """End this process and its children at once. An orderly exit would wait for ranks that are gone."""
    code = max([code, *(words(code) or 0 for words in last_words)])
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def exit_within(seconds: float) -> None:
    """Set this process a deadline, from any thread. Until then it ignores the SIGTERM that torchrun soon sends."""
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))


def tells_of_a_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)) is not None


def dead_ranks(store: Store, local_ranks: LocalRanks) -> list[int]:
    """Give the ranks that are known to have ended without a word: on this machine, or together with the store."""
    dead = set(local_ranks.gone())
    with contextlib.suppress(Unreachable):
        if dead:
            dead -= store.read("left").keys() | store.read("traceback").keys()
        store.has("failure")
    if store.is_lost and not dead:
        dead = set(local_ranks.on_first_machine) - {store.rank}
    return [] if store.is_closed else sorted(dead)


def lost_report(dead: Iterable[int], local_ranks: LocalRanks, site: str | None = None) -> str:
    site = site or script_line(compat.main_threads_frame())
    last_seen = {rank: local_ranks.last_collective(rank) for rank in dead}
    lines = [
        f"Lost {name_ranks(last_seen)}: the process died without an exception while rank {local_ranks.store.rank} "
        f"waited in {site}{at_step(context.step)}.",
        "It was killed or it crashed. Look for the out-of-memory killer (dmesg), the scheduler, or a failed machine.",
    ]
    known = {rank: f"was last in {last}" for rank, last in last_seen.items() if last}
    if known and context.step is None:
        lines.insert(1, rank_table(known))
    return "\n".join(lines)


class Shutdown:
    def __init__(self, store: Store, local_ranks: LocalRanks) -> None:
        self.store = store
        self.local_ranks = local_ranks
        self.folder: Path | None = None  # for failure.txt
        self.last_act: Callable[[], None] | None = None  # of the watchdog's thread, such as a save
        self.error: BaseException | None = None  # that the main thread holds back, while it tries to save
        self._has_told = False

    def has_begun(self) -> bool:
        return self.store.has("failure")

    def because_of(self, error: BaseException) -> NoReturn:
        """End the job, from the thread that raised `error`."""
        if isinstance(error, KeyboardInterrupt):
            exit_now(130)
        self._begin()
        lost_at = None
        if self.store.size > 1 and tells_of_a_lost_peer(error):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            lost_at = script_line(frames[-1]) if frames else "an unknown line"
            self.store.wait("failure", FIRST_WORD)
        self._report(headline_of(error, self.store.rank, context.step), traceback_of(error), lost_at)
        self.local_ranks.kill_the_stopped()
        exit_within(EXIT_HANDLERS)
        compat.run_exit_handlers()
        exit_now()

    def now(self, end: EndTheJob) -> NoReturn:
        """End the job from the watchdog's thread, while the main one is stuck."""
        frame = compat.main_threads_frame()
        headline, stack = end.headline, "".join(traceback.format_stack(frame)) if frame else "has no stack\n"
        self._begin()
        if self.error is not None:
            headline, stack = headline_of(self.error, self.store.rank, context.step), traceback_of(self.error)
        self._report(headline, stack, shows_stacks=end.shows_stacks)
        last_act = self.last_act
        if last_act:
            exit_within(LAST_ACT)
            last_act()
        self.local_ranks.kill_the_stopped()
        exit_now()

    def _begin(self) -> None:
        in_progress.acquire()
        exit_within(REPORTING)

    def _report(self, headline: str, own: str, lost_at: str | None = None, shows_stacks: bool = False) -> None:
        """Post this rank's account, and report if it is first. With `lost_at`, it only saw a connection break there."""
        try:
            self.store.post("traceback", own[-MAX_TRACEBACK:])
            if not self.store.claim("failure"):
                headline, lost_at = "", None
                self._follow_the_reporter()
                return
            if lost_at is None:
                self._tell(headline)
            tracebacks, left = self._collect_tracebacks()
            if lost_at is not None:
                headline = self._name_the_lost(tracebacks, left, lost_at) or headline
            self._publish(headline, tracebacks, shows_stacks)
            self.store.post("headline", headline)
            self.store.claim("reported")
        except Unreachable:
            dead = dead_ranks(self.store, self.local_ranks) if lost_at else []
            if dead and lost_at:
                headline = lost_report(dead, self.local_ranks, lost_at)
            if headline and self.local_ranks.is_first_to_report():
                self._publish(headline, {self.store.rank: own}, shows_stacks)
            else:
                time.sleep(FIRST_WORD)  # torchrun ends all ranks once one exits

    def _follow_the_reporter(self) -> None:
        """Wait for the report, since torchrun ends all ranks once one exits. Rank 0 repeats another machine's."""
        self.store.wait("reported", COLLECTING + 1)
        if self.store.rank != 0:
            return
        self.local_ranks.look_for_more()  # the job may have failed at its very start
        for reporter, headline in self.store.read("headline").items():
            if reporter in self.local_ranks.on_first_machine:
                log.debug(headline)
            else:
                self._publish(headline, self.store.read("traceback"), shows_stacks=False)

    def _tell(self, headline: str) -> None:
        if not self._has_told:
            self._has_told = True
            say(headline)
            log.debug(headline)  # into the job's log file, on rank 0

    def _publish(self, headline: str, tracebacks: dict[int, str], shows_stacks: bool) -> None:
        self._tell(headline)
        everyone = {rank: tracebacks.get(rank, "gave no account\n") for rank in range(self.store.size)}
        sections = [f"--- {name_ranks(ranks)} ---\n{text}" for text, ranks in group_ranks(everyone).items()]
        if shows_stacks:
            say("\n".join(sections[:MAX_GROUPS]).rstrip())
        if self.folder is None:
            return
        path = self.folder / "failure.txt"
        with contextlib.suppress(OSError):  # this machine may not have the folder
            path.write_text("\n".join([headline, "", *sections]), encoding="utf-8", errors="backslashreplace")
            say(f"Every rank's account is in {path}")

    def _collect_tracebacks(self) -> tuple[dict[int, str], list[int]]:
        """Wait for the ranks' tracebacks. Give those, and the ranks that had finished their program."""
        deadline = time.monotonic() + COLLECTING
        while True:
            mute = [*self.local_ranks.gone(), *self.local_ranks.stopped()]
            tracebacks = self.store.read("traceback")
            left = list(self.store.read("left"))
            if len({*tracebacks, *left, *mute}) == self.store.size or time.monotonic() > deadline:
                return tracebacks, left
            time.sleep(0.05 + self.store.size / 2000)

    def _name_the_lost(self, tracebacks: dict[int, str], left: list[int], site: str) -> str:
        if left:
            here = f"rank {self.store.rank} waited in {site}{at_step(context.step)}"
            return f"RankMismatch: {name_ranks(left)} left the program while {here}.\n{SAME_ORDER}"
        silent = set(range(self.store.size)) - set(tracebacks)
        return lost_report(silent, self.local_ranks, site) if silent else ""
