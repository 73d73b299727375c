"""Whether a score is better when it is higher or lower, judged by the whole words of its name."""

import re

_LOWER = """
    loss losses err error errors nll ce bce xent entropy crossentropy perplexity ppl bpb bpc bpd
    mse rmse mae mape smape mase msle rmsle rmsd l1 l2 absrel residual deviation
    wer cer ter der eer fpr fnr ece brier crps regret cost latency
    fid kid fvd fad lpips kl kld divergence distance chamfer hausdorff hd95 emd epe mpjpe ade fde
"""
_HIGHER = """
    acc accuracy ap map ar iou miou dice f1 auc auroc precision recall bleu rouge psnr ssim reward likelihood
"""
LOWER_IS_BETTER = frozenset(_LOWER.split())
HIGHER_IS_BETTER = frozenset(_HIGHER.split())
_ENDINGS = ("loss", "mse", "mae")  # as in logloss and nrmse
_MERELY_END_SO = ("gloss", "floss")


def is_lower_better(name: str) -> bool:
    """The first part with a known word decides, so `AP/kid` is a precision. Within a part, `dice_loss` is a loss."""
    for part in name.split("/"):
        words = _words(part)
        is_negated = bool(words & {"neg", "negative"})
        if words & LOWER_IS_BETTER or any(word.endswith(_ENDINGS) and word not in _MERELY_END_SO for word in words):
            return "neg" not in words  # scikit-learn's neg_mean_squared_error
        if words & HIGHER_IS_BETTER:
            return is_negated and "likelihood" in words
    return False


def _words(text: str) -> set[str]:
    """`top5Error` has top5, top, error and top5error."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text)
    words = re.findall("[a-z0-9]+", f"{spaced} {text}".lower())
    return {*words, *re.findall("[a-z]+", " ".join(words))}
