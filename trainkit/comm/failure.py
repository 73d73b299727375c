"""How a job ends when something is wrong: one headline, every rank's account, and no process left."""

import atexit
import contextlib
import json
import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from trainkit.comm.calls import SAME_ORDER, at_step, user_line
from trainkit.comm.link import Link
from trainkit.errors import MAX_GROUPS, InputError, RankMismatch, group_ranks, name_ranks

ROLL_CALL = 2.5  # seconds that the ranks get to hand in their accounts
MAX_ACCOUNT = 16_000  # characters
_LOST_PEER = re.compile(
    r"closed by peer|reset by peer|Broken pipe|remote process exited|Read error|Socket closed", re.I
)

ending = threading.Lock()  # held by the thread that ends this process


class Board:
    """The notes that ranks leave for one another in the store."""

    def __init__(self, store: dist.Store, link: Link, folder: Callable[[], Path | None]) -> None:
        self.store, self.link, self.folder = store, link, folder
        self._posted: set[str] = set()

    def post(self, topic: str, note: Any) -> None:
        self.store.set(f"{topic}/{self.link.rank}", json.dumps(note))
        if topic not in self._posted:
            self._posted.add(topic)
            self.store.append(f"{topic}/ranks", f"{self.link.rank} ")  # type: ignore[attr-defined]

    def read(self, topic: str) -> dict[int, Any]:
        """The latest note of each rank that has posted one, in three requests however many ranks there are."""
        if not self.has(f"{topic}/ranks"):
            return {}
        ranks = [int(rank) for rank in self.store.get(f"{topic}/ranks").split()]
        return dict(zip(ranks, map(json.loads, self.store.multi_get([f"{topic}/{rank}" for rank in ranks]))))

    def has(self, key: str) -> bool:
        return self.store.check([key])

    def claim(self, key: str) -> bool:
        """Whether this rank was the first to ask for `key`."""
        return self.store.compare_set(key, "", str(self.link.rank)) == str(self.link.rank).encode()

    def wait(self, key: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.has(key) and time.monotonic() < deadline:
            time.sleep(0.05)


def stop(error: BaseException, board: Board) -> NoReturn:
    """End the job because this rank raised `error`."""
    if isinstance(error, KeyboardInterrupt):
        leave(130)
    link = board.link
    account = "".join(traceback.format_exception(error))
    if isinstance(error, (InputError, RankMismatch)):
        headline = f"{type(error).__name__}: {error}"
    else:
        headline = f"Rank {link.rank} failed{at_step(link.step)}:\n{account.rstrip()}"
    lost = isinstance(error, RuntimeError) and link.size > 1 and bool(_LOST_PEER.search(str(error)))
    if getattr(error, "second_hand", False):
        with contextlib.suppress(RuntimeError):
            board.wait("failure", 1.0)  # let the rank with the cause speak
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    site = user_line(frames[-1]) if frames else ""
    end_job(board, headline, account, lost_at=site if lost else None, clean_up=True)


def end_job(
    board: Board, headline: str, account: str, lost_at: str | None = None, stacks: bool = False, clean_up: bool = False
) -> NoReturn:
    """Hand in this rank's account and exit. The first rank to get here reports for all.

    With `lost_at`, this rank only saw a connection break at that line, and a roll call finds the cause.
    """
    ending.acquire()
    printed = False
    try:
        board.post("account", account[-MAX_ACCOUNT:])
        if not board.claim("failure"):
            printed = True
            board.wait("reported", ROLL_CALL + 1)  # torchrun ends all ranks as soon as one exits
        else:
            if lost_at is None:
                printed = say(headline)
            accounts, left = _roll_call(board)
            if lost_at is not None:
                headline = _name_the_lost(board.link, accounts, left, lost_at) or headline
                printed = say(headline)
            _write_report(board, headline, accounts, stacks)
            board.store.set("reported", "")
    except (RuntimeError, OSError):  # the store went down with its host
        if not printed:
            say(headline)
    if clean_up:  # the user's exit handlers, such as an experiment tracker's, get a moment
        threading.Timer(2.0, leave).start()
        atexit._run_exitfuncs()
    leave()


def leave(code: int = 1) -> NoReturn:
    """Exit at once: an orderly shutdown would wait for ranks that are gone."""
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def say(text: str) -> bool:
    print(f"\n{text}\n", end="", file=sys.stderr, flush=True)
    return True


def _roll_call(board: Board) -> tuple[dict[int, str], list[int]]:
    """The accounts that come in, and the ranks that had finished their program."""
    deadline = time.monotonic() + ROLL_CALL
    while True:
        accounts, left = board.read("account"), list(board.read("left"))
        if len({*accounts, *left}) == board.link.size or time.monotonic() > deadline:
            return accounts, left
        time.sleep(0.05 + board.link.size / 2000)


def _name_the_lost(link: Link, accounts: dict[int, str], left: list[int], site: str) -> str:
    here = f"rank {link.rank} waited{' in ' + site if site else ''}{at_step(link.step)}"
    if left:
        return f"RankMismatch: {name_ranks(left)} left the program while {here}.\n{SAME_ORDER}"
    if silent := set(range(link.size)) - set(accounts):
        return (
            f"Lost {name_ranks(silent)}: the process died without an exception while {here}.\n"
            "It was killed or it crashed. Look for the out-of-memory killer (dmesg), the scheduler, "
            "or a failed machine."
        )
    return ""


def _write_report(board: Board, headline: str, accounts: dict[int, str], stacks: bool) -> None:
    everyone = {rank: accounts.get(rank, "gave no account\n") for rank in range(board.link.size)}
    sections = [f"--- {name_ranks(ranks)} ---\n{text}" for text, ranks in group_ranks(everyone).items()]
    if stacks:
        say("\n".join(sections[:MAX_GROUPS]).rstrip())
    if folder := board.folder():
        (folder / "failure.txt").write_text("\n".join([headline, "", *sections]), encoding="utf-8")
        say(f"Every rank's account is in {folder / 'failure.txt'}")
