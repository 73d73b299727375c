"""The `graph` recipe: a graph isomorphism network (Xu et al., 2019)."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import trainkit
from trainkit_recipes import Classifier, Reading, Record

from . import data as graphs


class GIN(nn.Module):
    def __init__(self, inputs: int, classes: int, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(size, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
            )
            for size in [inputs] + [width] * (depth - 1)
        )
        self.readout = nn.Sequential(nn.Linear(inputs + depth * width + 1, width), nn.ReLU())
        self.classify = nn.Linear(width, classes)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        source, target = batch["edge_index"]
        states = [batch["x"]]
        for layer in self.layers:
            states.append(layer(states[-1].index_add(0, target, states[-1].index_select(0, source))))
        nodes = torch.cat(states, 1)
        sizes = batch["ptr"].diff()[:, None].to(nodes.dtype)
        # `batch` numbers this rank's own graphs, so they are pooled locally and not with all_index_add.
        pooled = nodes.new_zeros(len(sizes), nodes.shape[1]).index_add_(0, batch["batch"], nodes) / sizes
        return self.classify(self.readout(torch.cat([pooled, sizes.log() - 3], 1)))


class Graph(Classifier):
    """configs/recipe/graph.yaml says what the arguments mean."""

    config_keys: ClassVar = {"paths": ("data",), "data": ("encoding",), "model": ("width", "depth")}

    def __init__(self, data: str | None = None, width: int = 32, depth: int = 3, encoding: str | None = None) -> None:
        if width < 1 or depth < 1:
            raise trainkit.InputError("recipe.width and recipe.depth must be at least 1.")
        self.data = data
        self.width = width
        self.depth = depth
        self.encoding = encoding

    def read(self) -> Reading:
        return graphs.read(Path(self.data).expanduser(), self.wanted) if self.data else graphs.generate()

    def sample(self, record: Record, split: str) -> dict[str, Any]:
        edges, kinds, attributes = record.data
        facts = self.facts
        if attributes.shape[1] != len(facts["mean"]):
            raise trainkit.InputError(
                f"{record.name} has {attributes.shape[1]} node attributes, and the model takes {len(facts['mean'])}."
            )
        x = np.hstack([kinds[:, None] == facts["kinds"], (attributes - facts["mean"]) / facts["std"]])
        return {"x": x.astype(np.float32), "edge_index": edges, "label": self.number(record.classes[0])}

    def collate(self, samples: list[Any]) -> Any:
        return trainkit.graph_collate(samples)

    def model(self) -> nn.Module:
        model = GIN(len(self.facts["kinds"]) + len(self.facts["mean"]), len(self.classes), self.width, self.depth)
        return self.tunable(model, {model.classify: 1})

    def logits(self, model: Any, batch: Any) -> Tensor:
        return model(batch)
