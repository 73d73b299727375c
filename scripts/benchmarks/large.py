"""Models that no machine holds: their memory, an FSDP step, a sharded save, and the size of a LoRA run."""

import contextlib
import functools
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import trainkit
from trainkit import world
from trainkit.checkpoint.manager import CheckpointManager
from trainkit_recipes.lm import LanguageModel

from .large_job import MODEL_BYTES
from .loops import ADAMW, WARM_UP, constant
from .measure import Row, compare, in_turn, judged, outside_the_job, set_monitor, slowest

BATCH, TOKENS, STEPS, ROUNDS = 8, 128, 5, 6


@contextlib.contextmanager
def _shared_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(trainkit.broadcast(folder))
        trainkit.barrier()


def _peak(ranks: int, out: str, stop_at: int, checkpoint_every: int) -> float:
    """As a multiple of the model's size. Without the variable, glibc would keep freed tensors."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command += ["-m", "scripts.benchmarks.large_job", out, str(stop_at), str(checkpoint_every)]
    environment = outside_the_job() | {"MALLOC_MMAP_THRESHOLD_": "1000000", "OMP_NUM_THREADS": "1"}
    printed = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    return int(printed.split()[-1]) / MODEL_BYTES


def memory() -> Iterator[Row]:
    if not trainkit.init().is_main:
        return
    for ranks, most in ((4, 2.0), (8, 1.2)):
        work = f"peak memory of a rank, of {ranks}"
        with tempfile.TemporaryDirectory() as out:
            alone = max(_peak(ranks, out, 2, checkpoint_every=0), _peak(ranks, out, 3, checkpoint_every=0))
            overlapping = _peak(ranks, out, 5, checkpoint_every=1)
        yield Row(work, "building, training, saving and resuming", f"{alone:.2f}x the model", "", judged(alone, most))
        most += 3 / ranks  # a shard of the weights and of AdamW's two moments
        yield Row(
            work, "while a save overlaps training", f"{overlapping:.2f}x the model", "", judged(overlapping, most)
        )


class _Llama(trainkit.Recipe):
    def __init__(self) -> None:
        self.stamps: list[float] = []

    def dataset(self, split: str) -> Any:
        return torch.randint(1000, (BATCH * (WARM_UP + STEPS), TOKENS)) if split == "train" else None

    def model(self) -> Any:
        import transformers

        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "num_attention_heads": 4}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, use_cache=False, **sizes))

    def loss(self, model: Any, batch: Any) -> Any:
        return model(batch, labels=batch).loss

    def after_step(self, model: Any) -> None:
        self.stamps.append(time.perf_counter())


def _with_trainkit(recipe: _Llama, precision: str) -> None:
    settings: dict[str, Any] = {"batch_size": BATCH, "strategy": "fsdp", "precision": precision, "checkpoint_every": 0}
    set_monitor(True)
    with _shared_folder() as out:
        trainkit.fit(recipe, out, ADAMW, constant, **settings)


def _by_hand(recipe: _Llama, precision: str) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    set_monitor(False)
    model, here = recipe.model(), trainkit.init()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if precision == "bf16" else MixedPrecisionPolicy()
    for module in [*model.model.layers, model]:
        fully_shard(module, mp_policy=policy)
    optimizer = ADAMW(model.parameters(), fused=True)
    for batch in recipe.dataset("train").split(BATCH):
        loss = recipe.loss(model, batch[here.rank :: here.size])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        recipe.after_step(model)


def fsdp() -> Iterator[Row]:
    logging.disable(logging.WARNING)
    for precision in ("fp32", "bf16") if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ("fp32",):  # noqa: SLF001
        times: dict[str, list[float]] = {"FSDP2 by hand": [], "trainkit": []}
        for _ in range(ROUNDS):
            for name, train in zip(times, (_by_hand, _with_trainkit)):
                train(recipe := _Llama(), precision)
                times[name] += slowest(np.diff(recipe.stamps[WARM_UP - 1 :]).tolist())
        yield from compare(f"Llama step, {precision}", times, "FSDP2 by hand", {"trainkit": 1.05})
    logging.disable(logging.NOTSET)


def sharded_save() -> Iterator[Row]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    model: Any = fully_shard(nn.Sequential(*(nn.Linear(128, 128) for _ in range(500))))
    optimizer = ADAMW(model.parameters())
    model(torch.randn(2, 128)).sum().backward()
    optimizer.step()

    with _shared_folder() as out:
        checkpoints = CheckpointManager(world.group(), out, keep=0)
        checkpoints.open(model, is_sharded=True, saved=None)
        steps = iter(range(1, 1000))

        def collect() -> dict[str, Any]:
            of_optimizer = checkpoints.copy(optimizer.state_dict())
            return {"step": next(steps), "model": checkpoints.copy_model(model), "optimizer": of_optimizer}

        def ours() -> None:
            checkpoints.save(collect)
            checkpoints.finish()

        def theirs(writer: Any) -> None:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
            dcp.save(state, storage_writer=writer(str(out / f"torch-{next(steps)}")))

        as_safetensors = functools.partial(dcp.HuggingFaceStorageWriter, save_distributed=True)
        contenders = {
            "torch's, as safetensors": functools.partial(theirs, as_safetensors),
            "torch's, by default": functools.partial(theirs, dcp.FileSystemWriter),
            "trainkit": ours,
        }
        times = in_turn(contenders, rounds=5)
    yield from compare("saving 1,000 tensors and AdamW's state", times, "torch's, as safetensors", {"trainkit": 1.5})


def lora() -> Iterator[Row]:
    import transformers

    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with _shared_folder() as folder:
        if trainkit.init().is_main:
            sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 4}
            config = transformers.LlamaConfig(vocab_size=259, **sizes)
            transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
            transformers.ByT5Tokenizer(extra_ids=0).save_pretrained(folder / "base")
        recipe = LanguageModel(str(folder / "base"), lora=4, max_tokens=16)
        trainkit.fit(recipe, folder / "run", strategy="fsdp", steps=4, checkpoint_every=2)
        base, frozen, run = (_bytes_in(folder / name) for name in ("base", "run/frozen", "run"))
        adapters = sum(each.nbytes for each in trainkit.load(folder / "run", recipe).parameters() if each.requires_grad)
    logging.disable(logging.NOTSET)
    # Two checkpoints, each with the adapters, AdamW's two moments and the best adapters; and logs.
    yield Row(
        "a LoRA run's folder", "frozen/", f"{frozen / base:.2f}x the base", "", judged(round(frozen / base, 2), 1)
    )
    rest = (run - frozen) / adapters
    yield Row("a LoRA run's folder", "all the rest", f"{rest:.1f}x the adapters", "", judged(rest, most=9))


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
