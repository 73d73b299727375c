"""Keeping the finished steps when a job fails: rank 0 saves the last committed one, alone.

Its main thread may be the one that raised, or may be stuck waiting for the rank that did. In the second case the
watchdog's thread saves, as its last act.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from trainkit.comm import world

log = logging.getLogger("trainkit")
PATIENCE = 3.0  # seconds for the main thread to finish a commit


class Rescue:
    def __init__(self, save: Callable[[], None] | None) -> None:
        """Only rank 0 has a `save`."""
        self._save = save
        self._changing = threading.Lock()  # held by the main thread, except while the committed state stands still
        self._saving = threading.Lock()

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        world.before_ending(self._from_the_watchdog)
        try:
            with self._changing:
                yield
        finally:
            world.before_ending(None)

    @contextlib.contextmanager
    def user_code(self) -> Iterator[None]:
        """Around what may fail, and changes nothing that a rollback doesn't restore."""
        self._changing.release()
        try:
            yield
        except Exception:
            self._try_once()
            raise
        finally:
            self._changing.acquire()

    def _from_the_watchdog(self) -> None:
        if self._save and self._changing.acquire(timeout=PATIENCE):  # for good: the process is about to exit
            self._try_once()

    def _try_once(self) -> None:
        with self._saving:
            try:
                if self._save:
                    self._save()
            except Exception as error:  # the first failure must stay the headline
                log.warning(f"The steps since the last checkpoint couldn't be saved: {error}")
            finally:
                self._save = None
