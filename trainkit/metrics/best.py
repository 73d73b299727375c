"""Keeps a run's last scores and its best weights, and counts the evaluations since the best for `train.patience`.

The sign of `train.monitor` says whether a higher or a lower score is better. Without one, only a plain name does: a
known measure, with nothing around it but numbers and neutral words. Any other name picks no best weights.
"""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from trainkit.comm.notices import warn_once
from trainkit.errors import InputError, override, printable, suggest
from trainkit.tree import Tree

log = logging.getLogger("trainkit")
NEVER = -1
_LOWER = """
    loss losses err error errors nll negloglikelihood negativeloglikelihood ce bce xent crossentropy perplexity ppl
    bpb bpc bpd mse rmse nrmse mae mape smape mase msle rmsle rmsd l1 l2 absrel wer cer ter der eer fpr fnr ece brier
    crps regret cost latency fid fid50k kid fvd fad lpips kl kld divergence distance chamfer hausdorff emd epe mpjpe
"""
_HIGHER = """
    acc accuracy ap map ar iou miou dice jaccard pq f1 fscore fbeta auc auroc aupr auprc precision recall sensitivity
    specificity mcc kappa r2 pearson spearman ndcg mrr hits exactmatch bleu rouge rougel meteor chrf cider psnr ssim
    reward likelihood
"""
_NEUTRAL = """
    train val valid validation eval test mean avg average median total overall macro micro weighted balanced binary
    top at score rate root squared absolute abs relative log roc pr class pixel token word char box bbox mask
"""


class Monitored(NamedTuple):
    """The score that picks best.pt."""

    name: str
    sign: int  # 1 where higher is better, -1 where lower is, and 0 where nothing says

    def ask_for_the_sign(self) -> str:
        name = printable(self.name.partition("/")[2] or self.name)
        plus, minus = (override("train.monitor", mark + name) for mark in "+-")
        return (
            f"The name {printable(self.name)} doesn't say which way is better: set {plus} if higher is, "
            f"or {minus} if lower is."
        )

    def require_a_sign(self, follower: str) -> None:
        if not self.sign:
            raise InputError(f"{follower} must know which score is the better. {self.ask_for_the_sign()}")


class Best(NamedTuple):
    name: str
    score: float
    step: int
    model: Tree  # the weights: on rank 0, or in a sharded run each rank's part


class Scores:
    def __init__(self, setting: str | None, patience: int | None, set_names: Iterable[str | None]) -> None:
        self.setting = setting  # train.monitor
        self.patience = patience
        self.last: dict[str, float] = {}
        self.step = NEVER  # of the last evaluation
        self.best: Best | None = None
        self.stale = 0  # evaluations since the best
        self.monitor: Monitored | None = None
        self._set_names = list(set_names)

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def enter(self, scores: dict[str, float], step: int, get_weights: Callable[[], Tree]) -> None:
        """Record an evaluation on every rank. If it is the best, keep the evaluated weights from `get_weights`."""
        self.last = scores
        self.step = step
        announced, self.monitor = self.monitor, self._monitor(scores)
        monitor = self.monitor
        if monitor is None:
            return
        if self.best and monitor.name != self.best.name:  # train.monitor has changed
            self.best = None
        if not monitor.sign:
            if monitor != announced:
                outcome = f"best.pt stays the model of step {self.best.step}" if self.best else "No best.pt is picked"
                warn_once(f"{outcome}. {monitor.ask_for_the_sign()}")
            return
        if monitor != announced:
            word, other = ("highest", "-") if monitor.sign > 0 else ("lowest", "+")
            turned = override("train.monitor", other + monitor.name.removeprefix("val/"))
            line = f"best.pt is the model with the {word} {monitor.name}; {turned} turns that round."
            log.info(printable(line))
        to_beat = monitor.sign * self.best.score if self.best else -math.inf
        self.stale += 1
        if monitor.name not in scores:
            warn_once(
                f"An evaluation gave no {printable(monitor.name)}, which picks best.pt. train.monitor can name another."
            )
        elif monitor.sign * scores[monitor.name] > to_beat:
            self.best = Best(monitor.name, scores[monitor.name], step, get_weights())
            self.stale = 0

    def _monitor(self, scores: dict[str, float]) -> Monitored | None:
        if not scores:
            return None
        first = self.best.name if self.best else next(iter(scores))  # a later evaluation may have another order
        monitor = monitored(self.setting, first, self._set_names)
        if self.setting and monitor.name not in scores:
            raise InputError(
                f"train.monitor names {monitor.name}, which isn't a score. {suggest(monitor.name, scores)}"
            )
        return monitor

    def state_dict(self) -> dict[str, Any]:
        best = self.best._asdict() if self.best else None
        return {"scores": self.last, "evaluated": self.step, "best": best, "stale": self.stale}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.last = saved["scores"]
        self.step = saved["evaluated"]
        self.best = Best(**saved["best"]) if saved["best"] else None
        self.stale = saved["stale"]

    @property
    def followed(self) -> Monitored | None:
        """The score that picks best.pt, also in a job that has made no evaluation itself."""
        return self.monitor or self._monitor(self.last)

    @property
    def expected(self) -> Monitored | None:
        """Give the score that is followed, or before any evaluation the one that `train.monitor` names."""
        return self.followed or (monitored(self.setting, "", self._set_names) if self.setting else None)


def monitored(setting: str | None, first_score: str, set_names: Iterable[str | None] = ()) -> Monitored:
    """Give the score to follow and its sign, as far as `train.monitor` and the score's name tell."""
    name = "val/" + setting.lstrip("+-").removeprefix("val/") if setting else first_score
    if setting and setting.startswith(("+", "-")):
        return Monitored(name, 1 if setting.startswith("+") else -1)
    return Monitored(name, sign_of(_without_set(name, set_names)))


def _without_set(name: str, set_names: Iterable[str | None]) -> str:
    """Drop the split and the data set's name, such as ade20k in val/ade20k/miou, which say nothing about a score."""
    _split, _, rest = name.partition("/")
    stems = (f"{each}/" for each in set_names if each is not None)
    return next((rest.removeprefix(stem) for stem in stems if rest.startswith(stem)), name)


def sign_of(name: str) -> int:
    """Give the sign of a plain name, and else 0. Of `AP/kid`, the first part that is plain decides."""
    around = rf"(?:{'|'.join(_NEUTRAL.split())}|\d)*"
    for part in name.split("/"):
        if re.fullmatch(r"(?!neg|minus|1-)[a-zA-Z0-9]+([_ -](loss|error)|Loss|Error)", part):  # such as dice_loss
            return -1
        letters = re.sub(r"[\s_@.:-]", "", part.lower())
        for sign, measures in ((-1, _LOWER), (1, _HIGHER)):
            if re.fullmatch(f"(?!1){around}({'|'.join(measures.split())}){around}", letters):
                return sign
    return 0
