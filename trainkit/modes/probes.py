"""Hooks with which `mode=verify` looks inside a run: at samples, layers' inputs and outputs, and random draws."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit import fingerprint, tree
from trainkit.comm.callsite import is_in_a_library, script_line, user_line
from trainkit.comm.context import context
from trainkit.data import rng
from trainkit.data.fetch import AnyDataset
from trainkit.data.own_generators import OwnSeeding
from trainkit.tree import Tree

_GENERATORS = ("random", "numpy")


class FirstDraw:
    """Finds the line that first draws a random number. It looks after each line of Python, and so is slow."""

    def __init__(self) -> None:
        self.line = ""
        self._running = ""

    @contextlib.contextmanager
    def watching(self, seeded: rng.Generators) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(functools.partial(self._on_event, seeded))
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_event(self, seeded: rng.Generators, frame: FrameType, event: str, _argument: object) -> Any:
        if self.line or is_in_a_library(frame) or frame.f_globals.get("__name__", "").partition(".")[0] in _GENERATORS:
            return None
        if seeded.have_drawn():
            self.line = self._running
            return None
        running = frame.f_back if event == "return" else frame
        own, in_script = user_line(running), script_line(running)
        self._running = own if own == in_script else f"{own}, called from {in_script}"
        return functools.partial(self._on_event, seeded)


class Reading(NamedTuple):
    position: int
    digest: str


class Watched:
    """A data set that notes a hash of each sample as it is read."""

    def __init__(self, dataset: AnyDataset) -> None:
        self.dataset = dataset
        self.readings: set[Reading] = set()
        self._own = OwnSeeding()

    def __getitem__(self, position: int) -> Tree:
        with self._own:  # the fetcher has given torch the sample's seed
            sample = self._own.read(self.dataset, position, torch.initial_seed())
        self.readings.add(Reading(position, fingerprint.digest(sample)))
        return sample


class Side(NamedTuple):
    layer: str
    side: str  # "input" or "output"


# For each side, in the order of first calls: how many values passed, and three sums of them. All four add up over the
# ranks, however the rows are dealt out.
Summaries = dict[Side, Tensor]


def _summary(value: Tree) -> Tensor:
    total = torch.zeros(4, dtype=torch.float64)
    for tensor in tree.tensors(value):
        if tensor.is_floating_point() and tensor.layout == torch.strided:
            x = tensor.detach().double().nan_to_num(0, 0, 0)
            total += torch.stack([x.new_tensor(x.numel()), x.clamp(min=0).sum(), x.abs().sum(), x.square().sum()]).cpu()
    return total


@contextlib.contextmanager
def layer_summaries(model: nn.Module) -> Iterator[Summaries]:
    """Sum up each layer's inputs and outputs in the block. A filler adds nothing to them."""
    found: Summaries = {}

    def note(side: Side, _layer: nn.Module, *inputs_and_output: Tree) -> None:
        if not context.filler:
            found[side] = found.get(side, 0) + _summary(inputs_and_output[-1])

    with contextlib.ExitStack() as stack:
        for name, layer in model.named_modules():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(note, Side(name, "input"))))
            stack.enter_context(layer.register_forward_hook(functools.partial(note, Side(name, "output"))))
        yield found
