"""Records the weights and the data that a run began with, and refuses a resume with others.

Such a resume would ignore the weights, or join the steps and scores of two data sets into one run.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from trainkit import fingerprint, world
from trainkit.checkpoint import samples, weights
from trainkit.checkpoint.listing import State, paths_in
from trainkit.checkpoint.resume import refusal
from trainkit.comm.group import Group
from trainkit.comm.handshake import on_main
from trainkit.comm.notices import warn_once
from trainkit.comm.transport import as_bytes, is_plain
from trainkit.data.batches import Batches
from trainkit.errors import InputError
from trainkit.parallel.chunks import Chunked

STRETCHES, STRETCH = 16, 2**14  # that are hashed of each tensor, and their bytes


class Origin:
    """The weights and data that a run began with. Every rank must call its methods alike, and rank 0 reads."""

    def __init__(self, group: Group, out: Path, saved: State | None) -> None:
        self.group = group
        self.out = out
        self.weights: str | None = saved["origin"]["weights"] if saved else None  # where they were last seen
        self._hash: str | None = saved["origin"]["hash"] if saved else ""  # of the weights. None: it isn't known
        self._records: dict[str, samples.Record] = saved["origin"]["data"] if saved else {}
        self._has_scores = bool(saved and saved["scores"])
        self._sets: dict[str, Batches] = {}
        self._recipes_state = ""  # its hash, when the data was last looked at

    def state_dict(self) -> State:
        return {"origin": {"weights": self.weights, "hash": self._hash, "data": self._records}}

    def begin_with(self, name: str, first: weights.Weights) -> None:
        self.weights = name
        self._hash = on_main(self.group, "hashing the weights", lambda: _hash_of(first.model))

    def require_the_same_weights(self, given: object) -> None:
        """Refuse a resume that names other weights. It needs none, so those that have gone are no fault."""
        name = str(given)
        found = on_main(self.group, "comparing the weights", lambda: self._hash_at(name) if given else None)
        if found is None:
            return
        if found != self._hash:
            change = f"weights was {self.weights!r}, and is now {name!r}"
            if name == self.weights:
                change = f"the weights in {name} have changed since the run began with them"
            raise refusal(self.out, [change], "A resume needs no weights, so you can also leave them out.")
        self.weights = name

    def _hash_at(self, name: str) -> str | None:
        path = Path(name).expanduser()
        own = [self.out, self.out / "model.pt", *paths_in(self.out)[-1:]]  # which a resume goes on from anyway
        is_its_own = path.resolve() in [each.resolve() for each in own]
        if self._hash is None or is_its_own or (name == self.weights and weights.is_hub_name(path)):
            return None
        try:
            with world.alone():
                return _hash_of(weights.read(world.group(), path, averaged=False).model)
        except InputError:
            return None

    def require_the_same_data(self, sets: Mapping[str, Batches], strict: bool) -> None:
        """Describe the data sets, and refuse a resume on others. `sets` begins with the training data."""
        self._sets = {name: batches for name, batches in sets.items() if not batches.is_stream}
        compared = list(sets) if self._has_scores else list(sets)[:1]

        def look() -> tuple[dict[str, samples.Record], list[str]]:
            records = {name: samples.describe(batches) for name, batches in self._sets.items()}
            known = [name for name in compared if name in records and name in self._records]
            found = {name: samples.difference(self._records[name], records[name], sets[name]) for name in known}
            return records, [f"the {name} data is another: {change}" for name, change in found.items() if change]

        self._records, changes = on_main(self.group, "describing the data", look)
        if changes and strict:
            raise refusal(
                self.out, changes, "If the run is meant to go on with this data, set train.strict=false once."
            )
        for change in changes:
            warn_once(f"The run goes on, though {change}.")

    def note_state(self, recipes_state: object) -> bool:
        """Tell whether the recipe's state has changed since the last call."""
        before, self._recipes_state = self._recipes_state, fingerprint.sampled_digest([recipes_state])
        return before != self._recipes_state

    def allow_for_own_changes(self, recipes_state: object, is_last: bool) -> None:
        """Forget what the run has changed in its data.

        Such a change outlasts the job in the recipe's state, or after the last save in the recipe itself.
        """
        is_due = self.note_state(recipes_state) or is_last

        def look() -> dict[str, samples.Record]:
            return {name: samples.without_changes(self._records[name], each) for name, each in self._sets.items()}

        self._records = on_main(self.group, "describing the data", look if is_due else dict) or self._records


def _hash_of(model: Mapping[str, Any]) -> str:
    """Hash a few stretches of each tensor, so that large files that are mapped needn't be read."""
    stretches: list[object] = []
    for name, value in sorted(model.items(), key=lambda item: str(item[0])):
        for tensor in [chunk.values for chunk in value.chunks] if isinstance(value, Chunked) else [value]:
            if isinstance(tensor, Tensor) and is_plain(tensor) and tensor.numel():
                data = as_bytes(tensor.detach().contiguous()).numpy()
                starts = range(0, len(data), max(STRETCH, len(data) // STRETCHES))
                stretches += [name, *(data[start : start + STRETCH] for start in starts)]
    return fingerprint.digest(stretches)
