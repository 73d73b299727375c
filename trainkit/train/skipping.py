"""`train.skip`: leaving out bad samples and steps, up to a number, and keeping skipped.jsonl."""

import json
import logging
from pathlib import Path

from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values, on_main
from trainkit.comm.group import Group
from trainkit.data.fetch import Minibatch
from trainkit.data.skips import BadSample, Skip, Skips
from trainkit.errors import InputError

log = logging.getLogger("trainkit")


class Skipping:
    """Every rank must call it alike. A method that returns words has found no room, and these are the stop's."""

    def __init__(self, group: Group, out: Path, limit: int) -> None:
        self.group = group
        self.path = out / "skipped.jsonl"
        self.skips = Skips(limit)

    def leave_out_samples(self, step: int, bad: list[BadSample]) -> str:
        new = self.skips.new_samples(step, bad) if bad else []
        if not new:
            return ""
        if not self.skips.has_room_for(len(new)):
            return self.skips.too_many(new, "train.skip")
        self.skips.add_samples(new)
        for skip in new:
            log.warning(f"Step {step} leaves out sample {skip['samples'][0]}. {skip['cause']}")
        self.write()
        return ""

    def leave_out_step(self, step: int, minibatches: list[Minibatch], problem: str, remedy: str) -> str:
        if not self.skips.has_room_for(1):
            limit = self.skips.limit
            setting = f"train.skip={limit} is used up; a higher one" if limit else "train.skip=N"
            return f"{problem}\nAll ranks stopped before the update. {remedy} {setting} would pass over such a step."
        own = [position for minibatch in minibatches for position in minibatch.index]
        shares = exchange_values(self.group, Call("leaving out a step"), own)
        samples = sorted(position for share in shares for position in share)
        cause = " ".join(problem.split())
        self.skips.entries.append(Skip(step=step, samples=samples, cause=cause))
        log.warning(f"Step {step} is left out: {cause}")
        self.write()
        return ""

    def write(self) -> None:
        """Whole, so that a resume also takes back what came after its checkpoint."""
        on_main(self.group, "writing skipped.jsonl", self._write)

    def _write(self) -> None:
        lines = [json.dumps(entry, ensure_ascii=False) + "\n" for entry in self.skips.entries]
        try:
            if lines:
                self.path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
            else:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"can't write {self.path}: {error.strerror}. Make room and run again.") from None

    def summary(self) -> str:
        if not self.skips.entries:
            return ""
        samples = len(self.skips.samples)
        return f"Left out: {samples} samples and {len(self.skips.entries) - samples} steps, listed in {self.path}."
