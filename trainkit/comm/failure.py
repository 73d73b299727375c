"""How a job ends when something is wrong: one headline, every rank's account, and no process left."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from trainkit.comm import compat
from trainkit.comm.board import Board
from trainkit.comm.calls import SAME_ORDER, script_line
from trainkit.comm.neighbours import Neighbours
from trainkit.comm.scope import scope
from trainkit.errors import (
    MAX_GROUPS,
    InputError,
    RankMismatch,
    RemoteError,
    at_step,
    group_ranks,
    name_ranks,
    rank_table,
)

ROLL_CALL = 2.5  # seconds that the ranks get to hand in their accounts
FIRST_WORD = 0.5  # seconds in which a rank that has broken a connection may still say why
EXIT_HANDLERS = 2.0  # seconds for the user's, such as an experiment tracker's
MAX_ACCOUNT = 16_000  # characters
# gloo raises a plain RuntimeError when a peer is gone, also inside DDP's backward pass, so only its words tell.
_LOST_PEER = re.compile(
    r"closed by peer|reset by peer|Broken pipe|remote process exited|Read error|Socket closed", re.I
)

ending = threading.Lock()  # held by the thread that ends this process


def headline_of(error: BaseException, rank: int) -> str:
    """What a job prints if this is its first error."""
    if isinstance(error, (InputError, RankMismatch)):
        return f"{type(error).__name__}: {error}"
    if isinstance(error, RemoteError):
        return error.headline
    return f"Rank {rank} failed{at_step(scope.step)}:\n{_traceback(error).rstrip()}"


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def lost_report(last_seen: dict[int, str], rank: int, site: str) -> str:
    """`last_seen` has the ranks that died, with their last raw collectives where those are known."""
    lines = [
        f"Lost {name_ranks(last_seen)}: the process died without an exception while rank {rank} waited in "
        f"{site}{at_step(scope.step)}.",
        "It was killed or it crashed. Look for the out-of-memory killer (dmesg), the scheduler, or a failed machine.",
    ]
    known = {dead: f"was last in {last}" for dead, last in last_seen.items() if last}
    if known and scope.step is None:
        lines.insert(1, rank_table(known))
    return "\n".join(lines)


def say(text: str) -> None:
    print(f"\n{text}\n", end="", file=sys.stderr, flush=True)


def leave(code: int = 1) -> NoReturn:
    """Exit at once: an orderly shutdown would wait for ranks that are gone."""
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


class Ending:
    """Each rank hands in its account, a traceback or a stack, and exits. The first to do so reports for all."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self.folder: Path | None = None  # for failure.txt
        self.last_act: Callable[[], None] | None = None  # of the watchdog's thread, such as a save
        self.neighbours: Neighbours | None = None
        self.kills_the_frozen = True
        self._unsaid = ""  # the headline, until some rank is known to have printed one

    def has_begun(self) -> bool:
        return self.board.has("failure")

    def because_of(self, error: BaseException) -> NoReturn:
        if isinstance(error, KeyboardInterrupt):
            leave(130)
        if threading.current_thread() is threading.main_thread():  # a handler, such as Lightning's, would cut in
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        lost_at = None
        if isinstance(error, RuntimeError) and self.board.size > 1 and _LOST_PEER.search(str(error)):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            lost_at = script_line(frames[-1]) if frames else "an unknown line"
            with contextlib.suppress(RuntimeError):
                self.board.wait("failure", FIRST_WORD)
        self._hand_in(headline_of(error, self.board.rank), _traceback(error), lost_at, show_accounts=False)
        threading.Timer(EXIT_HANDLERS, leave).start()
        compat.run_exit_handlers()
        leave()

    def now(self, headline: str, stack: str, show_stacks: bool = False) -> NoReturn:
        """From the watchdog's thread, while the main one is stuck."""
        self._hand_in(headline, stack, lost_at=None, show_accounts=show_stacks)
        last_act = self.last_act
        if last_act:
            last_act()
        if self.neighbours and self.kills_the_frozen:
            self.neighbours.kill_the_frozen()
        leave()

    def _hand_in(self, headline: str, account: str, lost_at: str | None, show_accounts: bool) -> None:
        ending.acquire()
        self._unsaid = headline
        try:
            self.board.post("account", account[-MAX_ACCOUNT:])
            if self.board.claim("failure"):
                self._report(headline, lost_at, show_accounts)
            else:
                self._unsaid = ""
                self.board.wait("reported", ROLL_CALL + 1)  # torchrun ends all ranks as soon as one exits
        except (RuntimeError, OSError):  # the store went down with its host
            self._say_headline()

    def _say_headline(self) -> None:
        if self._unsaid:
            say(self._unsaid)
        self._unsaid = ""

    def _report(self, headline: str, lost_at: str | None, show_accounts: bool) -> None:
        """With `lost_at`, this rank only saw a connection break at that line, and the roll call finds the cause."""
        if lost_at is None:
            self._say_headline()
        accounts, left = self._roll_call()
        if lost_at is not None:
            headline = self._unsaid = self._name_the_lost(accounts, left, lost_at) or headline
            self._say_headline()

        everyone = {rank: accounts.get(rank, "gave no account\n") for rank in range(self.board.size)}
        sections = [f"--- {name_ranks(ranks)} ---\n{text}" for text, ranks in group_ranks(everyone).items()]
        if show_accounts:
            say("\n".join(sections[:MAX_GROUPS]).rstrip())
        if self.folder:
            path = self.folder / "failure.txt"
            path.write_text("\n".join([headline, "", *sections]), encoding="utf-8")
            say(f"Every rank's account is in {path}")
        self.board.claim("reported")

    def _roll_call(self) -> tuple[dict[int, str], list[int]]:
        """The accounts that come in, and the ranks that had finished their program."""
        deadline = time.monotonic() + ROLL_CALL
        while True:
            accounts = self.board.read("account")
            left = list(self.board.read("left"))
            if len({*accounts, *left}) == self.board.size or time.monotonic() > deadline:
                return accounts, left
            time.sleep(0.05 + self.board.size / 2000)

    def _name_the_lost(self, accounts: dict[int, str], left: list[int], site: str) -> str:
        if left:
            here = f"rank {self.board.rank} waited in {site}{at_step(scope.step)}"
            return f"RankMismatch: {name_ranks(left)} left the program while {here}.\n{SAME_ORDER}"
        silent = set(range(self.board.size)) - set(accounts)
        last_seen = {rank: self.neighbours.last_collective(rank) if self.neighbours else "" for rank in silent}
        return lost_report(last_seen, self.board.rank, site) if silent else ""
