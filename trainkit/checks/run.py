"""`Run`: what one rank knows of the script while it is in a process group, and `Check`, the base of each check."""

import json
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainkit.checks.findings import Finding, line_of
from trainkit.checks.passes import Pass
from trainkit.comm.callsite import script_line
from trainkit.monitor.shutdown import say
from trainkit.monitor.store import Store, Unreachable

FIRST_UPDATES = 8  # that the checks of a step look at
Notes = dict[int, Any]  # by rank


class Check:
    """Each method is an event. A check defines those that it needs."""

    what = ""  # it looks for
    needs_collectives = False  # which an older torch doesn't show

    def __init__(self, run: "Run") -> None:
        self.run = run

    def wrapped(self, ddp: DistributedDataParallel, model: nn.Module) -> None: ...
    def set_epoch(self, sampler: object) -> None: ...
    def batch(self, current: Pass) -> None: ...
    def pass_ends(self, ended: Pass) -> None: ...
    def model_begins(self, model: nn.Module, inputs: object) -> None: ...
    def layer(self, layer: nn.Module, inputs: object) -> None: ...  # of a model, in the first updates
    def model_ends(self, model: nn.Module) -> None: ...
    def backward(self, loss: Tensor) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...
    def after_update(self, optimizer: Optimizer) -> None: ...
    def collective(self, operation: str, tensors: list[Tensor], caller: FrameType | None) -> None: ...  # no wrapper's
    def plateau(self, score: Any) -> None: ...
    def save(self, path: str) -> None: ...
    def end(self) -> None: ...


class Run:
    def __init__(self, store: Store, kinds: list[type[Check]]) -> None:
        self.store = store
        self.checks = [kind(self) for kind in kinds]
        self.reached: Counter[str] = Counter()
        self.models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # that are trained
        self.team: str | None = None  # equal on ranks that train one model on their shares of the data
        self.is_in_a_step = False  # from a model's call with gradients to the end of the backward pass
        self._counts: Counter[str] = Counter()
        self._entered: set[tuple[str, str]] = set()

    @property
    def is_early(self) -> bool:
        return self.reached["update"] < FIRST_UPDATES

    def emit(self, event: str, *arguments: object) -> None:
        for check in self.checks:
            try:
                getattr(check, event)(*arguments)
            except Unreachable:
                pass
            except Exception as error:
                self.checks = [each for each in self.checks if each is not check]
                self.turn_off(check.what, error)

    def turn_off(self, what: str, error: Exception) -> None:
        text = f"the check of {what}, which has failed with {type(error).__name__}: {error!s:.200}"
        if self._enter_once("off", what, text):
            say(f"trainkit check goes on without {text}")

    def count(self, name: str) -> int:
        """Count one more of these, by which all ranks can name the same moment."""
        self._counts[name] += 1
        return self._counts[name]

    def compare(self, moment: object, note: object, judge: Callable[[Notes], None]) -> None:
        """Leave a note. The last rank to come to this moment has them all judged."""
        if notes := self.store.meet(json.dumps(moment), note):
            judge(notes)

    def compare_in_teams(self, moment: object, note: object, judge: Callable[[Notes], None]) -> None:
        """Judge each team's notes apart. Ranks that hold the parts of one model are meant to have the same data."""

        def judge_each(notes: Notes) -> None:
            teams: dict[str | None, Notes] = defaultdict(dict)
            for rank, (team, own) in notes.items():
                teams[team][rank] = own
            for team, members in teams.items():
                if team and len(members) > 1:
                    judge(members)

        self.compare(moment, [self.team, note], judge_each)

    def report(self, key: str, level: str, evidence: str, remedy: str, site: str = "") -> None:
        finding = Finding(key, level, site or script_line(), evidence, remedy)
        if self._enter_once("found", key, finding):
            say(str(finding))

    def suspect(self, key: str, level: str, evidence: str, remedy: str, site: str = "") -> None:
        """Have it reported at the end of the run, unless it has been cleared by then."""
        self._enter_once("suspected", key, Finding(key, level, site or script_line(), evidence, remedy))

    def clear(self, key: str) -> None:
        self._enter_once("cleared", key, key)

    def note_a_comparison(self) -> None:
        self._enter_once("compared", "", "")

    def _enter_once(self, kind: str, key: str, entry: object) -> bool:
        """Add to the ledger, and tell whether this rank was the first to."""
        if (kind, key) in self._entered:
            return False
        self._entered.add((kind, key))
        try:
            if is_first := self.store.claim(f"{kind}/{key}"):
                self.store.ask("append", "ledger", line_of(kind, entry))
        except Unreachable:
            return False
        return is_first
