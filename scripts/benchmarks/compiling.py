"""What torch.compile makes of synchronised models, and a compiled language model against one compiled by hand."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import torchvision
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: PLC2701
from torch.nn.parallel import DistributedDataParallel

import trainkit
from trainkit_recipes.lm import LanguageModel

from .loops import COMPILED_BY_HAND, Timed, race
from .measure import Row, compare, judged


def _graphs_of(model: nn.Module) -> int:
    """Under DDP, torch.compile also cuts a graph at each bucket of gradients."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    torch.compile(DistributedDataParallel(model), backend=counter)(torch.randn(2, 3, 64, 64)).sum().backward()
    return counter.frame_count


def resnet() -> Iterator[Row]:
    local = _graphs_of(torchvision.models.resnet18())
    ours = _graphs_of(trainkit.sync_batchnorm(torchvision.models.resnet18()))
    yield Row("graphs of ResNet-18", "local BatchNorm", str(local))
    yield Row("graphs of ResNet-18", "SyncBatchNorm", str(ours), "", judged(ours, most=local))


class Llama(Timed):
    """The lm recipe's collate and loss, on a Llama of 4 million parameters and texts of 128 tokens."""

    batch_size = 16

    def __init__(self) -> None:
        self.lm = LanguageModel()

    def dataset(self, split: str) -> Any:
        return list(torch.randint(1000, (1000, 1, 128)).expand(-1, 2, -1)) if split == "train" else None

    def collate(self, samples: list[Any]) -> Any:
        return self.lm.collate([[sample] for sample in samples])

    def model(self) -> Any:
        import transformers

        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes))

    def objective(self, model: Any, batch: Any) -> Any:
        if self.ours:
            return self.lm.loss(model, batch)
        return model(
            input_ids=batch["tokens"], attention_mask=batch["mask"], labels=batch["tokens"], use_cache=False
        ).loss


def lm() -> Iterator[Row]:
    ours = {"trainkit": {}, "trainkit, compiled": {"compile": True}}
    times = race(Llama(), ours, steps=12, rounds=3, each_step=True, peers=(COMPILED_BY_HAND,))
    logging.disable(logging.NOTSET)
    yield from compare("lm step", times, COMPILED_BY_HAND, {"trainkit, compiled": 1.03})
