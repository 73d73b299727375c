"""Keeps a run's last scores and its best weights, and counts the evaluations since the best for `train.patience`.

Whether a higher or a lower score is better is the metric's mode. `train.monitor` can say so, and otherwise the words of
the score's name decide.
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
    loss losses err error errors nll ce bce xent entropy crossentropy perplexity ppl bpb bpc bpd
    mse rmse mae mape smape mase msle rmsle rmsd l1 l2 absrel residual deviation
    wer cer ter der eer fpr fnr ece brier crps regret cost latency
    fid kid fvd fad lpips kl kld divergence distance chamfer hausdorff hd95 emd epe mpjpe ade fde
"""
_HIGHER = """
    acc accuracy ap map ar iou miou dice f1 auc auroc precision recall bleu rouge psnr ssim reward likelihood
"""
# These count only where no part of the name has one of the words above.
_ALSO_HIGHER = """
    aupr auprc ndcg mrr hits r2 pearson spearman meteor chrf cider mcc kappa fscore fbeta jaccard pq
    sensitivity specificity
"""
LOWER_IS_BETTER = frozenset(_LOWER.split())
HIGHER_IS_BETTER = frozenset(_HIGHER.split())
_ENDINGS = ("loss", "mse", "mae")  # as in logloss and nrmse
_MERELY_END_SO = ("gloss", "floss")


class Monitored(NamedTuple):
    """The score that picks best.pt."""

    name: str
    sign: int  # 1 where higher is better, and else -1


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
        """Every rank must call it. `get_weights` gives those that were evaluated."""
        self.last = scores
        self.step = step
        announced, self.monitor = self.monitor, self._monitor(scores)
        monitor = self.monitor
        if monitor is None:
            return
        if self.best and monitor.name != self.best.name:  # train.monitor has changed
            self.best = None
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
        name, sign = monitored(self.setting, first, self._set_names)
        if self.setting and name not in scores:
            raise InputError(f"train.monitor names {name}, which isn't a score. {suggest(name, scores)}")
        is_told = self.setting and self.setting.startswith(("+", "-"))
        if not is_told and is_lower_better(_without_set(name, self._set_names)) is None:
            plus, minus = (override("train.monitor", mark + printable(name.removeprefix("val/"))) for mark in "+-")
            warn_once(
                f"The name of the score {printable(name)} doesn't say which way is better, so best.pt takes the "
                f"highest. Set {plus} if that is right, or {minus} for the lowest."
            )
        return Monitored(name, sign)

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
        """Also in a job that has made no evaluation itself."""
        return self.monitor or self._monitor(self.last)


def monitored(setting: str | None, first_score: str, set_names: Iterable[str | None] = ()) -> Monitored:
    """As far as `train.monitor` and the score's name tell."""
    name = "val/" + setting.lstrip("+-").removeprefix("val/") if setting else first_score
    if setting and setting.startswith(("+", "-")):
        return Monitored(name, 1 if setting.startswith("+") else -1)
    return Monitored(name, -1 if is_lower_better(_without_set(name, set_names)) else 1)


def _without_set(name: str, set_names: Iterable[str | None]) -> str:
    """A data set's name, such as ade20k in val/ade20k/miou, says nothing about the score."""
    _split, _, rest = name.partition("/")
    stems = (f"{each}/" for each in set_names if each is not None)
    return next((rest.removeprefix(stem) for stem in stems if rest.startswith(stem)), name)


def is_mode_known(setting: str | None) -> bool:
    """Whether `train.monitor` alone says which way is better. In a longer name, a part may be a data set's."""
    if not setting or setting.startswith(("+", "-")):
        return bool(setting)
    return "/" not in setting.removeprefix("val/") and is_lower_better(setting) is not None


def is_lower_better(name: str) -> bool | None:
    """None if no word of the name is known.

    The first part with a known word decides, so `AP/kid` is a precision. Within a part, `dice_loss` is a loss.
    """
    for part in name.split("/"):
        words = _words(part)
        is_negated = bool(words & {"neg", "negative"})
        if words & LOWER_IS_BETTER or any(word.endswith(_ENDINGS) and word not in _MERELY_END_SO for word in words):
            return "neg" not in words  # scikit-learn's neg_mean_squared_error
        if words & HIGHER_IS_BETTER:
            return is_negated and "likelihood" in words
    return False if _words(name).intersection(_ALSO_HIGHER.split()) else None


def _words(text: str) -> set[str]:
    """`top5Error` has top5, top, error and top5error."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text)
    words = re.findall("[a-z0-9]+", f"{spaced} {text}".lower())
    return {*words, *re.findall("[a-z]+", " ".join(words))}
