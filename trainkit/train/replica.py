"""`Replica`: this rank's copy of the recipe's model, and all that is needed to call it.

It builds the model from the same seed on every rank, synchronises its BatchNorm layers, gives it its weights, puts DDP
or FSDP around it, and calls it on the right device and in the run's precision.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from trainkit import compat, fingerprint
from trainkit import device as devices
from trainkit.checkpoint.fill import fill
from trainkit.checkpoint.weights import Weights
from trainkit.collectives.replay import Pass, Replay
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import handshake, require_same, shared_errors
from trainkit.comm.notices import warn_once
from trainkit.data import rng
from trainkit.data.fetch import Microbatch
from trainkit.errors import InputError
from trainkit.metrics.accumulator import ONCE
from trainkit.nn.batchnorm import sync_batchnorm_over
from trainkit.optim.lr_scheduler import SchedulerFactory, build_scheduler
from trainkit.optim.optimizer import OptimizerFactory, Phase, build_optimizers, is_torchs
from trainkit.optim.phases import Phases
from trainkit.parallel.fsdp import NO_REPLAY_UNDER_FSDP, NOT_EXACT_UNDER_FSDP, Sharded
from trainkit.parallel.precision import Precision
from trainkit.parallel.replica_check import copy_from_main
from trainkit.parallel.strategy import Outer, Parallel, Wrapping, adopt, ranks_that_shard
from trainkit.train.config import Settings
from trainkit.train.inference import Inference
from trainkit.train.meta import MetaModel, is_on_meta
from trainkit.train.meta_record import Recorder
from trainkit.train.recipe import Recipe, defines, in_phase, parameters_by_phase
from trainkit.train.virtual_ranks import VirtualRanks, turns_of
from trainkit.tree import Tree

T = TypeVar("T")
Method = Callable[[nn.Module, Tree], Tree]  # `Recipe.loss` or `Recipe.predict`
_EVALUATED = Call("leaving eval mode")


def build_model(recipe: Recipe, device: torch.device, seed: int) -> nn.Module:
    rng.seed_alike(device, seed, "model")
    with Recorder() as recorder:
        model = recipe.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"Recipe.model must return an nn.Module, not {type(model).__name__}.")
    recorder.keep(model)
    return model


class Replica:
    """This rank's copy of the model. Every rank must build it, and then `distribute` it."""

    def __init__(self, recipe: Recipe, settings: Settings, group: Group, device: torch.device) -> None:
        self.recipe = recipe
        self.settings = settings
        self.group = group
        self.device = device
        self.precision = Precision(settings.precision, self.device)
        self._clean_up = contextlib.ExitStack()
        self._inference = Inference(self.recipe, self.device)
        self.virtual: VirtualRanks | None = None
        context.counted_filler = ""  # of a job that has failed
        self._seeded_for: tuple[Any, ...] = ()
        # The samples of what is logged outside the loss. The mean of the ranks' equal values could round.
        self.once = [] if settings.exact and not group.is_main else ONCE

        self.model = build_model(recipe, self.device, settings.seed)
        self.is_built_on_meta = is_on_meta(self.model)
        if settings.sync_bn:
            try:
                sync_batchnorm_over(self.model, settings.virtual_ranks or group.size)
            except TypeError as error:
                remedy = "Or set train.sync_bn=false, and each rank keeps its own statistics."
                raise InputError(f"{error} {remedy}") from None
        self.precision.convert(self.model, trains=recipe.run_mode in ("train", "verify"))
        if not self.model.training:  # else the layers that the recipe put in eval mode stay so
            self.model.train()

    def distribute(self, weights: Weights | None, wrap: bool = True, optimizer: OptimizerFactory | None = None) -> None:
        """Give the model its weights, move it to the device, and put the recipe's wrapper around it."""
        # Other code may keep a gradient to compare it with the next, without a copy, as it can in one process.
        reuses_gradients = is_torchs(optimizer) and not defines(self.recipe, "after_step")
        if weights is not None:
            self.precision.make_room_for(self.model, weights.model)
        hooked = _with_gradient_hooks(self.model)
        if self.is_built_on_meta:  # shard first, so that no rank ever holds it whole
            meta = MetaModel(self.model, self.recipe.init_weights, self.settings.seed)
            with meta.materialising_for_ddp(self.device, weights):
                wrapped = self._wrapped(wrap, reuses_gradients)
            meta.materialise(self.device, weights)
        else:
            if weights is not None:
                fill(self.model, weights)
            # FSDP moves a block at a time, and keeps only its shard of each.
            if not (wrap and self.settings.shards and not defines(self.recipe, "wrap")):
                self.model.to(self.device)
            wrapped = self._wrapped(wrap, reuses_gradients)
        for (layer, name), old in hooked.items():  # FSDP and the meta device put new parameters in their places
            compat.share_gradient_hooks(old, layer.get_parameter(name))

        self.parallel: Parallel = adopt(self.group, wrapped, self.model)
        self._clean_up.callback(self.parallel.close)
        self._modules = list(self.model.modules())
        is_sharded = isinstance(self.parallel, Sharded)
        self.precision.match_weights_to_inputs(self.model, is_sharded, self._clean_up)
        if is_sharded and self.settings.exact:
            raise InputError(NOT_EXACT_UNDER_FSDP)
        self.virtual = self._virtual_ranks()

    def _virtual_ranks(self) -> VirtualRanks | None:
        turns, is_sharded = turns_of(self.settings, self.group), isinstance(self.parallel, Sharded)
        return turns and VirtualRanks(turns, self.settings, self.group, self.model, self.device, is_sharded)

    def reconfigure(self, settings: Settings, group: Group) -> None:
        """Have a shallow copy of a replica run the same model with other settings and ranks, and without DDP."""
        self.settings, self.group, self._clean_up = settings, group, contextlib.ExitStack()
        self.precision = Precision(settings.precision, self.device)
        if not isinstance(self.parallel, Sharded):
            outer = next(each for each in self.parallel.wrapped.modules() if isinstance(each, Outer))
            self.parallel = adopt(Group(device=self.device), outer, self.model)
            self.parallel.prepare_to_train(survives_oom=False)
            self._clean_up.callback(self.parallel.close)
        self.virtual = self._virtual_ranks()

    def _wrapped(self, wrap: bool, reuses_gradients: bool) -> nn.Module:
        """Broadcast rank 0's weights, then wrap the model in DDP or FSDP."""
        self._copy_rank_0s_model()
        settings = self.settings
        shard_ranks = ranks_that_shard(self.group, settings.strategy, settings.shard_ranks) if wrap else 1
        wrapping = Wrapping(
            settings.strategy, self.device, shard_ranks, self.precision.gathered_dtype, reuses_gradients
        )
        outer = Outer(self.model, wrapping)
        return self.recipe.wrap(outer) if wrap else outer

    def build_phases(self, optimizer: OptimizerFactory, scheduler: SchedulerFactory, steps: int | None) -> Phases:
        """Build the optimizers and schedulers for a run of so many steps, and ready the wrapper for training."""
        self.parallel.prepare_to_train(survives_oom=self.settings.accumulate == "auto")
        by_name = {}
        for name, given in parameters_by_phase(self.recipe, self.model).items():
            with in_phase(self.recipe, name):
                optimizers = build_optimizers(optimizer, given, self.model)
                schedulers = [build_scheduler(scheduler, each, steps) for each in optimizers]
            clipped = self.parallel.used.parameters if name is None else None  # a named phase clips only its own
            by_name[name] = Phase(optimizers, schedulers, self.precision.scaler(), self.settings.clip_norm, clipped)
        return Phases(by_name)

    def warn_of_layers_left_in_eval_mode(self) -> None:
        """Warn of a trainable block in eval mode, as `from_pretrained` gives it, inside a model in training mode.

        Blocks that are frozen, or in which the mode changes nothing but BatchNorm, are taken to be meant so.
        """
        for name, block in self.model.named_modules():
            if block.training or not any(parameter.requires_grad for parameter in block.parameters()):
                continue
            if any(not layer.training and _has_dropout_or_checkpointing(layer) for layer in block.modules()):
                warn_once(
                    f"{name!r} has trainable parameters, but Recipe.model left it in eval mode, as from_pretrained "
                    "does. So it trains without dropout and gradient checkpointing. Call .train() on it there, and "
                    "then .eval() on any BatchNorm that should stay frozen."
                )
                return

    def close(self) -> None:
        """Take our hooks off the model."""
        self._clean_up.close()

    def _copy_rank_0s_model(self) -> None:
        """Check the layout, and broadcast the values. A reference that outlived this would keep FSDP's blocks whole."""
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        if any(nn.parameter.is_lazy(tensor) for _, tensor in named):
            raise InputError("the model has lazy layers. Run it once in Recipe.model, so that they get their sizes.")
        layout = fingerprint.digest([(name, str(tensor.shape), tensor.requires_grad) for name, tensor in named])
        summary = f"{sum(tensor.numel() for _, tensor in named):,} values, layout {layout}"
        require_same(self.group, Call("Recipe.model"), {"the ranks built different models": summary})
        copy_from_main(self.group, {name: tensor for name, tensor in named if not tensor.is_meta})

    def call(self, method: Method, microbatch: Microbatch) -> Tree:
        batch = self.precision.place_batch(microbatch.batch)
        refusing = self.virtual.refusing_raw_collectives() if self.virtual else contextlib.nullcontext()
        with self.precision.autocast(), refusing:
            return method(self.model, batch)

    def refuse_a_counted_filler(self, call: Call) -> None:
        """Stop all ranks in their next handshake, which is `call`. A verification goes on to its verdict."""
        problem, context.counted_filler = context.counted_filler, ""
        if not problem:
            return
        problem += " In training, train.drop_last=true avoids fillers, with a sample for each rank in each microbatch."
        if self.settings.strict and self.recipe.run_mode != "verify":
            with shared_errors(self.group, call):
                raise InputError(f"{problem}\nIf this is meant, train.strict=false makes it a warning.")
        warn_once(problem, about="a counted filler")

    def infer(self, method: Method, microbatch: Microbatch) -> Tree:
        """Call a method of the recipe's inside `evaluating`."""

        def call() -> Tree:
            if context.logged:  # by a try that has failed
                context.logged.clear()
            return self.call(method, microbatch.copy(deep=self.virtual is not None))

        with context.microbatch(microbatch.is_filler):
            return self.parallel.infer(lambda: self._inference.run(call))

    def in_turn(self, work: Callable[[int], T], runs_the_model: bool = True) -> dict[int, T]:
        """Call `work(turn)` outside a step, as each of this rank's virtual ranks or else once. It may run again."""
        if self.virtual is None:
            return {0: work(0)}
        results = {}
        inference = self._inference

        def run_pass(this: Pass) -> None:
            self._inference = copy.copy(inference)  # what one pass learns mustn't change the course of another
            results[this.turn] = work(this.turn)

        self.replay_passes(self.virtual.replay(runs_the_model), run_pass)
        return {turn: results[turn] for turn, rank in enumerate(self.virtual.turns.ranks) if rank is not None}

    def new_replay(self) -> Replay:
        """Make what runs this rank's passes over one microbatch of a training step."""
        if self.virtual is not None:
            return self.virtual.replay()
        refusal = "" if self.parallel.can_stop_a_pass else NO_REPLAY_UNDER_FSDP
        return Replay(
            self.group, self.group.size, {0: self.group.rank}, is_exact=False, refusal=refusal, is_virtual=False
        )

    def replay_passes(self, replay: Replay, run_pass: Callable[[Pass], None], pooled: Call | None = None) -> None:
        """Do `Replay.run`. A pass may be stopped between the lines that switch something off and on again."""
        modes = [module.training for module in self._modules]

        def restoring(this: Pass) -> None:
            try:
                run_pass(this)
            finally:
                if this.is_stopped:
                    for module, is_training in zip(self._modules, modes):
                        module.training = is_training
                    for parameter in self.parallel.used.parameters:
                        parameter.requires_grad = True

        began = time.perf_counter()
        if self.virtual is None:
            replay.run(restoring, pooled)
            return
        self.virtual.run(replay, restoring, pooled)
        if pooled and self.recipe.run_mode == "train":
            self.virtual.log_replay_cost(replay, time.perf_counter() - began)

    def seed_step(self, number: int, *part: object, common: rng.Generators | None = None) -> None:
        """Seed the generators for a step, or for a `part` of it, so that a resume needs no generator's state.

        torch's draws differ by rank, as dropout needs. Python's and NumPy's don't, so ranks agree on a batch's choices.
        A part takes those two from `common`.
        """

        def seed(rank: int) -> None:
            of_step = rng.derive(self.settings.seed, "step", number - 1)
            own = ((rng.derive(of_step, *part) if part else of_step) + rank) % 2**64
            if common is None:
                rng.seed_cpu(of_step)
            else:
                common.restore()
            torch.default_generator.manual_seed(own)
            devices.seed(self.device, own)

        self._seeded_for = (number, *part)
        if self.virtual is None:
            seed(self.group.rank)
            return
        self.virtual.begin(seed)
        if not part:
            self.virtual.remember()

    def has_drawn(self) -> bool:
        """Tell whether this rank has drawn random numbers since `seed_step`."""
        with rng.borrowed(self.device):
            self.seed_step(*self._seeded_for)
            seeded = rng.Generators(self.device)
        return seeded.have_drawn()

    def take_buffers_from_main(self) -> None:
        with self.virtual.sharing_buffers() if self.virtual else contextlib.nullcontext():
            copy_from_main(self.group, dict(self.model.named_buffers()))

    def seed_alike(self, *key: object) -> None:
        """Seed the same draws on every rank, real or virtual."""
        rng.seed_alike(self.device, self.settings.seed, *key)
        if self.virtual is not None:
            self.virtual.begin()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = {module: module.training for module in self.model.modules()}
        self.model.eval()
        self.take_buffers_from_main()  # so that it scores what model.pt holds
        self._inference = Inference(self.recipe, self.device)
        try:
            with torch.no_grad():
                yield
            self.refuse_a_counted_filler(_EVALUATED)
            handshake(self.group, _EVALUATED)
        finally:
            self.model.train()
            for module, training in was_training.items():
                module.training = training
            self.parallel.end_inference()


def _with_gradient_hooks(model: nn.Module) -> dict[tuple[nn.Module, str], nn.Parameter]:
    places = [(layer, *named) for layer in model.modules() for named in layer.named_parameters(recurse=False)]
    return {(layer, name): parameter for layer, name, parameter in places if compat.has_gradient_hooks(parameter)}


def _has_dropout_or_checkpointing(layer: nn.Module) -> bool:
    """Tell whether it has dropout or gradient checkpointing, by the names that torch, timm and Hugging Face use."""
    names = ["gradient_checkpointing", "dropout", "attention_dropout", "drop_prob"]
    if "Dropout" in type(layer).__name__:
        names.append("p")
    values = [vars(layer).get(name) for name in names]
    return any(isinstance(value, (bool, float)) and value for value in values)
