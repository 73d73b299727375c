"""A recipe from three functions, for lists of wrong and sound losses."""

import torch

import trainkit


class Case(trainkit.Recipe):
    """`sample()` draws one sample from the global generators, and `of(model, batch)` is the loss."""

    def __init__(self, sample, build, of, collate=trainkit.collate, samples=32):
        self.sample, self.build, self.of, self.join, self.samples = sample, build, of, collate, samples

    def dataset(self, split):
        return [self.sample() for _ in range(self.samples)] if split == "train" else None

    def model(self):
        return self.build().train()

    def collate(self, samples):
        return self.join(samples)

    def loss(self, model, batch):
        return self.of(model, batch)


def number(low, high):
    return int(torch.randint(low, high, ()))
