"""What `train.virtual_ranks` and `train.exact` cost, on a small BERT with dropout."""

import itertools
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.profiler import ProfilerActivity, profile

import trainkit

from .loops import ADAMW, WARM_UP, constant
from .measure import Row, compare, judged, slowest

BATCH, TOKENS, STEPS, ROUNDS = 32, 64, 5, 5


class Bert(trainkit.Recipe):
    def __init__(self, gathers: bool) -> None:
        self.gathers = gathers
        self.stamps: list[float] = []

    def dataset(self, split: str) -> Any:
        return torch.randint(1000, (BATCH * (WARM_UP + STEPS), TOKENS)) if split == "train" else None

    def model(self) -> nn.Module:
        import transformers

        sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
        return transformers.BertModel(transformers.BertConfig(vocab_size=1000, **sizes))

    def loss(self, model: Any, batch: Any) -> Any:
        embeddings = normalize(model(batch).pooler_output)
        keys = trainkit.gather(embeddings) if self.gathers else embeddings
        first = len(batch) * trainkit.init().rank if self.gathers else 0
        loss = cross_entropy(embeddings @ keys.T, first + torch.arange(len(batch)))
        return loss if self.gathers else trainkit.Local(loss)

    def after_step(self, model: Any) -> None:
        self.stamps.append(time.perf_counter())


def _train(steps: int, gathers: bool = False, **settings: Any) -> list[float]:
    """The seconds of each step after the first few."""
    recipe = Bert(gathers)
    with tempfile.TemporaryDirectory() as folder:
        out = trainkit.broadcast(folder)
        trainkit.fit(recipe, out, ADAMW, constant, batch_size=BATCH, steps=steps, checkpoint_every=0, **settings)
    return np.diff(recipe.stamps[WARM_UP - 1 :]).tolist()


def _race(contenders: dict[str, dict[str, Any]]) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, settings) in itertools.product(range(ROUNDS), contenders.items()):
        times[name] += slowest(_train(WARM_UP + STEPS, **settings))
    return times


def _peak_bytes(settings: dict[str, Any]) -> int:
    """Of torch's tensors in a run of two steps, as its profiler counts them, which has no noise."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        _train(2, **settings)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def virtual() -> Iterator[Row]:
    logging.disable(logging.WARNING)
    unset, in_microbatches, four = {}, {"accumulate": 2}, {"virtual_ranks": 4}
    times = _race({"unset": unset, "virtual_ranks=2": {"virtual_ranks": 2}})
    yield from compare("BERT step", times, "unset", {"virtual_ranks=2": 1.02})
    times = _race({"accumulate=2": in_microbatches, "virtual_ranks=4": four, "with exact": four | {"exact": True}})
    exact = times.pop("with exact")
    yield from compare("BERT step, in two passes", times, "accumulate=2", {"virtual_ranks=4": 1.1})
    ratio = statistics.median(exact) / statistics.median(times["virtual_ranks=4"])
    yield Row("BERT step, in two passes", "and exact=true", "", f"{ratio:.2f}x the row above", judged(ratio, most=1.15))
    theirs, ours = _peak_bytes(in_microbatches), _peak_bytes(four)
    figure = f"{ours / 1e6:.1f} MB against {theirs / 1e6:.1f} MB"
    ratio = round(ours / theirs, 2)
    yield Row("its peak memory", "virtual_ranks=4", figure, f"{ratio:.2f}x as much", judged(ratio, most=1))
    gathering = {"accumulate=2": in_microbatches | {"gathers": True}, "virtual_ranks=4": four | {"gathers": True}}
    times = _race({"accumulate=2, no gather": in_microbatches, **gathering})
    yield from compare("the same with one gather", times, "accumulate=2, no gather", dict.fromkeys(gathering, 2))
    logging.disable(logging.NOTSET)
