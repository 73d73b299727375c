"""The `trainkit` command from start to exit, against the same detector in plain torchvision in one process."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import trainkit

from .measure import Row, judged, outside_the_job

EPOCHS, SIZE = 3, 256


def _timed(command: list[str]) -> tuple[float, str]:
    began = time.perf_counter()
    output = subprocess.check_output(command, env=outside_the_job(), text=True)
    return time.perf_counter() - began, output


def command() -> Iterator[Row]:
    if not trainkit.init().is_main:
        return
    work, data = f"{EPOCHS} epochs on BCCD, start to exit", Path(os.environ.get("TRAINKIT_DATA", ""), "bccd")
    if not data.is_dir():
        yield Row(work, "", "needs bccd in $TRAINKIT_DATA")
        return
    plain, output = _timed(
        [sys.executable, str(Path(__file__).with_name("plain_fpn.py")), str(data), str(EPOCHS), str(SIZE)]
    )
    yield Row(work, "plain torchvision", f"{plain:.0f} s, AP50 {json.loads(output.splitlines()[-1]):.2f}")
    with tempfile.TemporaryDirectory() as out:
        settings = [f"recipe.data={data}", f"recipe.image_size={SIZE}", f"train.epochs={EPOCHS}", f"out={out}"]
        ours, output = _timed([str(Path(sys.executable).with_name("trainkit")), "+recipe=fpn", *settings])
    score = float(re.findall(r"val/AP50 (\S+)", output)[-1])
    yield Row(
        work,
        "trainkit",
        f"{ours:.0f} s, AP50 {score:.2f}",
        f"{ours / plain:.2f}x as long",
        judged(ours / plain, most=0.95),
    )
