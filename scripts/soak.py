"""One run on two hosts through 400 faults, against an undisturbed loop written by hand in one process.

Run it as root, with the project's environment: .venv/bin/python scripts/soak.py
The hosts are network namespaces (tests/monitor/hosts.py), each with one torchrun and one rank. They share a folder.
"""

import contextlib
import functools
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import trainkit

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.monitor.hosts import Hosts, obstacle, signal_all
from tests.ranks import Job

STEPS, BATCH = 2400, 64
STRIDE = 16  # steps between two faults from outside
SAMPLES = STEPS * BATCH
SGD = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
TIMEOUT = 5  # seconds, like the rest
PAUSE = 1.5  # of a fault that passes
DEADLINE = 60  # for a job to end by itself after a fault

_draw = random.Random(0)
BAD_SAMPLES = set(_draw.sample(range(SAMPLES), 100))
# They end where the faults from outside do. In one long job, each lack of memory would double the microbatches until
# BatchNorm saw two rows, and with those the reference differs from itself once its rows are in another order.
_steps = _draw.sample(range(1, 120 * STRIDE), 140)
NAN_STEPS, FULL_STEPS = set(_steps[:80]), set(_steps[80:])
SIGNALS = ["SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP"]
ENDING = ["kill"] * 30 + ["kill in a save"] * 10 + SIGNALS * 5 + ["freeze"] * 20 + ["cut link"] * 20
PASSING = ["short freeze"] * 10 + ["short cut"] * 10
DAMAGED = 40  # checkpoints, each after a job that has ended
_damaging = _draw.sample(range(len(ENDING)), DAMAGED)
FROM_OUTSIDE = [(fault, number in _damaging) for number, fault in enumerate(ENDING + PASSING)]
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
    # BatchNorm sees one microbatch at a time, so the reference must know how many each step had in the end.
    model.register_buffer("microbatches", torch.zeros(STEPS, dtype=torch.int64))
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
        model.microbatches[step] += 1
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
        timeout=TIMEOUT,
        skip=len(BAD_SAMPLES) + len(NAN_STEPS),
        accumulate="auto" if accumulate == "auto" else 1,
    )


def by_hand(microbatches: Tensor) -> dict[str, Tensor]:
    model = build_model()
    optimizer = SGD(model.parameters())
    for step, batch in enumerate(trainkit.RankSampler(SAMPLES, BATCH)):
        if step in NAN_STEPS:
            continue
        parts = torch.tensor(batch).tensor_split(int(microbatches[step]))
        kept = [[position for position in part.tolist() if position not in BAD_SAMPLES] for part in parts]
        optimizer.zero_grad()
        torch.cat([errors(model, Rows.x[part]) for part in kept]).mean().backward()
        optimizer.step()
    return model.state_dict()


class Run:
    """Two of three jobs have accumulate=auto. In the third a lack of memory ends the job, and the next starts at 1."""

    def __init__(self, out: Path, hosts: Hosts) -> None:
        self.out = out
        self.hosts = hosts
        self.jobs = 0
        self.launchers: list[Job] = []  # of the newest job, by rank
        self.slowest_end = 0.0

    def start(self) -> None:
        if self.launchers:
            self.await_the_end()
        self.jobs += 1
        if self.jobs > 400:
            self.give_up("The run doesn't get on")
        arguments = [Path(__file__).resolve(), self.out, "auto" if self.jobs % 3 else "1"]
        self.launchers = self.hosts.launch([self.out.parent] * 2, *arguments)

    def give_up(self, reason: str) -> None:
        sys.exit("\n".join([f"{reason}:", *(launcher.output[-3000:] for launcher in self.launchers)]))

    def until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                self.give_up("A job hangs")
            time.sleep(0.005)

    def is_running(self) -> bool:
        return bool(self.launchers) and all(launcher.process.poll() is None for launcher in self.launchers)

    def await_the_end(self, ranks: tuple[int, ...] = (0, 1)) -> None:
        began = time.monotonic()
        self.until(lambda: all(self.launchers[rank].process.poll() is not None for rank in ranks), DEADLINE)
        self.slowest_end = max(self.slowest_end, time.monotonic() - began)

    def checkpoints(self) -> list[Path]:
        return sorted(self.out.glob("checkpoints/step-*.pt"))

    def saved_step(self) -> int:
        return max((int(path.stem.removeprefix("step-")) for path in self.checkpoints()), default=0)

    def train_past(self, step: int) -> None:
        """Until a job that is still running has itself saved that step or a later one."""
        while True:
            wanted = max(step, self.saved_step() + 1)
            if not self.is_running():
                self.start()
            self.until(lambda wanted=wanted: not self.is_running() or self.saved_step() >= wanted, 180)
            if self.is_running() and not any("Traceback" in launcher.output for launcher in self.launchers):
                return
            self.await_the_end()

    def finish(self) -> None:
        while True:
            if not self.is_running():
                self.start()
            self.until(lambda: not self.is_running(), 600)
            self.await_the_end()
            if all(launcher.process.returncode == 0 for launcher in self.launchers):
                return

    def is_being_written(self, since: float) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return any(path.stat().st_mtime > since for path in self.out.glob("**/*.partial"))
        return False

    def strike(self, fault: str) -> bool:
        """Whether the victim was still there."""
        victim = 0 if fault == "kill in a save" else _draw.randrange(2)
        now = time.time()
        while fault == "kill in a save" and self.is_running() and not self.is_being_written(now):
            time.sleep(0.0005)
        if fault != "kill in a save":
            time.sleep(_draw.uniform(0, 0.1))
        try:
            rank = self.launchers[victim].rank(0)
            if "cut" in fault:
                self.cut_the_link(is_short=fault in PASSING)
            elif "freeze" in fault:
                self.freeze(victim, is_short=fault in PASSING)
            else:
                rank.send_signal(signal.Signals[fault] if fault in SIGNALS else signal.SIGKILL)
        except (IndexError, psutil.NoSuchProcess):
            self.await_the_end()
            return False
        if fault in ENDING:
            self.await_the_end()
        return True

    def cut_the_link(self, is_short: bool) -> None:
        self.hosts.cut_the_link()
        if is_short:
            time.sleep(PAUSE)
        else:
            self.await_the_end()
        self.hosts.mend_the_link()

    def freeze(self, victim: int, is_short: bool) -> None:
        """The rank with its torchrun, and so on the first host the store. They wake up once the other has ended."""
        signal_all(self.launchers[victim], signal.SIGSTOP)
        if is_short:
            time.sleep(PAUSE)
        else:
            self.await_the_end((1 - victim,))
        signal_all(self.launchers[victim], signal.SIGCONT)

    def damage_the_newest_checkpoint(self) -> None:
        path = self.checkpoints()[-1]
        content = bytearray(path.read_bytes())
        place = _draw.randrange(len(content))
        kind = _draw.choice(["cut short", "a block of zeros", "a flipped bit"])
        if kind == "cut short":
            del content[place:]
        elif kind == "a block of zeros":
            content[place : place + 4096] = bytes(len(content[place : place + 4096]))
        else:
            content[place] ^= 1 << _draw.randrange(8)
        path.write_bytes(content)


def main(run: Run) -> bool:
    faults: Counter[str] = Counter()
    for number, (fault, damages) in enumerate(FROM_OUTSIDE, 1):
        run.train_past(STRIDE * number)
        while not run.strike(fault):
            run.train_past(STRIDE * number)
        faults["signal" if fault in SIGNALS else fault] += 1
        if damages:
            run.damage_the_newest_checkpoint()
            faults["damaged checkpoint"] += 1
        print(f"{number} of {len(FROM_OUTSIDE)}: {fault}, with step {run.saved_step()} saved", flush=True)
    run.finish()

    weights = torch.load(run.out / "model.pt", weights_only=True)
    microbatches = weights.pop("microbatches")
    expected = by_hand(microbatches)
    gap = max(float((value - expected[key]).abs().max()) for key, value in weights.items())
    steps = [json.loads(line)["step"] for line in (run.out / "metrics.jsonl").read_text().splitlines()]
    skipped = [json.loads(line) for line in (run.out / "skipped.jsonl").read_text().splitlines()]
    faults.update("bad sample" if len(entry["samples"]) == 1 else "NaN step" for entry in skipped)
    faults["out of memory"] = len(list(run.out.glob("full-*")))
    print(f"{faults.total()} faults in {run.jobs} jobs: {', '.join(f'{kind} x {n}' for kind, n in faults.items())}.")
    print(f"Every job ended by itself, at most {run.slowest_end:.0f} s after its fault.")
    print(f"The weights differ from the reference by {gap:.1e}, with up to {microbatches.max()} microbatches.")
    return gap < 1e-9 and faults.total() == 400 and steps == list(range(1, STEPS + 1))


def soak() -> bool:
    if reason := obstacle():
        sys.exit(f"The soak {reason}.")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Hosts()) as hosts:
        run = Run(Path(folder, "run"), hosts)
        try:
            return main(run)
        finally:
            for launcher in run.launchers:
                launcher.kill()


if __name__ == "__main__":
    if sys.argv[1:]:
        train(*sys.argv[1:])
    else:
        sys.exit(not soak())
