"""`train.verify`: stops a run whose loss depends on how the batch is cut, before the first update that it would spoil.

The ranks of such a run agree with each other, so no other check notices. This file says when to check, experiment.py
runs a few samples whole and cut, and evidence.py compares their gradients. `mode=verify` is the long form.

The check is made once for each thing that may bring such a fault out: cutting by ranks, cutting into microbatches, and
each oddity of a collate's, such as meeting a None, which may first come late in a run.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from trainkit.comm.handshake import all_gather_values
from trainkit.comm.notices import warn_once
from trainkit.data.batches import Batches
from trainkit.data.fetch import Microbatch
from trainkit.data.oddities import ODDITIES
from trainkit.optim.phases import Phases
from trainkit.train.recipe import defines
from trainkit.train.replica import Replica
from trainkit.train.verify.dealer import Dealer
from trainkit.train.verify.experiment import Experiment
from trainkit.train.verify.probe import VERIFY, CantTell

log = logging.getLogger("trainkit")
CUTS = ("ranks", "microbatches")


class CutCheck:
    """Decides when to check the loss, and remembers what it has checked. Every rank must call its methods alike."""

    def __init__(self, replica: Replica, phases: Phases, batches: Batches) -> None:
        self.replica = replica
        self.phases = phases
        self.batches = batches
        self.checked = set() if defines(replica.recipe, "collate") else set(ODDITIES)
        self._first_samples: Sequence[bytes] = ()  # of a stream

    def state_dict(self) -> dict[str, list[str]]:
        return {"verified": sorted(self.checked)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.checked |= set(saved["verified"])

    def unchecked_in(self, local_batches: list[Microbatch]) -> set[str]:
        """Name what this step brings that is a reason to check."""
        cuts = {name for name, parts in zip(CUTS, (self.batches.turns.size, self.batches.parts)) if parts > 1}
        if not (cuts and self.replica.settings.verify):
            return set()
        if local_batches and local_batches[0].first_samples:
            self._first_samples = local_batches[0].first_samples
        if cuts <= self.checked and self.checked.issuperset(ODDITIES):
            return set()
        own = {local.oddity for local in local_batches if local.samples}
        return cuts.union(*all_gather_values(self.replica.group, VERIFY, own)) - self.checked

    def run(self, number: int, local_batches: list[Microbatch], reasons: set[str]) -> str:
        """Make the check before step `number`, and give the reason to stop, if there is one."""
        odd = next((local.samples for local in local_batches if local.samples and local.oddity in reasons), ())
        problem = ""
        try:
            dealer = Dealer(self.replica, self.batches, self._first_samples, odd)
            experiment = Experiment(self.replica, self.phases, number, dealer)
            problem = experiment.run()
            if not (problem or experiment.has_plain_loss):  # a Mean counts its own rows
                reasons = reasons.union(ODDITIES)
        except CantTell as doubt:
            log.info(f"train.verify can't tell whether the loss depends on how the batch is cut: {doubt}")
        if problem and self.replica.settings.strict:
            return f"{problem}\ntrain.strict=false makes this a warning."
        if problem:
            warn_once(problem)
            reasons = {*CUTS, *ODDITIES}
        self.checked |= reasons
        return ""
