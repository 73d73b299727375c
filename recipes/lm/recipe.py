"""The `lm` recipe."""

import math
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import trainkit
from trainkit_recipes import Labelled, Reading, Record

from . import data as texts
from . import pretrained
from .tokens import IGNORED, tokenize

SAMPLES = 3  # that are generated after each evaluation
NEW_TOKENS = 32  # in each, at most
_HALVES = {"bf16": torch.bfloat16, "bf16-true": torch.bfloat16, "fp16": torch.float16}


class LanguageModel(Labelled):
    """configs/recipe/lm.yaml says what the arguments mean."""

    config_keys: ClassVar = {"paths": ("data",), "data": ("prompt_column", "answer_column", "encoding")}

    has_classes = False
    validation_share = 0.05

    def __init__(
        self,
        model: str | None = None,
        data: str | None = None,
        lora: int | None = None,
        max_tokens: int = 1024,
        checkpointing: bool = True,
        prompt_column: str | int | None = None,
        answer_column: str | int | None = None,
        encoding: str | None = None,
    ) -> None:
        if max_tokens < 2 or (lora is not None and lora < 1):
            raise trainkit.InputError("recipe.max_tokens must be at least 2, and recipe.lora at least 1 or null.")
        self.name = model
        self.data = data
        self.lora = lora
        self.max_tokens = max_tokens
        self.checkpointing = checkpointing
        self.columns = (prompt_column, answer_column)
        self.encoding = encoding

    @cached_property
    def tokenizer(self) -> Any:
        return pretrained.tokenizer(self.name)

    def dataset(self, split: str) -> Any:
        self.limit = min(self.max_tokens, self.tokenizer.model_max_length)  # all ranks load it, and one reads the data
        return super().dataset(split)

    def read(self) -> Reading:
        reading = (
            texts.read(Path(self.data).expanduser(), *self.columns, self.wanted) if self.data else texts.generate()
        )
        return tokenize(reading, self.tokenizer, self.limit)

    def sample(self, record: Record, split: str) -> Tensor:
        """Two rows: the tokens, and their labels."""
        return torch.from_numpy(record.data).long()

    def collate(self, samples: list[Tensor]) -> dict[str, Tensor]:
        return {
            "tokens": pad_sequence([tokens for tokens, _ in samples], batch_first=True),
            "mask": pad_sequence([torch.ones_like(tokens) for tokens, _ in samples], batch_first=True),
            "labels": pad_sequence([labels for _, labels in samples], batch_first=True, padding_value=IGNORED),
        }

    def model(self) -> nn.Module:
        model = pretrained.model(self.name)
        if self.checkpointing:
            pretrained.checkpoint_activations(model)
        if self.lora:
            model = pretrained.with_lora(model, self.lora)
        pretrained.move_to_meta(model, _HALVES.get(self.run_precision, torch.float32), keep_values=not self.saved)
        return model

    def init_weights(self, module: nn.Module) -> None:
        pretrained.restore_values(module)

    def parameters(self, model: Any) -> Any:
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"name": "matrices", "params": [each for each in trainable if each.dim() > 1]},
            {"name": "norms", "params": [each for each in trainable if each.dim() <= 1], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def predict(self, model: Any, batch: Any) -> dict[str, Tensor]:
        """Each sample's summed loss, and the number of tokens that it is over."""
        logits = model(input_ids=batch["tokens"], attention_mask=batch["mask"], use_cache=False).logits
        following = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        losses = nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
        return {"loss": losses.view_as(following).sum(1), "tokens": (following != IGNORED).sum(1)}

    def loss(self, model: Any, batch: Any) -> trainkit.Mean:
        sums = self.predict(model, batch)
        return trainkit.Mean(sums["loss"].sum(), sums["tokens"].sum())

    def score(self, predictions: Any) -> dict[str, float]:
        loss = float(predictions["loss"].double().sum() / predictions["tokens"].sum())
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def after_eval(self, model: Any, scores: dict[str, float]) -> None:
        """Every rank generates, since each holds only its shards under FSDP."""
        world, new_tokens = trainkit.init(), min(NEW_TOKENS, self.limit // 2)
        split = "train" if self.run_split == "train" and self.run_mode != "train" else self.wanted
        count = min(SAMPLES, len(self.cost(split)))
        prompts = [_prompt(self.sample(self.record(split, k), split))[new_tokens - self.limit :] for k in range(count)]
        tokens = pad_sequence(prompts, batch_first=True, padding_value=IGNORED, padding_side="left").to(world.device)
        generated = model.generate(
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens != IGNORED).long(),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=pretrained.end_tokens(model, self.tokenizer),
            pad_token_id=self.tokenizer.eos_token_id,
            synced_gpus=world.size > 1,
        )
        for number, (prompt, row) in enumerate(zip(prompts, generated)):
            answer = self.tokenizer.decode(row[tokens.shape[1] :], skip_special_tokens=True)
            text = f"{self.tokenizer.decode(prompt)}\n>>> {answer}".replace("\r", "\n")
            as_code = textwrap.indent(text, "    ", lambda _: True)  # TensorBoard would read it as Markdown
            self.writer.add_text(f"samples/{number}", as_code, self.global_step)

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, **{"save_embedding_layers": False} if self.lora else {})
        self.tokenizer.save_pretrained(folder)


def _prompt(sample: Tensor) -> Tensor:
    """A chat up to its first answer, or the first half of a text."""
    tokens, labels = sample
    first_label = int((labels != IGNORED).int().argmax())
    return tokens[: first_label or (len(tokens) + 1) // 2]
