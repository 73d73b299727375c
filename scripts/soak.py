"""Kills a rank with SIGKILL at random moments, some during saves, and compares with the uninterrupted run.

Run it with the project's environment: .venv/bin/python scripts/soak.py [kills]
"""

import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

KILLS = int(sys.argv[1]) if sys.argv[1:] else 20
STEPS = 12 * KILLS + 20
JOB = [
    "-m",
    "trainkit.run",
    "+recipe=graph",
    f"train.steps={STEPS}",
    "train.checkpoint_every=2",
    "recipe.width=256",
    "train.batch_size=16",
]


def start(out: Path) -> psutil.Popen:
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        f"--max-restarts={KILLS}",
    ]
    with open(out.with_suffix(".txt"), "w") as log:
        return psutil.Popen([*command, *JOB, f"out={out}"], stdout=log, stderr=subprocess.STDOUT)


def saved_step(out: Path) -> int:
    return max((int(path.stem[5:]) for path in out.glob("checkpoints/step-*.pt")), default=0)


def being_written(out: Path, since: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return any(path.stat().st_mtime > since for path in out.glob("**/*.partial"))
    return False


def main(folder: Path) -> bool:
    whole, killed, rng = folder / "whole", folder / "killed", random.Random(0)
    start(whole).wait(600)
    job, during_saves = start(killed), 0
    for kill in range(KILLS):
        reached, deadline = saved_step(killed), time.monotonic() + 120
        while saved_step(killed) <= reached + 2:  # until this attempt trains; the last one may have saved once more
            if job.poll() is not None or time.monotonic() > deadline:
                job.terminate()
                sys.exit(
                    f"The job ended or stalled after {kill} kills:\n{killed.with_suffix('.txt').read_text()[-3000:]}"
                )
            time.sleep(0.005)
        ranks, now = {process.environ()["RANK"]: process for process in job.children()}, time.time()
        if in_save := kill % 3 == 0:
            while not being_written(killed, now) and time.monotonic() < deadline:
                time.sleep(0.0005)
        else:
            time.sleep(rng.uniform(0, 0.2))
        ranks[victim := "0" if in_save else rng.choice("01")].kill()
        psutil.wait_procs(list(ranks.values()), 60)
        during_saves += being_written(killed, now)
        print(f"kill {kill + 1}: rank {victim}, checkpoint at step {saved_step(killed)}", flush=True)
    code = job.wait(600)
    ours, theirs = (torch.load(out / "model.pt", weights_only=True) for out in (killed, whole))
    same = all(torch.equal(ours[key], theirs[key]) for key in theirs)
    logs = [list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines())) for out in (killed, whole)]
    print(
        f"{KILLS} kills, {during_saves} in mid-write. Exit code {code}; weights equal: {same}; metrics equal: "
        f"{logs[0] == logs[1]}"
    )
    return code == 0 and same and logs[0] == logs[1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
