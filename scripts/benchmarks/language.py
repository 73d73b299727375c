"""The `lm` recipe against TRL's SFTTrainer, with SmolLM2-135M in float32. Each job is one process with all cores."""

import csv
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trainkit

from .measure import Row, judged, outside_the_job

BATCH, STEPS = 8, 4  # after one to warm up
WORDS = ["the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as", "with", "they", "at"]
DEFAULTS = "TRL's defaults"
OTHER_SETTINGS = {
    "TRL without checkpointing": {"gradient_checkpointing": False},
    "TRL without checkpointing, padding_free": {"gradient_checkpointing": False, "padding_free": True},
}


def _job(contender: str, data: Path, batch: int, steps: int, **options: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", "scripts.benchmarks.language_job", contender, str(data)]
    environment = outside_the_job() | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if options.get("watch_memory"):  # or glibc would keep freed tensors
        environment["MALLOC_MMAP_THRESHOLD_"] = "1000000"
    done = subprocess.run([*command, *map(json.dumps, (batch, steps, options))], env=environment, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode()[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def _write(path: Path, rows: list[Any]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _instructions(count: int) -> list[tuple[str, str]]:
    """Give pairs of 50 to 500 tokens with the template's 30, spread evenly over the logarithm of that."""
    draws = random.Random(0)
    pairs = []
    for _ in range(count):
        words = draws.choices(WORDS, k=round(50 * 10 ** draws.random()) - 30)
        cut = round(len(words) * draws.uniform(0.2, 0.8))
        pairs.append((" ".join(words[:cut]), " ".join(words[cut:])))
    return pairs


def _compared(work: str, jobs: dict[str, dict[str, Any]], target: float) -> Iterator[Row]:
    seconds = {name: (job["stamps"][-1] - job["stamps"][0]) / (len(job["stamps"]) - 1) for name, job in jobs.items()}
    for name, mean in seconds.items():
        for ours, theirs in zip(jobs["trainkit"]["losses"][:1], jobs[name]["losses"]):
            assert math.isclose(ours, theirs, rel_tol=1e-4), f"{name} has the loss {theirs}, and trainkit {ours}"
        ratio = seconds[DEFAULTS] / mean
        verdict = judged(ratio, least=target) if name == "trainkit" else ""
        yield Row(work, name, f"{mean:.2f} s", "" if name == DEFAULTS else f"{ratio:.2f}x as fast", verdict)


def sft() -> Iterator[Row]:
    """GSM8K and BANKING77 must be in $TRAINKIT_DATA."""
    if not trainkit.init().is_main:
        return
    root = Path(os.environ.get("TRAINKIT_DATA", "."))
    works = [("mixed lengths", _instructions(400), 2.5)]
    if (path := root / "gsm8k/train.jsonl").exists():
        works.append(("GSM8K", [tuple(json.loads(line).values()) for line in path.read_text().splitlines()], 2))
    if (path := root / "banking77/train.csv").exists():
        works.append(("BANKING77", list(csv.reader(path.read_text().splitlines(keepends=True)))[1:], 1.5))
    with tempfile.TemporaryDirectory() as folder:
        for name, pairs, target in works:
            data = _write(Path(folder, "a.jsonl"), [{"prompt": prompt, "answer": answer} for prompt, answer in pairs])
            jobs = {DEFAULTS: _job("trl", data, BATCH, STEPS), "trainkit": _job("trainkit", data, BATCH, STEPS)}
            jobs |= {other: _job("trl", data, BATCH, STEPS, **options) for other, options in OTHER_SETTINGS.items()}
            yield from _compared(f"lm step, {name}", jobs, target)


def sft_memory() -> Iterator[Row]:
    if not trainkit.init().is_main:
        return
    draws = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        data = _write(Path(folder, "a.jsonl"), [{"text": " ".join(draws.choices(WORDS, k=2047))} for _ in range(8)])
        theirs = _job("trl", data, 1, 1, watch_memory=True)["peak"]
        ours = _job("trainkit", data, 1, 1, watch_memory=True, checkpointing=True)["peak"]
    work = "peak memory of an lm step on 2,048 tokens"
    yield Row(work, DEFAULTS, f"{theirs / 2**20:,.0f} MiB")
    yield Row(work, "trainkit", f"{ours / 2**20:,.0f} MiB", f"{ours / theirs:.2f}x as much", judged(ours / theirs, 1))


def sft_reading() -> Iterator[Row]:
    """One chat in four has two exchanges, and TRL too takes the loss on the answers alone."""
    if not trainkit.init().is_main:
        return
    pairs = iter(_instructions(125_000))
    chats = [[text for _ in range(1 + (number % 4 == 0)) for text in next(pairs)] for number in range(100_000)]
    rows = [[{"role": ("user", "assistant")[k % 2], "content": text} for k, text in enumerate(chat)] for chat in chats]
    with tempfile.TemporaryDirectory() as folder:
        data = _write(Path(folder, "a.jsonl"), [{"messages": messages} for messages in rows])
        jobs = {
            DEFAULTS: _job("trl", data, 1, 0, assistant_only_loss=True),
            "trainkit": _job("trainkit", data, 1, 0),
            "TRL with a process for each core": _job(
                "trl", data, 1, 0, assistant_only_loss=True, dataset_num_proc=os.cpu_count()
            ),
        }
    yield from _compared("reading and tokenising 100,000 chats", jobs, 2)
