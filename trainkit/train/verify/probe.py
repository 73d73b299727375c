"""`Probe`: measures the loss and the gradient that a few samples give, whole or cut, with the run's own model and step.

Everything in which two such passes may rightly differ is held still: dropout is off, torch's other draws are the same
for each sample, and BatchNorm uses its running statistics. Nothing is updated, and DDP takes no part.
"""

import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit import compat, world
from trainkit import device as devices
from trainkit.comm.calls import Call
from trainkit.comm.group import Group
from trainkit.comm.handshake import all_gather_values, handshake
from trainkit.comm.transport import is_plain
from trainkit.data import rng
from trainkit.data.fetch import Microbatch
from trainkit.optim.optimizer import Phase
from trainkit.optim.phases import Phases
from trainkit.parallel.fsdp import own_part
from trainkit.train.raw_collectives import refusing_raw_collectives
from trainkit.train.replica import Replica
from trainkit.train.step.loss import Term
from trainkit.train.step.result import StepResult
from trainkit.train.step.step import Step
from trainkit.train.verify.overrides import LEAST_ROUNDING, FixedDraws

SKETCH = 251  # numbers that stand for a gradient. A prime, so that no layer's rows line up with them
VERIFY = Call("train.verify")

Samples = list[bytes]  # pickled, so that each pass gets its own
Cut = list[list[Samples]]  # by microbatch, and then by rank


class CantTell(Exception):
    """Raised on every rank, with the reason."""


class Measurement(NamedTuple):
    samples: int
    losses: dict[str, float]
    gradients: np.ndarray  # a sketch for each phase
    is_finite: bool
    has_plain_loss: bool
    has_collectives: bool
    has_drawn: bool  # from torch's generators, in a way that isn't held still
    rounding: float  # the relative step of the coarsest type that was computed in
    largest_part: float = 0.0  # the largest norm of one rank's sketch, since the ranks' gradients may cancel


class _Trial(Step):
    """A step that sketches its gradients in place of updating."""

    def __init__(self, replica: Replica, phases: Phases, job: Group) -> None:
        super().__init__(replica, phases)
        self.job = job
        self.is_sharded = not replica.parallel.is_whole_on_main
        self.sketches: dict[Phase, np.ndarray] = {phase: np.zeros(SKETCH) for phase in phases.by_name.values()}
        self.has_plain_loss = self.has_collectives = False

    def _loss(self, *arguments: Any) -> dict[str, Term]:
        rng.seed_python_and_numpy(0)  # or each microbatch would draw other numbers than the whole batch
        group = world.group()
        before = group.handshakes.length, compat.raw_collectives(dist.group.WORLD)
        is_alone = self.group is not self.job
        refusing = refusing_raw_collectives(self.job, _refuse, self.is_sharded, but=dist.group.WORLD)
        with refusing if is_alone else contextlib.nullcontext():
            terms = super()._loss(*arguments)
        self.has_plain_loss |= any(term.count is None for term in terms.values())
        self.has_collectives |= before != (group.handshakes.length, compat.raw_collectives(dist.group.WORLD))
        if is_alone and self.is_sharded:  # a rank that has raised couldn't call the others out of FSDP's backward pass
            handshake(self.job, VERIFY)
        return terms

    def _update(self, phase: Phase, norm: float) -> None:
        self.sketches[phase] = _sketch(
            [parameter.grad for parameter in phase.parameters], self.job.rank if self.is_sharded else 0
        )

    def _finish(self, number: int, result: StepResult) -> None:
        pass


def _refuse(what: str) -> NoReturn:
    raise CantTell(f"{what} needs the other ranks, so one can't run the whole batch.")


class Probe:
    """Measures cuts of a batch. Every rank must call it alike, and restore the recipe and the model each time."""

    def __init__(self, replica: Replica, phases: Phases, step: int) -> None:
        self.replica = replica
        self.step = step
        self.phases = Phases({name: phase.without_scaler() for name, phase in phases.by_name.items()})

    def measure(self, cut: Cut, on_real_ranks: bool, in_full_precision: bool, perturbs: bool) -> Measurement:
        """Run the cut on the job's ranks, or else in a world of one, as virtual ranks if it has several."""
        group = self.replica.group
        is_sharded = not self.replica.parallel.is_whole_on_main
        own = None
        if on_real_ranks:
            own = self._run(cut, group, in_full_precision, perturbs)
        else:
            with world.alone(with_torch=True):
                # Without hooks, a collective in a stored group can't be refused in time, so all ranks must make it.
                if group.is_main or is_sharded or not compat.has_collective_hooks():
                    own = self._run(cut, Group(device=self.replica.device), in_full_precision, perturbs)
        found = [each for each in all_gather_values(group, VERIFY, own) if each is not None]
        if any(abs(each.losses["loss"] - found[0].losses["loss"]) > 1e-3 * abs(each.losses["loss"]) for each in found):
            raise CantTell("the ranks get different losses for the same whole batch.")
        parts = [each.gradients for each in found]
        return found[0]._replace(
            gradients=np.sum(parts, axis=0) / (1 if is_sharded else len(parts)),
            largest_part=max(float(np.linalg.norm(part)) for part in parts),
            is_finite=all(each.is_finite for each in found),
            has_plain_loss=any(each.has_plain_loss for each in found),
        )

    def _run(self, cut: Cut, group: Group, in_full_precision: bool, perturbs: bool) -> Measurement:
        with contextlib.closing(self._copy_replica(group, len(cut[0]), in_full_precision)) as replica:
            ranks = replica.virtual.turns.ranks if replica.virtual else [group.rank]
            draws = FixedDraws(replica.device)
            draws.clear(replica.model)
            if in_full_precision:
                replica.precision.widen(replica.model)
            _prepare_layers(replica.model, perturbs)
            local_batches = [self._collated(by_rank, rank or 0, draws) for by_rank in cut for rank in ranks]
            trial = _Trial(replica, self.phases, self.replica.group)
            trial.guard = functools.partial(_holding_still, draws, in_full_precision)
            result = trial.run(self.step, local_batches)
        return Measurement(
            result.samples,
            result.losses,
            np.stack(list(trial.sketches.values())),
            not result.not_finite,
            trial.has_plain_loss,
            trial.has_collectives,
            draws.has_missed,
            max(draws.rounding, 0 if in_full_precision else devices.tf32_rounding(replica.device)),
        )

    def _copy_replica(self, group: Group, ranks: int, in_full_precision: bool) -> Replica:
        settings = self.replica.settings
        precision = "fp32" if in_full_precision and settings.precision != "fp64" else settings.precision
        plain: dict[str, Any] = {"ema": None, "compile": False, "exact": False, "sync_bn": False, "accumulate": 1}
        virtual_ranks = None if ranks == group.size else ranks
        settings = dataclasses.replace(settings, precision=precision, virtual_ranks=virtual_ranks, **plain)
        replica = copy.copy(self.replica)
        replica.reconfigure(settings, group)
        return replica

    def _collated(self, by_rank: list[Samples], rank: int, draws: FixedDraws) -> Microbatch:
        samples = [pickle.loads(sample) for sample in by_rank[rank] or by_rank[0][:1]]
        rng.seed_cpu(0)
        with draws.watching(), draws:
            return Microbatch(self.replica.recipe.collate(samples), list(range(len(by_rank[rank]))))


@contextlib.contextmanager
def _holding_still(draws: FixedDraws, in_full_precision: bool) -> Iterator[None]:
    exact_products = devices.without_tf32() if in_full_precision else contextlib.nullcontext()
    with exact_products, compat.eager(), draws.watching(), draws:
        yield


def _prepare_layers(model: nn.Module, perturbs: bool) -> None:
    for layer in model.modules():
        if isinstance(layer, torch.jit.ScriptModule):  # it takes no hooks
            layer.eval()
            continue
        if isinstance(layer, compat.BatchNorm) or compat.has_spectral_norm(layer):
            layer.register_forward_pre_hook(_use_running_statistics, prepend=True)
        if perturbs and not any(layer.children()):
            layer.register_forward_hook(_perturbed)


def _use_running_statistics(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    layer.training = False
    if isinstance(layer, compat.BatchNorm) and layer.running_mean is None:
        dtype = torch.promote_types(inputs[0].dtype, torch.float32)
        layer.running_mean = inputs[0].new_zeros(layer.num_features, dtype=dtype)
        layer.running_var = layer.running_mean + 1


def _perturbed(_layer: nn.Module, _inputs: object, output: Any) -> Any:
    """Move each value by about a rounding step. The noise follows from the value, so a recomputation repeats it."""
    if not (isinstance(output, Tensor) and is_plain(output) and output.is_floating_point()):
        return output
    noise = (output.detach().float() * 1e4).sin().nan_to_num()
    return (output * (1 + noise * max(torch.finfo(output.dtype).eps, LEAST_ROUNDING))).to(output.dtype)


def _sketch(gradients: list[Tensor | None], seed: int) -> np.ndarray:
    """Project this rank's gradients on random signs, which keeps distances to within a few percent."""
    total = np.zeros(SKETCH)
    for number, gradient in enumerate(gradients):
        if gradient is None:
            continue
        values = own_part(gradient).to_dense()
        values = (torch.view_as_real(values) if values.is_complex() else values).flatten().float()
        rows = nn.functional.pad(values, (0, -len(values) % SKETCH)).view(-1, SKETCH)
        signs = np.random.default_rng([seed, number]).choice([-1.0, 1.0], SKETCH + len(rows))
        of_rows = torch.from_numpy(signs[SKETCH:]).to(rows)
        total += signs[:SKETCH] * np.roll(rows.mul_(of_rows[:, None]).sum(0).tolist(), number)
    return total
