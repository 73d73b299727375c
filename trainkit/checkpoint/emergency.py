"""The emergency checkpoint: when a job fails, rank 0 saves the last finished step alone, so that no work is lost.

Its main thread may be the one that raised, or may be stuck waiting for the rank that did. In the second case the
watchdog's thread saves, as its last act. A lock keeps that thread out while the main one is changing the weights. The
save has a deadline, since a failed GPU or file system may never answer.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from trainkit.checkpoint.manager import CheckpointManager
from trainkit.monitor.shutdown import LAST_ACT, Shutdown, exit_within

log = logging.getLogger("trainkit")
PATIENCE = 3.0  # seconds for the main thread to finish a commit
DEADLINE = 30.0  # seconds for the save, and twice as long again as the last ordinary one took
NOT_SAVED = "The steps since the last checkpoint couldn't be saved"


class EmergencyCheckpoint:
    def __init__(self, save: Callable[[], None] | None, checkpoints: CheckpointManager) -> None:
        """Keep `save` for a failure. Only rank 0 has one."""
        self._save = save
        self._checkpoints = checkpoints
        self._changing = threading.Lock()  # held by the main thread, except while the committed state stands still
        self._saving = threading.Lock()

    @contextlib.contextmanager
    def standing_by(self, shutdown: Shutdown) -> Iterator[None]:
        shutdown.last_act = self._from_the_watchdog
        try:
            with self._changing:
                yield
        finally:
            shutdown.last_act = None

    @contextlib.contextmanager
    def user_code(self, explain: Callable[[Exception], None]) -> Iterator[None]:
        """Save if the block fails. It may change only what a rollback restores. `explain` may raise its own error."""
        self._changing.release()
        try:
            yield
        except Exception as error:
            try:
                explain(error)
            finally:
                self._try_once()
            raise
        finally:
            self._changing.acquire()

    def _from_the_watchdog(self) -> None:
        exit_within(LAST_ACT + self._deadline())  # in case the save hangs while it holds the GIL
        if self._save and self._changing.acquire(timeout=PATIENCE):  # for good: the process is about to exit
            self._try_once()

    def _deadline(self) -> float:
        return DEADLINE + 2 * self._checkpoints.seconds_to_save

    def _try_once(self) -> None:
        with self._saving:
            if self._save is None:
                return
            deadline = self._deadline()
            saver = threading.Thread(target=try_saving, args=(self._save,), name="trainkit-emergency", daemon=True)
            saver.start()
            saver.join(deadline)
            self._save = None
            if saver.is_alive():
                log.warning(f"{NOT_SAVED}: the save took longer than {deadline:.0f} s.")


def try_saving(save: Callable[[], None]) -> None:
    try:
        save()
    except Exception as error:  # the first failure must stay the headline
        log.warning(f"{NOT_SAVED}: {error}")
