"""One job of the `memory` benchmark: `large_job.py OUT STOP_AT CHECKPOINT_EVERY`. It prints its ranks' highest peak."""

import logging
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import trainkit

MODEL_BYTES = 2**29


class Layers(trainkit.Recipe):
    """It is evaluated too, so it also holds its best weights."""

    def __init__(self, layers: int, width: int) -> None:
        self.layers = layers
        self.width = width

    def dataset(self, split: str) -> Any:
        return torch.randn(48 if split == "train" else 8, self.width)

    def model(self) -> nn.Module:
        with torch.device("meta"):
            return nn.Sequential(*(nn.Linear(self.width, self.width, bias=False) for _ in range(self.layers)))

    def loss(self, model: Any, batch: Any) -> Any:
        return (model(batch) - batch).square().mean()


def own_bytes() -> int:
    """Mapped files aren't counted: the ranks share their pages, and the system may drop them."""
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def main(out: str, stop_at: int, checkpoint_every: int) -> None:
    logging.disable(logging.WARNING)
    settings: dict[str, Any] = {"strategy": "fsdp", "batch_size": 8, "eval_every": 2}
    trainkit.fit(Layers(2, 8), f"{out}/small", **settings)  # which imports all that a run needs
    samples = [own_bytes()]

    def watch() -> None:
        while True:
            time.sleep(0.01)
            samples.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    trainkit.fit(Layers(32, 2048), f"{out}/large", stop_at=stop_at, checkpoint_every=checkpoint_every, **settings)
    peak = max(trainkit.all_gather_object(max(samples) - samples[0]))
    if trainkit.init().is_main:
        print(peak)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
