"""Counts the bad samples and steps that a run has left out, against the limit that the user has set."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict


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
        self.samples: list[int] = []  # the bad ones. The other entries are steps

    def new_samples(self, step: int, bad: Iterable[BadSample]) -> list[Skip]:
        """A sample that is bad in every epoch counts once."""
        unknown = {position: cause for position, cause in bad if position not in self.samples}
        return [Skip(step=step, samples=[position], cause=cause) for position, cause in sorted(unknown.items())]

    def has_room_for(self, count: int) -> bool:
        return len(self.entries) + count <= self.limit

    def add_samples(self, skips: list[Skip]) -> None:
        self.entries += skips
        self.samples += [position for skip in skips for position in skip["samples"]]

    def too_many(self, skips: list[Skip], setting: str) -> str:
        """The message for samples that there is no room for."""
        lines = [f"  sample {skip['samples'][0]}: {skip['cause']}\n" for skip in skips[:8]]
        return (
            f"{setting}={self.limit} is too low for {len(skips)} more bad samples, after {len(self.entries)} skips:\n"
            f"{''.join(lines)}Mend them, or raise {setting}."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"skips": {"entries": list(self.entries), "samples": list(self.samples)}} if self.entries else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state = saved.get("skips", {})
        self.entries = list(state.get("entries", ()))
        self.samples = list(state.get("samples", ()))
