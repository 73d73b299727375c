"""A small recipe with switches for what tests need: per-token losses, BatchNorm, randomness and faults."""

import os
import signal
import time
from typing import ClassVar

import numpy as np
import torch
from torch import nn

import trainkit


class Net(nn.Module):
    def __init__(self, norm, dropout):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh(), nn.Dropout(dropout)
        )
        self.head = nn.Sequential(nn.Linear(8, 1))
        self.rare = nn.Sequential(nn.Linear(8, 1))  # used by sample 3 alone
        self.never = nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return hidden, self.head(hidden)[:, 0]


class Tokens(torch.utils.data.Dataset):
    def __init__(self, count, seed, noise, fault=None, at=0):
        generator = torch.Generator().manual_seed(seed)
        self.rows = [torch.randn(2 + (7 * k) % 9, 4, generator=generator) for k in range(count)]
        self.noise, self.fault = noise, fault
        if fault in ("corrupt", "worker dies", "worker sleeps"):  # rank 1's first sample in that step
            self.faulty = list(trainkit.RankSampler(count, 4, rank=1, world_size=2))[at][0]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, position):
        if position == getattr(self, "faulty", None):
            if self.fault == "worker dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "worker sleeps":
                time.sleep(1000)
            raise OSError("a corrupt file")
        x = self.rows[position] + self.noise * torch.randn(4)
        if self.fault == "own generator":
            x = x + np.random.default_rng().normal()
        if self.fault == "worker" and os.environ["RANK"] == "1":
            raise KeyError(announce("a corrupt sample"))
        return {"x": x, "y": x.sum(1).sin(), "rare": torch.full((len(x),), position == 3), "size": len(x)}


def run_out_of_memory(gradient):
    raise torch.OutOfMemoryError("CUDA out of memory")


def announce(text):
    print(f"FAULT {time.time()}\n", end="", flush=True)
    return text


class Toy(trainkit.Recipe):
    config_keys: ClassVar = {"output": ("fault", "at", "pause")}  # a test resumes without its fault

    def __init__(
        self,
        samples: int = 11,
        norm: bool = True,
        dropout: float = 0.0,
        noise: float = 0.0,
        fault: str | None = None,
        at: int = 2,
        pause: float = 0.0,
    ):
        self.samples, self.norm, self.dropout, self.noise = samples, norm, dropout, noise
        self.fault, self.at, self.pause = fault, at, pause

    def dataset(self, split):
        return Tokens(self.samples, 0, self.noise, self.fault, self.at) if split == "train" else Tokens(7, 1, 0.0)

    def collate(self, samples):
        return trainkit.collate(samples, {"x": "cat", "y": "cat", "rare": "cat"})

    def model(self):
        return Net(self.norm, self.dropout)

    def errors(self, model, batch):
        x = batch["x"] - batch["x"].mean(0) if self.fault == "centre" else batch["x"]
        hidden, output = model(x + torch.randn_like(x) if self.fault == "random" else x)
        if self.fault == "rare" and batch["rare"].any():
            output = output + model.rare(hidden)[:, 0] * batch["rare"]
        return (output - batch["y"]).square()

    def loss(self, model, batch):
        time.sleep(self.pause)
        if (
            self.global_step == self.at
            and trainkit.init().rank == 1
            and not int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        ):
            if self.fault == "raise":
                raise ZeroDivisionError(announce("a bug in the model"))
            if self.fault == "extra":
                trainkit.all_reduce(torch.ones(1), name=announce("extra"))
            if self.fault in ("SIGKILL", "SIGSTOP", "SIGUSR1"):
                os.kill(os.getpid(), getattr(signal, announce(self.fault)))
            if self.fault == "memory":
                errors = self.errors(model, batch)
                errors.register_hook(run_out_of_memory)
                return trainkit.Mean(errors.sum(), len(errors))
            if self.fault == "nan":
                return trainkit.Mean(self.errors(model, batch).sum() * torch.nan, 1)
        errors = self.errors(model, batch)
        return errors.mean() if self.fault == "own count" else trainkit.Mean(errors.sum(), len(errors))

    def predict(self, model, batch):
        return list(self.errors(model, batch).split(batch["size"].tolist()))

    def score(self, predictions):
        return {"error": torch.cat(predictions).mean(), "samples": len(predictions)}
