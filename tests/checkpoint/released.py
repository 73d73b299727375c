"""Run with a release's trainkit or with today's: `released.py CASE OUT [STOP_AT]`, with that release's API."""

import random
import sys

import numpy as np
import torch
from torch import nn

import trainkit


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, position):
        return torch.randn(4) + position * random.random() + np.random.rand()


class Drawing(trainkit.Recipe):
    """It draws from every generator, in the data set and in the model."""

    def dataset(self, split):
        return Augmented()

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def loss(self, model, batch):
        return (model(batch) - random.random() - np.random.rand()).square().mean()


class InHalf(Drawing):
    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).bfloat16()


CASES = {
    "drawing": (Drawing(), {"precision": "fp64"}),
    "half": (InHalf(), {"precision": "bf16"}),
    "accumulating": (Drawing(), {"precision": "fp64", "accumulate": 2, "clip_norm": 0.5, "batch_size": 6, "epochs": 5}),
    "format 2": (Drawing(), {"precision": "fp64", "strategy": "fsdp", "sharded_checkpoints": True}),
    "sharded": (Drawing(), {"precision": "bf16", "strategy": "fsdp"}),
}

if __name__ == "__main__":
    case, out, *stop_at = sys.argv[1:]
    recipe, settings = CASES[case]
    settings = {"batch_size": 4, "epochs": 3, "stop_at": int(stop_at[0]) if stop_at else None} | settings
    trainkit.fit(recipe, out, **settings)
    if trainkit.init().is_main:
        torch.save(trainkit.sync_batchnorm(Drawing().model()), f"{out}/whole model.pt")
        print("trainkit is", trainkit.__file__)
