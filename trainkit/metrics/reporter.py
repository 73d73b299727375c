"""Shows and records a job's progress: the progress bar, the log, metrics.jsonl, TensorBoard and the profiler's trace.

Only rank 0 has any of these. A resume cuts the files back to the checkpoint, so that each step shows once. TensorBoard
and tqdm are imported where they are used, so that `import trainkit` stays quick.
"""

import contextlib
import functools
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import torch

from trainkit.comm.group import Group
from trainkit.errors import InputError, printable

log = logging.getLogger("trainkit")
SUFFIX = ".trainkit"  # of our event files, so that a resume never cuts back anyone else's
LOG_EVERY = 10.0  # seconds between progress lines in the log
FLUSH_EVERY = 1.0  # seconds. Writing every step would make TensorBoard's thread compete with it
MAX_SHOWN = 12  # scores in a line
_JSON = json.JSONEncoder(ensure_ascii=False)


class NoWriter:
    """Stands in for the TensorBoard writer off rank 0."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


class Console(logging.Handler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            text = f"Warning: {text}"
        with contextlib.suppress(OSError):  # the terminal has hung up, and the run must still be saved
            tqdm.write(_encodable(text, sys.stdout.encoding or "utf-8"), file=sys.stdout)
            sys.stdout.flush()


class LogFile(logging.FileHandler):
    """The job's log. On a full disk it says nothing, since the metrics or the checkpoint will, once."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@functools.lru_cache(maxsize=1024)
def _encodable(text: str, encoding: str = "utf-8") -> str:
    """Escape what the encoding can't hold. A name that comes from a file's may hold a lone surrogate."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def describe(scores: Mapping[str, float]) -> str:
    shown = [f"{printable(name)} {value:.4g}" for name, value in scores.items()]
    if len(shown) > MAX_SHOWN:
        shown[MAX_SHOWN:] = [f"(+{len(shown) - MAX_SHOWN} in metrics.jsonl)"]
    return "  ".join(shown)


class ProgressBar:
    """A bar on a terminal; a line now and then in the log, and on the console where there is no bar."""

    def __init__(self, step: int, total: int | None) -> None:
        from tqdm import tqdm

        tqdm.monitor_interval = 0
        self._is_shown = sys.stderr.isatty()
        self._bar = tqdm(
            total=total, initial=step, unit="step", disable=not self._is_shown, dynamic_ncols=True, leave=False
        )
        self._total = total
        self._logged_step = step
        self._logged_at = time.monotonic()

    def advance(self, step: int, epoch: int, loss: float) -> None:
        if self._is_shown:
            self._bar.set_postfix_str(f"epoch {epoch + 1}, loss {loss:.4g}", refresh=False)
            self._bar.update()
        seconds = time.monotonic() - self._logged_at
        if seconds < LOG_EVERY:
            return
        speed = (step - self._logged_step) / seconds
        line = f"step {step}/{self._total or '?'}  epoch {epoch + 1}  loss {loss:.4g}  {speed:.3g} steps/s"
        if self._total:
            line += f"  {self._bar.format_interval((self._total - step) / speed)} left"
        log.log(logging.DEBUG if self._is_shown else logging.INFO, line)
        self._logged_step = step
        self._logged_at = time.monotonic()

    def close(self) -> None:
        self._bar.close()


class Reporter:
    """Reports nothing until it is opened.

    If it `rewinds`, opening cuts the files back to their sizes at the checkpoint: what came later will come again.
    """

    def __init__(self, group: Group, folder: Path, rewinds: bool) -> None:
        self.group = group
        self.folder = folder
        self.writer: Any = NoWriter()
        self._rewinds = rewinds
        self._sizes_at_checkpoint: Mapping[str, int] = {}
        self._metrics: TextIO | None = None
        self._bar: ProgressBar | None = None
        self._profiler: torch.profiler.profile | None = None
        self.failure: OSError | None = None  # of a write. `flush` raises it
        self._excepthook = threading.excepthook
        self._pending: list[tuple[int, float, Mapping[str, float]]] = []  # the step, time and values of each record
        self._flushed_at = time.monotonic()

    def state_dict(self) -> dict[str, int]:
        self.flush()
        return {path.name: path.stat().st_size for path in self._files()} if self.group.is_main else {}

    def load_state_dict(self, sizes: Mapping[str, int]) -> None:
        self._sizes_at_checkpoint = sizes

    def open(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self._rewinds:
            self._rewind()
        threading.excepthook = self._on_a_threads_error
        path = self.folder / "metrics.jsonl"
        self._metrics = open(path, "a", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
        purge_step = step + 1 if step else None  # a TensorBoard that is running forgets these steps
        self.writer = SummaryWriter(str(self.folder), purge_step=purge_step, max_queue=1000, filename_suffix=SUFFIX)
        # A loader worker that isn't forked gets a pickle of the recipe, which holds the writer.
        self.writer.__reduce_ex__ = lambda _protocol: (NoWriter, ())

    def add_hyperparameters(self, settings: Mapping[str, object]) -> None:
        """Show the settings in TensorBoard, which finds the scores itself. `add_hparams` would make a second run."""
        from torch.utils.tensorboard.summary import hparams

        shown = {
            _encodable(key): value if isinstance(value, (bool, int, float)) else _encodable(str(value))
            for key, value in settings.items()
        }
        _, session_start, _ = hparams(shown, {})
        self.writer.file_writer.add_summary(session_start)

    def _on_a_threads_error(self, thrown: threading.ExceptHookArgs) -> None:
        if isinstance(thrown.exc_value, OSError) and type(thrown.thread).__module__.startswith("tensorboard"):
            self.failure = thrown.exc_value
        else:
            self._excepthook(thrown)

    def _files(self) -> list[Path]:
        return [*self.folder.glob("metrics.jsonl"), *self.folder.glob(f"events.out.tfevents.*{SUFFIX}")]

    def _rewind(self) -> None:
        for path in self._files():
            size = min(self._sizes_at_checkpoint.get(path.name, 0), path.stat().st_size)
            if size:
                os.truncate(path, size)
            else:
                path.unlink()

    def start(self, step: int, total: int | None) -> None:
        if self._metrics:
            self._bar = ProgressBar(step, total)

    @contextlib.contextmanager
    def profiling(self, steps: int) -> Iterator[None]:
        """Write trace.json for so many steps, from the third."""
        if not (steps and self.group.is_main):
            yield
            return
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=1, warmup=1, active=steps, repeat=1),
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(self.folder / "trace.json")),
        ) as self._profiler:
            yield

    def record_step(self, step: int, epoch: int, values: Mapping[str, float]) -> None:
        if self._bar is None:
            return
        self.record(step, values)
        self._bar.advance(step, epoch, values["train/loss"])
        if self._profiler is not None:
            self._profiler.step()

    def record(self, step: int, values: Mapping[str, float]) -> None:
        if self._metrics:
            self._pending.append((step, time.time(), values))
            if time.monotonic() - self._flushed_at > FLUSH_EVERY:
                self._try_to_write()

    def flush(self) -> None:
        self._try_to_write()
        if self.failure:
            raise InputError(
                f"can't write the metrics in {self.folder}: {self.failure.strerror}. "
                "Earlier checkpoints are whole; make room and run again."
            )

    def _try_to_write(self) -> None:
        if self._metrics and not self.failure:
            try:
                self._write(self._metrics)
            except OSError as error:
                self.failure = error

    def _write(self, metrics: TextIO) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        pending, self._pending = self._pending, []
        self._flushed_at = time.monotonic()
        for step, when, values in pending:
            finite = {key: value if math.isfinite(value) else None for key, value in values.items()}  # JSON has no NaN
            metrics.write(_JSON.encode({"step": step, **finite}) + "\n")
            scalars = [Summary.Value(tag=_encodable(key), simple_value=value) for key, value in values.items()]
            self.writer.file_writer.add_summary(Summary(value=scalars), step, when)
        metrics.flush()
        self.writer.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        if self._metrics:
            self._try_to_write()
            with contextlib.suppress(OSError), self._metrics:
                self.writer.close()
            self._metrics = None
            threading.excepthook = self._excepthook
