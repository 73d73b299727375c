"""Counts the bad samples and steps that a run has left out, against the limit that the user has set."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from trainkit.errors import InputError


class BadSample(NamedTuple):
    position: int
    cause: str


class Skip(TypedDict):
    step: int
    samples: list[int]
    cause: str


class Skips:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.entries: list[Skip] = []
        self.samples: list[int] = []  # the bad ones, each once however many epochs meet it. Other entries are steps

    def has_room_for(self, count: int) -> bool:
        return len(self.entries) + count <= self.limit

    def add_samples(self, step: int, bad: Iterable[BadSample], setting: str) -> list[Skip]:
        """Record and return those that are new, or raise if they exceed the limit, whose name is `setting`."""
        unknown = {position: cause for position, cause in bad if position not in self.samples}
        new = [Skip(step=step, samples=[position], cause=cause) for position, cause in sorted(unknown.items())]
        if new and not self.has_room_for(len(new)):
            lines = [f"  sample {skip['samples'][0]}: {skip['cause']}\n" for skip in new[:8]]
            raise InputError(
                f"{setting}={self.limit} is too low for {len(new)} more bad samples, after {len(self.entries)} skips:\n"
                f"{''.join(lines)}Mend them, or raise {setting}."
            )
        self.entries += new
        self.samples += sorted(unknown)
        return new

    def state_dict(self) -> dict[str, Any]:
        return {"skips": {"entries": list(self.entries), "samples": list(self.samples)}} if self.entries else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state = saved.get("skips", {})
        self.entries = list(state.get("entries", ()))
        self.samples = list(state.get("samples", ()))
