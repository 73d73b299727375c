"""One run on two ranks through 200 faults, against a loop written by hand in one process.

Run it with the project's environment: .venv/bin/python scripts/soak.py
"""

import contextlib
import functools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import trainkit

STEPS, BATCH = 1200, 64
SAMPLES = STEPS * BATCH
SGD = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)

_draw = random.Random(0)
BAD_SAMPLES = set(_draw.sample(range(SAMPLES), 60))
_steps = _draw.sample(range(1, STEPS), 90)
NAN_STEPS, FULL_STEPS = set(_steps[:50]), set(_steps[50:])
SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP]
FROM_OUTSIDE = ["a kill"] * 20 + ["a kill in a save"] * 10 + SIGNALS * 5
_draw.shuffle(FROM_OUTSIDE)


class Rows(torch.utils.data.Dataset):
    x = torch.randn(SAMPLES, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, position: int) -> Tensor:
        if position in BAD_SAMPLES:
            raise OSError("a damaged file")
        return self.x[position]


def build_model() -> Any:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256, bias=False), nn.BatchNorm1d(256), nn.Tanh(), nn.Linear(256, 1))
    # BatchNorm sees one minibatch at a time, so the reference must know how many each step had in the end.
    model.register_buffer("minibatches", torch.zeros(STEPS, dtype=torch.int64))
    return model.double()


def errors(model: nn.Module, x: Tensor) -> Tensor:
    return (model(x)[:, 0] - x[:, :3].sum(1).sin()).square()


def run_out_of_memory(_gradient: Tensor | None = None) -> None:
    raise torch.OutOfMemoryError("CUDA out of memory")


class Faulty(trainkit.Recipe):
    """A step's number decides which rank has its fault, and in which pass."""

    def dataset(self, split: str) -> Rows | None:
        return Rows() if split == "train" else None

    def model(self) -> nn.Module:
        return build_model()

    def loss(self, model: Any, batch: Tensor) -> Tensor:
        step = self.global_step
        time.sleep(0.005)
        model.minibatches[step] += 1
        is_faulty = trainkit.init().rank == step % 2
        in_backward = step % 4 < 2
        if is_faulty and step in NAN_STEPS and not in_backward:
            batch = batch * torch.nan
        loss = errors(model, batch).mean()
        if is_faulty and step in NAN_STEPS and in_backward:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        mark = self.out / f"full-{step}"
        if is_faulty and step in FULL_STEPS and not mark.exists():
            mark.touch()
            if not in_backward:
                run_out_of_memory()
            loss.register_hook(run_out_of_memory)
        return loss


def train(out: str, accumulate: str) -> None:
    trainkit.fit(
        Faulty(),
        out,
        SGD,
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0),
        batch_size=BATCH,
        precision="fp64",
        checkpoint_every=2,
        skip=len(BAD_SAMPLES) + len(NAN_STEPS),
        accumulate="auto" if accumulate == "auto" else 1,
    )


def by_hand(minibatches: Tensor) -> dict[str, Tensor]:
    model = build_model()
    optimizer = SGD(model.parameters())
    for step, batch in enumerate(trainkit.RankSampler(SAMPLES, BATCH)):
        if step in NAN_STEPS:
            continue
        parts = torch.tensor(batch).tensor_split(int(minibatches[step]))
        kept = [[position for position in part.tolist() if position not in BAD_SAMPLES] for part in parts]
        optimizer.zero_grad()
        torch.cat([errors(model, Rows.x[part]) for part in kept]).mean().backward()
        optimizer.step()
    return model.state_dict()


class Jobs:
    """Two of three jobs have accumulate=auto. In the third a lack of memory ends the job, and the next starts at 1."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.log = out.with_suffix(".txt")
        self.count = 0

    def start(self) -> psutil.Popen:
        self.count += 1
        if self.count > 200:
            sys.exit(f"The run doesn't get on:\n{self.log.read_text()[-3000:]}")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        with open(self.log, "w") as log:
            command = [*torchrun, __file__, str(self.out), "auto" if self.count % 3 else "1"]
            return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def saved_step(self) -> int:
        return max((int(path.stem[5:]) for path in self.out.glob("checkpoints/step-*.pt")), default=0)

    def running_past(self, step: int) -> psutil.Popen:
        """A job that has itself saved that step or a later one."""
        while True:
            wanted = max(step, self.saved_step() + 1)
            job, deadline = self.start(), time.monotonic() + 120
            while job.poll() is None and self.saved_step() < wanted:
                if time.monotonic() > deadline:
                    job.terminate()
                    sys.exit(f"A job hangs:\n{self.log.read_text()[-3000:]}")
                time.sleep(0.005)
            if job.poll() is None and "Traceback" not in self.log.read_text():
                return job
            job.wait(60)

    def is_being_written(self, since: float) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return any(path.stat().st_mtime > since for path in self.out.glob("**/*.partial"))
        return False

    def strike(self, job: psutil.Popen, fault: str | signal.Signals) -> bool:
        """Whether the victim was still there."""
        now, victim = time.time(), "0" if fault == "a kill in a save" else _draw.choice("01")
        try:
            ranks = {process.environ().get("RANK"): process for process in job.children()}
            while fault == "a kill in a save" and job.poll() is None and not self.is_being_written(now):
                time.sleep(0.0005)
            if fault == "a kill":
                time.sleep(_draw.uniform(0, 0.1))
            ranks[victim].send_signal(signal.SIGKILL if isinstance(fault, str) else fault)
        except (KeyError, psutil.NoSuchProcess):
            return False
        finally:
            job.wait(60)
        return True


def main(out: Path) -> bool:
    jobs = Jobs(out)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs without it
    for number, fault in enumerate(FROM_OUTSIDE, 1):
        while not jobs.strike(jobs.running_past(20 * number), fault):
            pass
        print(f"{getattr(fault, 'name', fault)}, with step {jobs.saved_step()} saved", flush=True)
    while jobs.start().wait(120):
        pass

    weights = torch.load(out / "model.pt", weights_only=True)
    expected = by_hand(weights.pop("minibatches"))
    gap = max(float((value - expected[key]).abs().max()) for key, value in weights.items())
    steps = [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    skipped = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    faults = Counter("kills" if isinstance(fault, str) else "signals" for fault in FROM_OUTSIDE)
    faults.update("bad samples" if len(entry["samples"]) == 1 else "NaN steps" for entry in skipped)
    faults["times out of memory"] = len(list(out.glob("full-*")))
    print(f"{faults.total()} faults in {jobs.count} jobs: {', '.join(f'{n} {kind}' for kind, n in faults.items())}.")
    print(f"The weights differ from the reference by {gap:.1e}.")
    return gap < 1e-9 and faults.total() == 200 and steps == list(range(1, STEPS + 1))


if __name__ == "__main__":
    if sys.argv[1:]:
        train(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(not main(Path(temporary, "run")))
