"""Findings, and the summary that is made of them.

All that the summary needs is a ledger with a line of JSON for each entry. Any rank adds to it, in the store. At the
end rank 0 copies it to a file of the process that was started, which may be another, as with `mp.spawn`.
"""

import json
import textwrap
from collections import Counter
from typing import NamedTuple

ERROR, NOTE = "error", "note"


class Finding(NamedTuple):
    key: str  # of its kind. Each is reported once
    level: str
    site: str
    evidence: str
    remedy: str

    def __str__(self) -> str:
        place = f"{self.site.partition(' in ')[0]}  "
        lines = [self.evidence if self.level == ERROR else f"Note: {self.evidence}", self.remedy]
        return place + textwrap.indent("\n".join(lines), " " * len(place)).lstrip()


def counted(count: int, thing: str) -> str:
    return f"{count or 'no'} {thing}{'s' if count > 1 else ''}"


def still_suspected(ledger: str) -> list[Finding]:
    entries = [json.loads(line) for line in ledger.splitlines()]
    settled = {entry if kind == "cleared" else entry[0] for kind, entry in entries if kind in ("cleared", "found")}
    return [Finding(*entry) for kind, entry in entries if kind == "suspected" and entry[0] not in settled]


def line_of(kind: str, entry: object) -> str:
    return json.dumps([kind, entry]) + "\n"


def summary(ledger: str) -> tuple[str, bool]:
    """Give the closing words, and whether the script has passed."""
    entries = [json.loads(line) for line in ledger.splitlines()]
    found = {entry[0]: Finding(*entry) for kind, entry in entries if kind == "found"}
    reached = sum((Counter(counts) for kind, counts in entries if kind == "reached"), Counter())
    is_checked = any(kind == "compared" for kind, _ in entries)

    findings = sorted(found.values(), key=lambda finding: finding.level)
    levels = Counter(finding.level for finding in findings)
    lines = [f"trainkit check: {counted(levels[ERROR], ERROR)} and {counted(levels[NOTE], NOTE)}."]
    lines += [f"  {each.level:5}  {each.site.partition(' in ')[0]}  {each.key}" for each in findings]
    things = ("update", "epoch", "evaluation", "checkpoint")
    lines.append(f"Reached: {', '.join(counted(reached[thing], thing) for thing in things)}.")
    missing = [f"{what} needs {need}" for what, (thing, least, need) in _NEEDS.items() if reached[thing] < least]
    if not is_checked:
        lines.append(
            "Nothing could be checked. That takes two ranks or more, and two updates or an evaluation on each."
        )
    elif missing:
        lines.append(f"Not checked: {'; '.join(missing)}.")
    lines += dict.fromkeys(f"Off: {text}" for kind, text in entries if kind == "off")
    return "\n".join(lines), is_checked and not levels[ERROR]


_NEEDS = {
    "the order of samples": ("epoch", 2, "two epochs of a DataLoader"),
    "what the ranks train on": ("model call", 3, "three calls of a model from uncompiled code"),
}
