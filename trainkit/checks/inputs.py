"""Checks that the ranks give the model different inputs. Equal batches prove nothing, since a script may slice them."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainkit import compat, tree
from trainkit.checks import generators
from trainkit.checks.data import MIN_SAMPLES, SAME_DATA, SPLIT_IT, table_of
from trainkit.checks.findings import ERROR, NOTE
from trainkit.checks.passes import Pass, hashes_of
from trainkit.checks.run import Check, Notes, Run
from trainkit.comm.callsite import script_line

UPDATES = 3  # that must all have equal inputs
WARM_UP = 100  # updates at most, which a script may make on one made-up batch


class SameInputs(Check):
    what = "the model's inputs"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._steps: list[dict[str, Any]] = []
        self._step: dict[str, Any] = {"inputs": [], "losses": [], "draws": [], "rows": []}
        self._batch: dict[str, Any] = {}  # the latest
        self._layers: list[int] = []  # hashes of their inputs, in the call in hand
        self._first_inputs: set[tuple[int, ...]] = set()

    def batch(self, current: Pass) -> None:
        if len(self._steps) < UPDATES and current.hashes:
            table = table_of(current) if current.batches == 1 else self._batch.get("table")
            self._batch = {"batch": current.hashes[-1], "indices": current.indices[:MIN_SAMPLES], "site": current.site}
            self._batch["table"] = table

    def model_begins(self, model: nn.Module, inputs: object) -> None:
        if len(self._steps) < UPDATES:
            self._inputs, self._layers, self._before = inputs, [], generators.states()
            self.layer(model, inputs)
        if torch.is_grad_enabled() and len(self._first_inputs) < 2 and self.run.reached["update"] < WARM_UP:
            self._first_inputs.add(tuple(hashes_of(inputs, has_rows=False)))
            if len(self._first_inputs) == 2:
                self.run.clear(SAME_DATA)

    def layer(self, layer: nn.Module, inputs: object) -> None:
        """Hash the data where it meets weights, so that it doesn't matter where the script slices it."""
        has_weights = any(each is not None for each in compat.own_parameters(layer).values())
        if has_weights and len(self._steps) < UPDATES and len(self._layers) < 8:
            tensors = [each for each in tree.tensors(inputs) if each.grad_fn is None]
            self._layers += hashes_of(tensors, has_rows=False)
            if torch.is_grad_enabled() and not self._step["rows"]:
                self._step["rows"] = [each.size(0) for each in tensors[:1] if each.dim()]

    def model_ends(self, model: nn.Module) -> None:
        if len(self._steps) < UPDATES:
            inputs, self._inputs = self._inputs, None
            if torch.is_grad_enabled() and len(self._step["inputs"]) < 64:
                self._step["inputs"] += self._layers or hashes_of(inputs, has_rows=False)
                self._step["draws"] += generators.drawn_from(self._before).values()
                self._step.setdefault("site", script_line())

    def backward(self, loss: Tensor) -> None:
        if len(self._steps) < UPDATES and loss.numel() == 1 and type(loss) is Tensor:
            self._step |= self._batch | {"losses": [*self._step["losses"][-8:], loss.item()]}

    def after_update(self, optimizer: Optimizer) -> None:
        if len(self._steps) < UPDATES and self._step["inputs"]:
            self._steps.append(self._step)
            self._step = {"inputs": [], "losses": [], "draws": [], "rows": []}
            if len(self._steps) == UPDATES:
                self.run.compare_in_teams(self.what, self._steps, self.judge)

    def judge(self, notes: Notes) -> None:
        for (rank, steps), (other, theirs) in itertools.combinations(list(notes.items())[:16], 2):
            first, ranks = steps[0], f"Ranks {rank} and {other}"
            differing = {key for key in first if any(a.get(key) != b.get(key) for a, b in zip(steps, theirs))}
            has_same_batches = "batch" not in differing and len({str(each.get("batch")) for each in steps}) > 1
            has_same_loss = first["losses"] and "losses" not in differing
            if "indices" in differing:
                continue
            # Equal inputs may have each rank's own targets. Then the losses differ, unless dropout explains that.
            if "inputs" not in differing and (has_same_loss or (has_same_batches and "draws" in differing)):
                evidence = f"{ranks} give the model the same inputs in each of the first {UPDATES} updates"
                evidence += f", and both have the loss {steps[-1]['losses'][-1]:.4g}." if has_same_loss else "."
                report = self.run.report if len(self._first_inputs) > 1 else self.run.suspect
                report(SAME_DATA, ERROR, evidence, SPLIT_IT, first["site"])
                continue
            is_unsliced = first["rows"] == [len(first.get("batch", ()))] != [1]
            has_same_data = has_same_batches or (first.get("indices") and first["table"] and "table" not in differing)
            if "inputs" in differing and is_unsliced and has_same_data:
                evidence = f"{ranks} take the same samples in each of the first {UPDATES} updates. Only their "
                evidence += "noise differs." if has_same_batches else "augmentation differs."
                self.run.report(SAME_DATA, NOTE if has_same_batches else ERROR, evidence, SPLIT_IT, first["site"])
