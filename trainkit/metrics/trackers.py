"""`tracker=mlflow` and `tracker=wandb`: starts the process that sends a run's records, and hears from it.

A tracker's library may be slow, hang or crash, and a job that fails ends at once. So the library runs in a process of
its own (tracker_process.py), which follows metrics.jsonl. Training never waits for it, and it outlives a failure long
enough to send the last records.
"""

import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.comm.notices import warn_once

LOG = "tracker.log"
LAST_CHANCE = 10.0  # seconds at the job's end, for a tracker that has been in trouble
_SCRIPT = Path(__file__).with_name("tracker_process.py")
_closed: list["Tracker"] = []


class Tracker:
    """The job's end of a tracker's process. Only rank 0 opens it."""

    def __init__(self, library: str, **options: object) -> None:
        self.library = library
        self.options = options
        self._process: subprocess.Popen[str] | None = None

    def open(self, folder: Path, config: Mapping[str, Any], is_new: bool) -> None:
        """Start the process. A run that `is_new` gets a new one in the tracker, even after a failure in its folder."""
        folder = folder.absolute()
        request = {
            "library": self.library,
            "options": self.options,
            "folder": str(folder),
            "config": config,
            "is_new": is_new,
        }
        # By its path, the script needn't import trainkit and torch. In a session of its own, torchrun doesn't end it.
        command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(_SCRIPT)!r}, run_name='__main__')"]
        with open(folder / LOG, "a") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
            )
        self._tell(json.dumps(request, default=str))
        self._listener = threading.Thread(target=self._listen, args=(folder,), name="trainkit-tracker", daemon=True)
        self._listener.start()

    def _tell(self, line: str) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):
            print(line, file=self._process.stdin, flush=True)

    def _listen(self, folder: Path) -> None:
        """Wait for the process's one line, and warn unless it is "done". Any other line is its first trouble."""
        assert self._process and self._process.stdout
        line = self._process.stdout.readline().strip() or "its process has ended"
        if line != "done":
            warn_once(
                f"tracker={self.library} isn't getting the records: {line}. The run isn't affected, and {folder / LOG} "
                "has more. The same command sends what is missing, also once the run has finished."
            )

    def close(self, status: str) -> None:
        """Tell the process the job's status, after the last record. It doesn't wait; `wait_for_all` does."""
        if self._process is not None:
            self._tell(status)
            _closed.append(self)

    def wait(self) -> None:
        """Wait until all is sent, or the process has spoken of trouble, and then end the process."""
        assert self._process is not None
        self._listener.join()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(LAST_CHANCE)
        self._process.kill()
        self._process.communicate()


def wait_for_all() -> None:
    """Wait for the closed trackers. Call it when the ranks have parted, so that none waits for rank 0 meanwhile."""
    while _closed:
        _closed.pop().wait()
