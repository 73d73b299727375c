"""One optimiser step over all ranks: loss, backward, checks, update."""

import functools
import inspect
import logging
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit.comm import step
from trainkit.data import seeds
from trainkit.data.fetch import Part
from trainkit.errors import InputError, rank_table
from trainkit.train.engine import Engine
from trainkit.train.losses import Ledger, Term, terms_of
from trainkit.train.usage import Usage
from trainkit.train.wrapping import laid_out_like

log = logging.getLogger("trainkit")
Factory = Callable[..., Any]
_ALL_USED = 1 << 16  # a flag beside the caller's: some rank's loss uses every parameter
_NOT_RESTORED = ("params", "lr", "initial_lr", "fused", "foreach", "capturable")  # the schedule's or the device's


class Stepper:
    def __init__(self, engine: Engine, optimizer: Factory, scheduler: Factory, steps: int | None) -> None:
        self.engine, self.settings, self.world = engine, engine.settings, engine.world
        self.usage = Usage(engine.wrapped, engine.model)
        self.optimizer = _optimizer(optimizer, engine)
        self.scheduler = _scheduler(scheduler, self.optimizer, steps)
        self.scaler = torch.amp.GradScaler(self.world.device.type, enabled=self.settings.precision == "fp16")
        self.done = 0
        self._warned = False

    def gradients(self, parts: list[Part], flags: Callable[[], int] = int) -> tuple[dict[str, float], int]:
        """Leave the whole batch's gradient in `.grad`. Returns the losses, and the union of the ranks' `flags`."""
        self.seed()
        for parameter in self.usage.parameters:
            parameter.grad = None
        ledger = Ledger()
        for part in parts[:-1]:
            with self.usage.no_sync():
                self._backward(part, ledger, flags)
        union = self._backward(parts[-1], ledger, flags)
        self.usage.finish_backward()
        self.usage.settle(all_used=bool(union & _ALL_USED))
        if ledger.uneven and not self._warned:
            self._warned = True
            log.warning(
                f"The counts of the losses {', '.join(sorted(ledger.uneven))} aren't in proportion from minibatch to "
                "minibatch, so train.accumulate weighs them only approximately."
            )
        return ledger.means(), union & ~_ALL_USED

    def update(self) -> None:
        if any(parameter.grad is not None for parameter in self.usage.parameters):
            if self.settings.clip_norm:
                self.scaler.unscale_(self.optimizer)
                torch.nn.utils.clip_grad_norm_(self.usage.parameters, self.settings.clip_norm)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self._advance()

    def _advance(self) -> None:
        self.done += 1
        if self.done > 1:
            self.scheduler.step()
            return
        with warnings.catch_warnings():  # torch objects where the first update was skipped or is being replayed
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")
            self.scheduler.step()

    def seed(self) -> None:
        """Draws depend on the step, so a resume needs no generator's state.

        torch's differ by rank, as dropout needs. Python's and NumPy's don't, so ranks agree on a batch's choices.
        """
        seed = seeds.derive(self.settings.seed, "step", self.done)
        seeds.seed_cpu(seed)
        own = (seed + self.world.rank) % 2**64
        torch.default_generator.manual_seed(own)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(own)

    def _backward(self, part: Part, ledger: Ledger, flags: Callable[[], int]) -> int:
        terms: dict[str, Term] = {}

        def forward() -> tuple[list[Tensor], list[Tensor]]:
            """Wrappers look for the graph in what this returns, and FSDP needs some even from a constant loss."""
            found = terms_of(self.engine.call(self.engine.recipe.loss, part))
            terms.update(found if part.index else {})
            if self.engine.sharded:
                tokens.append(step.anchor().clone())
            return [term.value for term in terms.values()], list(tokens)

        with step.masked(not part.index):  # around backward too, which may recompute the forward pass
            with step.collect_tokens() as tokens:
                values, returned = self.engine.wrapped(forward)
            union = self._agree(terms, part, ledger, flags() | _ALL_USED * self.usage.reaches_all(values))
            if ledger.carry != 1 and (earlier := [p.grad for p in self.usage.parameters if p.grad is not None]):
                torch._foreach_mul_(earlier, ledger.carry)
            roots = [*returned, *tokens[len(returned) :]]  # FSDP's root adds its own after forward
            scales = [root.detach() for root in roots]
            for value, (key, term) in zip(values, terms.items()):
                if value.requires_grad:
                    weight = ledger.weight(key, term, len(part.index)) * self.world.size  # DDP divides by the ranks
                    roots.append(value := value.to(torch.promote_types(value.dtype, torch.float32)))
                    scales.append(self.scaler.scale(torch.full_like(value, weight)))
            if self.scaler.is_enabled():  # it sets itself up at its first use, which a filler's rank needs too
                self.scaler.scale(torch.ones((), device=self.world.device))
            self.usage.start_backward()
            if roots:
                torch.autograd.backward(roots, scales)
        return union

    def _agree(self, terms: dict[str, Term], part: Part, ledger: Ledger, flags: int) -> int:
        """Pool the losses, and stop on all ranks if one isn't finite. Returns the union of the ranks' flags."""
        problem = ""
        for key, term in terms.items():
            if not math.isfinite(term.number):
                samples = ", ".join(map(str, part.index[:64])) + ", ..." * (len(part.index) > 64)
                problem = problem or f"{key} is {term.number} on samples {samples}"
        problems, everyones_flags = zip(*ledger.add(terms, len(part.index), (problem, flags)))
        if any(problems):
            table = rank_table({rank: problem for rank, problem in enumerate(problems) if problem})
            raise InputError(
                f"the loss isn't finite at step {self.done + 1}, so all ranks stopped before the update.\n{table}\n"
                "Look at these samples, or start a new run with a lower optimizer.lr or with train.clip_norm."
            )
        return functools.reduce(operator.or_, everyones_flags)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def restore(self, saved: dict[str, Any]) -> None:
        """The schedule is replayed and not loaded, so that a run can be extended."""
        while self.done < saved["step"]:
            self._advance()
        groups = self.optimizer.state_dict()["param_groups"]
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state = {
            number: {key: laid_out_like(value, parameters[number]) for key, value in values.items()}
            for number, values in saved["optimizer"]["state"].items()
        }
        groups = [
            new | {key: value for key, value in old.items() if key not in _NOT_RESTORED}
            for new, old in zip(groups, saved["optimizer"]["param_groups"])
        ]
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


def _optimizer(factory: Factory, engine: Engine) -> torch.optim.Optimizer:
    own = list(engine.model.parameters())
    if isinstance(factory, functools.partial) and factory.func in (torch.optim.AdamW, torch.optim.Adam):
        can_fuse = not engine.sharded and all(
            p.is_floating_point() and p.stride() == torch.empty_like(p, device="meta").stride() for p in own
        )
        if can_fuse and not {"fused", "foreach"} & factory.keywords.keys():
            factory = functools.partial(factory, fused=True)
    try:
        optimizer = factory(engine.recipe.parameters(engine.model))
    except ValueError as error:
        raise InputError(f"the optimiser can't be built: {error}") from error
    known = set(map(id, own))
    if any(id(parameter) not in known for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError(
            "Recipe.parameters gave a parameter outside the model, which the ranks would not share. "
            "Move it into the model."
        )
    return optimizer


def _scheduler(factory: Factory, optimizer: torch.optim.Optimizer, steps: int | None) -> Any:
    """The factory gets the run's length too, if its second argument has no default, or one is called `total_steps`."""
    parameters = inspect.signature(factory).parameters
    required = [
        p for p in parameters.values() if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    length = [p.name for p in required[1:2]] or [
        p.name for p in parameters.values() if p.name == "total_steps" and p.default is None
    ]
    scheduler = factory(optimizer, **dict.fromkeys(length, steps))
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise InputError("a schedule must depend on the step alone, and ReduceLROnPlateau depends on a score.")
    return scheduler
