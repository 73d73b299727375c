"""`RunState`: the table of the named parts that make up a checkpoint, which drives both saving and loading."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trainkit.checkpoint.listing import State


class Part(NamedTuple):
    save: Callable[[], Mapping[str, Any]]  # gives one or more of the checkpoint's keys
    load: Callable[[State], object] = lambda saved: None  # takes the whole checkpoint

    @staticmethod
    def of(stateful: Any) -> "Part":
        """Take an object whose `state_dict` has keys of the checkpoint."""
        return Part(stateful.state_dict, stateful.load_state_dict)

    @staticmethod
    def under(key: str, stateful: Any) -> "Part":
        """Take an object whose whole `state_dict` goes under one key."""
        return Part(lambda: {key: stateful.state_dict()}, lambda saved: stateful.load_state_dict(saved[key]))


class RunState:
    def __init__(self, saved: State | None) -> None:
        """Begin an empty table. `saved` is the checkpoint that the run resumes from, if any."""
        self.saved = saved
        self.parts: dict[str, Part] = {}

    def add(self, name: str, part: Part) -> None:
        """Put a part into every checkpoint from here on. A run that resumes restores it now."""
        self.parts[name] = part
        if self.saved is not None:
            part.load(self.saved)

    def state_dict(self) -> State:
        return {key: value for part in self.parts.values() for key, value in part.save().items()}
