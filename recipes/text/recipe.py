"""The `text` recipe."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import trainkit
from trainkit_recipes import Classifier, Reading, Record

from . import data as texts
from .model import Encoder, HashedBag, pretrained

_AT_ONCE = 1024  # texts whose tokens are counted in one call


class Text(Classifier):
    """configs/recipe/text.yaml says what the arguments mean."""

    config_keys: ClassVar = {
        "paths": ("data",),
        "data": ("text_column", "label_column", "header", "encoding"),
        "model": ("buckets", "width", "encoder"),
    }

    def __init__(
        self,
        data: str | None = None,
        text_column: str | int | None = None,
        label_column: str | int | None = None,
        header: bool | None = None,
        buckets: int = 32768,
        width: int = 64,
        encoder: str | None = None,
        encoder_lr: float = 1e-4,
        max_tokens: int = 128,
        encoding: str | None = None,
    ) -> None:
        if min(buckets, width, max_tokens) < 1:
            raise trainkit.InputError("recipe.buckets, recipe.width and recipe.max_tokens must be at least 1.")
        self.data = data
        self.columns = (text_column, label_column, header)
        self.buckets = buckets
        self.width = width
        self.encoder = encoder
        self.encoder_lr = encoder_lr
        self.max_tokens = max_tokens
        self.encoding = encoding
        self._tokenizer: Any = None

    def dataset(self, split: str) -> Any:
        if self.encoder and self._tokenizer is None:  # all ranks load it, and one reads the data
            self._tokenizer = pretrained("AutoTokenizer", self.encoder)
        return super().dataset(split)

    def read(self) -> Reading:
        reading = (
            texts.read(Path(self.data).expanduser(), *self.columns, self.wanted) if self.data else texts.generate()
        )
        if self._tokenizer is not None:
            self._count_cuts(reading)
        return reading

    def _count_cuts(self, reading: Reading) -> None:
        found = [record.data for record in reading.train + (reading.val or [])]
        lengths: list[int] = []
        for start in range(0, len(found), _AT_ONCE):
            lengths += map(len, self._tokenizer(found[start : start + _AT_ONCE], verbose=False)["input_ids"])
        what = f"texts cut off after {self.max_tokens} tokens (recipe.max_tokens), of up to {max(lengths)}"
        reading.dropped[what] += sum(length > self.max_tokens for length in lengths)

    def sample(self, record: Record, split: str) -> dict[str, Any]:
        return {"text": record.data, "label": self.number(record.classes[0])}

    def model(self) -> nn.Module:
        model: Encoder | HashedBag
        if self.encoder:
            model = Encoder(len(self.classes), self.encoder, self.max_tokens)
        else:
            model = HashedBag(len(self.classes), self.buckets, self.width)
        return self.tunable(model, {model.classify: 1})

    def parameters(self, model: Any) -> Any:
        if not self.encoder:
            return model.parameters()
        return [{"params": model.classify.parameters()}, {"params": model.encoder.parameters(), "lr": self.encoder_lr}]

    loss = torch.compiler.disable(Classifier.loss, recursive=False)  # see model.py

    @torch.compiler.disable(recursive=False)
    def logits(self, model: Any, batch: Any) -> Tensor:
        return model(batch["text"])
