"""Describes a collective call, so that ranks can check that they are all in the same one.

A `Call` has a name that must be equal on all ranks, the user's line, and the remedy to offer if the ranks differ.
`mismatch_report` turns differing calls into the table that the user reads.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from trainkit.comm.callsite import user_line
from trainkit.errors import at_step, rank_table

SAME_ORDER = "Every rank must make the same collective calls in the same order."
SAME_LAYERS = (
    "Every rank must call the same layers in the same order. Call the layer with an empty batch instead of skipping it."
)
SAME_BATCHNORMS = f"{SAME_LAYERS} Or, in a recipe, set train.sync_bn=skippable."
SAME_BLOCKS = (
    f"{SAME_LAYERS} Give transformers' generate() the argument synced_gpus=True, and let a loop of your own go on "
    "until all ranks have finished."
)
SAME_LINE = (
    "Every rank must call the same reductions in the same order. "
    'If these lines are meant to meet, give both the same name="...".'
)
ALONE = (
    "Recipe.score runs on rank 0 alone, with all ranks' predictions, so it must call no collective. A torchmetrics "
    "Metric does, unless it is made with sync_on_compute=False."
)
ONE_THREAD = "Call collectives from one thread: those of two could pair up either way round."
REACH_LOSS = (
    "A result that carries gradients must reach the loss on every rank, and every rank must call backward(). "
    "Where a rank has no use for it, add 0 * result.sum() to the loss."
)


class Call(NamedTuple):
    """The signature of one collective."""

    what: str  # shown in reports, and equal on all ranks
    site: str = ""  # the user's line, shown in reports
    identity: str = ""  # not shown, and equal on all ranks too
    remedy: str = SAME_ORDER
    # These part layers of one name in two models. The numbers are compared only where all ranks have built equally
    # many layers, since one rank may own a model more.
    layer_number: int = 0
    layers_built: int = 0

    def backward(self, number: int) -> "Call":
        """Give the signature of the backward pass of this call, which was the job's collective number `number`."""
        return Call(f"backward of {self.what}", self.site, f"{self.identity} {number}", REACH_LOSS)

    @property
    def is_backward(self) -> bool:
        return self.what.startswith("backward of ")

    @property
    def label(self) -> str:
        """How a message about this call begins."""
        return f"{self.what} ({self.site})" if self.site else self.what

    def __str__(self) -> str:
        return f"{self.what}   {self.site}".rstrip()


def reduction(what: str, name: str | None, site: str) -> Call:
    """Describe a reduction by its name or else its line, since two that are swapped would add up silently."""
    site = site or user_line()
    if name is not None:
        return Call(f'{what} "{name}"', site)
    line = site.rpartition(" in ")[0]  # torch.compile renames functions, on some ranks only
    return Call(what, site, line, SAME_LINE)


def mismatch_report(calls: Mapping[int, Call], step: int | None, group_label: str = "") -> str:
    names = {rank: call.what for rank, call in calls.items()}
    are_namesakes = len(set(names.values())) == 1 and len({call.layer_number for call in calls.values()}) > 1
    if are_namesakes:
        names = {rank: f"{call.what} (layer #{call.layer_number})" for rank, call in calls.items()}
    width = max(map(len, names.values()))
    table = rank_table({rank: f"{names[rank]:<{width}}  {call.site}" for rank, call in calls.items()})
    return f"the ranks are in different collectives{group_label}{at_step(step)}.\n{table}\n{_remedy(calls.values())}"


def _remedy(calls: Collection[Call]) -> str:
    """Give the most telling of the calls' remedies."""
    remedies = {call.remedy for call in calls}
    for remedy in (ALONE, REACH_LOSS, SAME_BLOCKS, SAME_BATCHNORMS):
        if remedy in remedies:
            return remedy
    if remedies == {SAME_LINE}:
        return SAME_LINE
    return SAME_ORDER
