"""The `lm` recipe."""

import datetime
import logging
import math
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import trainkit
from trainkit_recipes import Labelled, Reading, Record

from . import data as texts
from . import first_samples, forward, pretrained
from .columns import Columns, fold
from .recomputation import Recomputation
from .template import Template
from .tokens import DEFAULT_LIMIT, IGNORED, Tokens

log = logging.getLogger("trainkit")
SAMPLES = 3  # that are generated after each evaluation
NEW_TOKENS = 32  # in each, at most
_HALVES = {"bf16": torch.bfloat16, "bf16-true": torch.bfloat16, "fp16": torch.float16}


class LanguageModel(Labelled):
    """configs/recipe/lm.yaml says what the arguments mean."""

    config_keys: ClassVar = {
        "data": ("prompt_column", "answer_column", "encoding"),
        "output": ("merge", "checkpointing"),
    }

    has_classes = False
    validation_share = 0.05
    day: str | None = None  # on which the run began, for a template that writes the date
    keeps_first_samples = False
    adapts_all = False  # as the weights of a migrated run do, also in Mamba's blocks
    shortcuts: forward.Shortcuts | None = None
    recomputation: Recomputation | None = None

    def __init__(
        self,
        model: str | None = None,
        data: str | None = None,
        lora: int | None = None,
        max_tokens: int | None = None,
        checkpointing: bool | Literal["auto"] = "auto",
        prompt_column: str | int | None = None,
        answer_column: str | int | None = None,
        encoding: str | None = None,
        lora_layers: list[str] | str | None = None,
        merge: bool = False,
        balancing: float | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        for key, value, least in (("max_tokens", max_tokens, 2), ("lora", lora, 1), ("balancing", balancing, 0)):
            if value is not None and value < least:
                raise trainkit.InputError(f"recipe.{key} must be at least {least}, or null.")
        if lora_layers is not None and not (lora and lora_layers):
            raise trainkit.InputError("recipe.lora_layers needs a layer's name, and a rank as recipe.lora.")
        self.name = model
        self.data = data
        self.lora = lora
        self.lora_layers = [lora_layers] if isinstance(lora_layers, str) else lora_layers
        self.merge = merge
        self.max_tokens = max_tokens
        self.checkpointing = checkpointing
        self.balancing = balancing
        self.template_options = dict(chat_template_kwargs or {})
        self.columns = Columns(*(None if each is None else fold(each) for each in (prompt_column, answer_column)))
        self.encoding = encoding

    # ---- The data ----

    @cached_property
    def tokenizer(self) -> Any:
        return pretrained.tokenizer(self.name)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens at which the export stops. An adapter is opened with the generation config of its base."""
        stops = pretrained.stop_tokens(self.name, self.tokenizer)
        if self.lora:
            return stops
        stops = list(dict.fromkeys([self.tokenizer.eos_token_id, *stops]))
        return stops + Template(self.tokenizer, stops, self.template_options).further_stop()

    def dataset(self, split: str) -> Any:
        _ = self.stops  # all ranks load the tokenizer, and one reads the data
        self.day = self.day or trainkit.broadcast(datetime.date.today().isoformat())
        return super().dataset(split)

    def tokens(self) -> Tokens:
        return Tokens(Template(self.tokenizer, self.stops, self.template_options, self.day), self.max_tokens)

    def read(self) -> Reading:
        if self.keeps_first_samples:
            return self.read_as_at_first()
        reading = texts.read(Path(self.data).expanduser(), self.columns, self.wanted) if self.data else texts.generate()
        return self.tokens().tokenize(reading)

    def read_as_at_first(self) -> Reading:
        root = Path(self.data).expanduser() if self.data else None
        return first_samples.read(root, self.columns, self.wanted, self.tokens())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"day": self.day, "adapts_all": self.adapts_all}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.day, self.adapts_all = state.get("day"), state.get("adapts_all", True)
        self.keeps_first_samples = bool(state.get("source") and self.global_step)
        if self.keeps_first_samples or (state.get("source") and self.run_mode != "train"):
            self.max_tokens = self.max_tokens or DEFAULT_LIMIT

    def sample(self, record: Record, split: str) -> list[Tensor]:
        """Give two rows, the tokens and their labels. A sample of a migrated run may have several such."""
        arrays = record.data if isinstance(record.data, list) else [record.data]
        return [torch.from_numpy(each).long() for each in arrays]

    def collate(self, samples: list[list[Tensor]]) -> dict[str, Any]:
        owners = torch.tensor([number for number, sample in enumerate(samples) for _ in sample])
        batch = forward.collate([each for sample in samples for each in sample])
        return batch | {"owns": torch.arange(len(samples))[:, None] == owners}

    # ---- The model ----

    def model(self) -> nn.Module:
        self.shortcuts = self.recomputation = None
        model = pretrained.model(self.name, self.stops)
        if self.balancing and not pretrained.has_routers(model):
            raise trainkit.InputError("recipe.balancing needs a mixture of experts that has a balancing loss.")
        half = _HALVES.get(self.run_precision)
        exact = pretrained.kept_in_float32(model, half)
        if self.lora:
            model = pretrained.with_lora(model, self.lora, self.lora_layers, self.adapts_all)
        if self.checkpointing:
            pretrained.checkpoint_activations(forward.causal_model(model))
        pretrained.move_to_meta(model, half or torch.float32, exact, keep_values=not self.saved)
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

    @torch.compiler.disable
    def find_shortcuts(self, model: Any, device: torch.device) -> forward.Shortcuts:
        if self.run_mode == "extract":  # the layers' outputs must have a row for each sample, and all its tokens
            return forward.Shortcuts()
        if self.shortcuts is None:
            self.shortcuts = forward.find_shortcuts(model, device)
            if not self.shortcuts.packs and self.run_mode != "verify":
                log.info("This model can't keep the samples of a packed batch apart, so the batches are padded.")
        return self.shortcuts

    def token_losses(self, model: Any, batch: Any, with_routers: bool = False) -> tuple[Tensor, list[Tensor]]:
        shortcuts = self.find_shortcuts(model, batch["tokens"].device)
        if torch.compiler.is_compiling():  # each way to pack a batch or to recompute it would need a graph of its own
            return forward.token_losses(model, batch, shortcuts._replace(packs=False), with_routers)
        if self.checkpointing != "auto" or not torch.is_grad_enabled():
            return forward.token_losses(model, batch, shortcuts, with_routers)
        self.recomputation = self.recomputation or Recomputation(model)
        count = forward.positions_in(batch, shortcuts.packs and forward.is_worth_packing(batch))
        with self.recomputation.planned(count, batch["tokens"].shape[1]):
            return forward.token_losses(model, batch, shortcuts, with_routers)

    def loss(self, model: Any, batch: Any) -> Any:
        weight = pretrained.balancing_weight(forward.causal_model(model)) if self.balancing is None else self.balancing
        losses, routers = self.token_losses(model, batch, with_routers=weight > 0)
        mean = trainkit.Mean(losses.sum(), len(losses))
        if not routers:
            return mean
        balancing = forward.balancing_loss(model, routers)
        return {"tokens": mean, "balancing": trainkit.Mean(weight * balancing.total, balancing.count)}

    def predict(self, model: Any, batch: Any) -> dict[str, Tensor]:
        """Give each sample's summed loss, and the number of tokens that it is over."""
        losses, _ = self.token_losses(model, batch)

        def by_sample(values: Tensor) -> Tensor:
            padded = values.new_zeros(batch["tokens"].numel()).index_copy(0, batch["places"], values)
            return torch.where(batch["owns"], padded.view_as(batch["tokens"]).sum(1), 0).sum(1)

        return {"loss": by_sample(losses), "tokens": by_sample(torch.ones_like(batch["places"]))}

    def score(self, predictions: Any) -> dict[str, float]:
        loss = float(predictions["loss"].double().sum() / predictions["tokens"].sum())
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def after_eval(self, model: Any, scores: dict[str, float]) -> None:
        try:
            self.write_samples(model)
        except trainkit.RankMismatch:
            raise
        except Exception as error:  # they are only to look at, and each model has its own code to generate
            log.warning(f"No samples could be generated. {type(error).__name__}: {error}")

    def write_samples(self, model: Any) -> None:
        """Continue a few prompts. Every rank generates, since each holds only its shards under FSDP."""
        limit = min(self.max_tokens or DEFAULT_LIMIT, self.tokenizer.model_max_length)
        world, new_tokens = trainkit.init(), min(NEW_TOKENS, limit // 2)
        split = "train" if self.run_split == "train" and self.run_mode != "train" else self.wanted
        count = min(SAMPLES, len(self.cost(split)))
        prompts = [_prompt(self.sample(self.record(split, k), split)[0])[new_tokens - limit :] for k in range(count)]
        tokens = pad_sequence(prompts, batch_first=True, padding_value=IGNORED, padding_side="left").to(world.device)
        generated = model.generate(
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens != IGNORED).long(),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=self.stops,
            pad_token_id=self.tokenizer.eos_token_id,
            synced_gpus=world.size > 1,
        )
        for number, (prompt, row) in enumerate(zip(prompts, generated)):
            answer = self.tokenizer.decode(row[tokens.shape[1] :], skip_special_tokens=True)
            text = f"{self.tokenizer.decode(prompt)}\n>>> {answer}".replace("\r", "\n")
            as_code = textwrap.indent(text, "    ", lambda _: True)  # TensorBoard would read it as Markdown
            self.writer.add_text(f"samples/{number}", as_code, self.global_step)

    def export(self, model: Any, folder: Path) -> None:
        if self.lora and not self.merge:
            model.save_pretrained(folder, save_embedding_layers=False)
        else:
            (model.merge_and_unload() if self.lora else model).save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def _prompt(sample: Tensor) -> Tensor:
    """Give a chat up to its first answer, or the first half of a text, whose labels begin by its third token."""
    tokens, labels = sample
    first_label = int((labels != IGNORED).int().argmax())
    return tokens[: first_label if first_label > 2 else (len(tokens) + 1) // 2]
