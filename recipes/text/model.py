"""Classifiers that take a list of strings.

Under `train.compile`, only the methods that take tensors are compiled. Code that takes a list would be compiled anew
for each length of it, and code that reads the strings for each batch.
"""

import functools
import itertools
import re
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import trainkit


def _hash(piece: str) -> int:
    return zlib.crc32(piece.encode(errors="replace"))  # Python's own hash differs from process to process


@functools.lru_cache(maxsize=2**16)
def _pieces(word: str) -> tuple[int, ...]:
    marked = f"<{word}>"
    return _hash(marked), *(_hash(marked[start : start + 4]) for start in range(len(marked) - 3))


def ngrams(text: str) -> list[int]:
    """Hashes of the words, of their runs of four letters, and of word pairs."""
    words = re.findall(r"\w+|[^\w\s]", text.casefold())
    return [piece for word in words for piece in _pieces(word)] + [
        _hash(" ".join(pair)) for pair in itertools.pairwise(words)
    ]


@torch.compiler.disable
def _hashed(texts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
    """All texts' hashes end to end, and each text's number of them."""
    hashes = [ngrams(text) for text in texts]
    flat = torch.from_numpy(np.fromiter(itertools.chain(*hashes), np.int64))
    return flat.to(device), torch.tensor([len(row) for row in hashes], device=device)


class HashedBag(nn.Module):
    def __init__(self, classes: int, buckets: int, width: int) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(buckets, width, mode="sum")
        self.classify = nn.Linear(width, classes)
        nn.init.normal_(self.bag.weight, std=0.01)

    @torch.compiler.disable(recursive=False)
    def forward(self, texts: list[str]) -> Tensor:
        return self._logits(*_hashed(texts, self.bag.weight.device))

    def _logits(self, flat: Tensor, sizes: Tensor) -> Tensor:
        summed = self.bag(flat % self.bag.num_embeddings, sizes.cumsum(0) - sizes)
        return self.classify(summed * sizes.clamp(min=1)[:, None].to(summed.dtype).rsqrt())


def pretrained(kind: str, name: str) -> Any:
    """Load with one of transformers' Auto classes. Every rank must call it."""
    try:
        import transformers
    except ImportError:
        raise trainkit.InputError(
            'recipe.encoder needs transformers. In the checkout, run: pip install ".[text]"'
        ) from None
    transformers.logging.disable_progress_bar()
    with trainkit.main_first():
        try:
            return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise trainkit.InputError(f"recipe.encoder: can't load {name}: {str(error).splitlines()[0]}") from None


class Encoder(nn.Module):
    """A Hugging Face encoder, with its tokens averaged. Padding is masked, so a text's result is its own."""

    def __init__(self, classes: int, name: str, max_tokens: int) -> None:
        super().__init__()
        self.tokenizer = pretrained("AutoTokenizer", name)
        self.encoder = pretrained("AutoModel", name).train()
        self.classify = nn.Linear(self.encoder.config.hidden_size, classes)
        self.max_tokens = max_tokens

    @torch.compiler.disable
    def _tokens(self, texts: list[str]) -> dict[str, Tensor]:
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        return dict(tokens.to(self.classify.weight.device))

    @torch.compiler.disable(recursive=False)
    def forward(self, texts: list[str]) -> Tensor:
        return self._logits(self._tokens(texts))

    def _logits(self, tokens: dict[str, Tensor]) -> Tensor:
        mask = tokens["attention_mask"][..., None]
        return self.classify((self.encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
