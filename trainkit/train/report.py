"""What a job shows and records: the progress bar, metrics.jsonl and TensorBoard. Only rank 0 has any of them."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.train.recipe import NoWriter

log = logging.getLogger("trainkit")
SUFFIX = ".trainkit"  # of our event files, so that a resume never cuts back anyone else's
LOG_EVERY = 10.0  # seconds between progress lines in the log


class Console(logging.StreamHandler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        text, encoding = (
            "Warning: " * (record.levelno >= logging.WARNING) + record.getMessage(),
            sys.stdout.encoding or "utf-8",
        )
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
        sys.stdout.flush()


def describe(scores: Mapping[str, float], most: int = 12) -> str:
    shown = [f"{name} {value:.4g}" for name, value in list(scores.items())[:most]]
    return "  ".join(shown) + f"  (+{len(scores) - most} in metrics.jsonl)" * (len(scores) > most)


class Reporter:
    """Reports nothing until it is opened."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writer: Any = NoWriter()
        self._metrics: Any = None
        self._bar: Any = None
        self._pending: list[tuple[int, float, Mapping[str, float]]] = []
        self._flushed = self._logged = time.monotonic()

    def open(self, rewind: Mapping[str, int] | None = None, step: int = 0) -> None:
        """`rewind` holds the files' sizes at the checkpoint of `step`. What came later will be written again."""
        from torch.utils.tensorboard import SummaryWriter

        for path in self._files() if rewind is not None else ():
            if size := min((rewind or {}).get(path.name, 0), path.stat().st_size):
                os.truncate(path, size)
            else:
                path.unlink()
        self._metrics = open(self.folder / "metrics.jsonl", "a", encoding="utf-8")  # noqa: SIM115
        self.writer = SummaryWriter(
            str(self.folder), purge_step=step + 1 if step else None, max_queue=1000, filename_suffix=SUFFIX
        )

    def _files(self) -> list[Path]:
        return [*self.folder.glob("metrics.jsonl"), *self.folder.glob(f"events.out.tfevents.*{SUFFIX}")]

    def sizes(self) -> dict[str, int]:
        self.flush()
        return {path.name: path.stat().st_size for path in self._files()}

    def record(self, step: int, values: Mapping[str, float]) -> None:
        if self._metrics:
            self._pending.append((step, time.time(), values))
            if time.monotonic() - self._flushed > 1:
                self.flush()

    def flush(self) -> None:
        """Steps are written a second's worth at a time, so that TensorBoard's thread seldom competes with one."""
        if not self._metrics:
            return
        from tensorboard.compat.proto.summary_pb2 import Summary

        pending, self._pending, self._flushed = self._pending, [], time.monotonic()
        for step, when, values in pending:
            finite = {key: value if math.isfinite(value) else None for key, value in values.items()}  # JSON has no NaN
            self._metrics.write(json.dumps({"step": step, **finite}, ensure_ascii=False) + "\n")
            scalars = [Summary.Value(tag=key, simple_value=value) for key, value in values.items()]
            self.writer.file_writer.add_summary(Summary(value=scalars), step, when)
        self._metrics.flush()
        self.writer.flush()

    def start(self, step: int, total: int | None) -> None:
        if self._metrics:
            from tqdm import tqdm

            tqdm.monitor_interval = 0
            self._bar = tqdm(
                total=total, initial=step, unit="step", disable=not sys.stderr.isatty(), dynamic_ncols=True, leave=False
            )
            self._total, self._logged, self._logged_step = total, time.monotonic(), step

    def progress(self, step: int, epoch: int, loss: float) -> None:
        """The bar on a terminal; a line now and then in the log, and on the console where there is no bar."""
        if self._bar is None:
            return
        if not self._bar.disable:
            self._bar.set_postfix_str(f"epoch {epoch + 1}, loss {loss:.4g}", refresh=False)
            self._bar.update()
        if (seconds := time.monotonic() - self._logged) > LOG_EVERY:
            rate = (step - self._logged_step) / seconds
            left = f"  {self._bar.format_interval((self._total - step) / rate)} left" if self._total else ""
            line = f"step {step}/{self._total or '?'}  epoch {epoch + 1}  loss {loss:.4g}  {rate:.3g} steps/s{left}"
            log.log(logging.INFO if self._bar.disable else logging.DEBUG, line)
            self._logged, self._logged_step = time.monotonic(), step

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._metrics:
            try:
                self.flush()
            finally:
                self.writer.close()
                self._metrics.close()
        self._metrics = self._bar = None
