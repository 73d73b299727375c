"""`train.compile`: runs `Recipe.loss` under torch.compile, and tells the user what came of it.

Compiling the loss, and not the model's forward, takes in whatever the loss calls. FSDP's hooks end a graph, so each of
its blocks is compiled by itself too. Only training steps run compiled code. An evaluation would need graphs of its own,
and `generate` one for nearly every call.
"""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import nn

from trainkit import compat
from trainkit import device as devices
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values
from trainkit.comm.notices import warn_once
from trainkit.errors import abbreviate
from trainkit.parallel import finite, fsdp
from trainkit.train.recipe import Recipe

log = logging.getLogger("trainkit")
LATER = 10  # steps after which layers that began at zero have gradients, and most sizes have been met
GRAPHS_OF_A_BLOCK = 4  # for its first size, for any size, for a single row, and one to spare


class Compiler:
    def __init__(self, recipe: Recipe, model: nn.Module, group: Group) -> None:
        torch.compiler.reset()  # the graphs of an earlier run in this process would count against torch's limit
        self.model = model
        self.group = group
        self.loss = torch.compile(recipe.loss)
        self._blocks = {block: torch.compile(block.forward) for block in fsdp.units_in(model)}
        self._graphs_before = compat.graphs_made()
        self._graphs_logged: int | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Compile the forward and backward passes in here. Activation checkpointing calls a block in both."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(compat.compiler_settings(GRAPHS_OF_A_BLOCK * len(self._blocks)))
            for block, forward in self._blocks.items():
                undo.enter_context(compat.replaced(block, "forward", forward))
            yield

    def after_step(self, steps_made: int, is_last: bool) -> None:
        """Report on the graphs now and then. Every rank must call it, while the gradients are still there."""
        if steps_made in (1, LATER) or is_last:
            self._log_graphs(steps_made)
        if steps_made == LATER:
            self._warn_of_zero_gradients()

    def _log_graphs(self, steps_made: int) -> None:
        graphs = compat.graphs_made() - self._graphs_before
        if graphs == self._graphs_logged:
            return
        self._graphs_logged = graphs
        if graphs:
            steps = "its first step" if steps_made == 1 else f"{steps_made} steps"
            log.info(f"torch.compile has made {graphs} graph{'s' if graphs > 1 else ''} in {steps}.")
        else:
            warn_once(
                "train.compile has made no graph, so the step runs uncompiled. Run with TORCH_LOGS=graph_breaks to see "
                "what torch.compile couldn't trace."
            )

    def _warn_of_zero_gradients(self) -> None:
        """Warn of gradients of 0. A graph gives those for what the loss didn't use, like true ones."""
        gradients = {name: each.grad for name, each in self.model.named_parameters() if each.grad is not None}
        norms = devices.read(finite.norms(gradients.values()))
        own = [name for name, norm in zip(gradients, norms) if norm == 0]
        on_all_ranks = set(own).intersection(*all_gather_values(self.group, Call("looking for zero gradients"), own))
        if on_all_ranks:
            names = abbreviate([name for name in own if name in on_all_ranks], limit=4)
            warn_once(
                f"The gradient of {names} is exactly 0. Compiled code gives that to parameters that the loss doesn't "
                "use, so weight decay moves them, as it wouldn't without train.compile. If they are meant to rest, "
                "freeze them or run them under torch.no_grad()."
            )
