"""Tells which generators of random numbers have been drawn from, by hashes of their states."""

import pickle
import random
import zlib

import numpy as np
import torch

from trainkit import device as devices
from trainkit.checks.passes import attributes
from trainkit.data.own_generators import GENERATORS, state_of

States = dict[str, int]


def states(dataset: object = None) -> States:
    """Hash the global generators, and those that the data set holds."""
    found = {"torch": torch.get_rng_state().numpy(), "Python": random.getstate(), "NumPy": np.random.get_state()}
    if torch.cuda.is_initialized():
        found["the GPU"] = torch.cuda.get_rng_state(devices.current_gpu()).numpy()
    own = [
        each for each in attributes(dataset) if isinstance(each, GENERATORS) and type(each) is not random.SystemRandom
    ]
    found |= {f"the data set's {number}": state_of(each) for number, each in enumerate(own)}
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in found.items()}


def drawn_from(before: States, dataset: object = None) -> States:
    """Give the states that the generators had which have been drawn from since."""
    now = states(dataset)
    return {name: state for name, state in before.items() if now.get(name) != state}
