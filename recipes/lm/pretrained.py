"""Loads a Hugging Face model so that no rank holds it whole.

`from_pretrained` only maps the safetensors files, so its weights take no memory as long as they keep their dtype. They
are set aside, and the model goes to the meta device. trainkit shards it, and then takes one layer's values at a time.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import trainkit

# For a tokenizer that has no chat template of its own. It goes into the export.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token if message.role == 'assistant' else '\n' }}"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
OLDEST = {"transformers": (5, 20), "peft": (0, 21)}  # as in pyproject.toml
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def library(name: str) -> Any:
    package = name.partition(".")[0]
    try:
        version = importlib.import_module(package).__version__
        if tuple(map(int, version.split(".")[:2])) >= OLDEST.get(package, ()):
            return importlib.import_module(name)
        problem = f"a newer {package} than {version}"
    except ImportError:
        problem = package
    raise trainkit.InputError(f'the lm recipe needs {problem}. In the checkout, run: pip install ".[lm]"')


@contextlib.contextmanager
def _loading(name: str) -> Iterator[str]:
    """One rank of each machine downloads. A folder's path is made absolute, since an adapter's files refer to it."""
    library("transformers").logging.disable_progress_bar()
    folder = Path(name).expanduser()
    with trainkit.main_first():
        try:
            yield str(folder.absolute()) if folder.exists() else name
        except Exception as error:  # transformers, the hub's client and safetensors each have kinds of their own
            reason = str(error).strip().partition("\n")[0]
            raise trainkit.InputError(f"recipe.model: can't load {name}: {reason}") from error


def tokenizer(name: str | None) -> Any:
    """Load it with the model's `model_max_length`, and its number of `embedded` tokens. Without a name, it is bytes."""
    transformers = library("transformers")
    if name is None:
        loaded = transformers.ByT5Tokenizer(extra_ids=0, model_max_length=2048)
        loaded.embedded = len(loaded)
    else:
        with _loading(name) as source:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()
            loaded = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            if loaded.eos_token_id is None or not loaded("a", add_special_tokens=False)["input_ids"]:
                raise ValueError("it has no tokenizer, or one without a token for the end of a text.")
        loaded.model_max_length = getattr(config, "max_position_embeddings", None) or loaded.model_max_length
        loaded.embedded = config.vocab_size
    loaded.chat_template = loaded.chat_template or PLAIN_TEMPLATE
    return loaded


def stop_tokens(name: str | None, tokenizer: Any) -> list[int]:
    """Give the special tokens at which the model's `generate` stops, or else the tokenizer's end token."""
    transformers, stops = library("transformers"), None
    if name is not None:
        with _loading(name) as source:
            try:
                stops = transformers.GenerationConfig.from_pretrained(source).eos_token_id
            except OSError:  # it has no such file
                config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
                stops = transformers.GenerationConfig.from_model_config(config).eos_token_id
    special = {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids}
    stops = [each for each in (stops if isinstance(stops, list) else [stops]) if each in special]
    return stops or [tokenizer.eos_token_id]


def model(name: str | None, stops: list[int]) -> Any:
    transformers = library("transformers")
    if name is None:
        config = transformers.LlamaConfig(vocab_size=259, pad_token_id=0, bos_token_id=None, eos_token_id=1, **TINY)
        return transformers.LlamaForCausalLM(config)
    with _loading(name) as source:
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"its files lack {min(report['missing_keys'])}.")
        if getattr(loaded, "is_quantized", False) or not loaded.can_generate():
            raise ValueError("it is quantised, or no causal language model.")
    if getattr(loaded.config.get_text_config(), "attn_logit_softcapping", None):  # torch's kernel can't cap
        loaded.set_attn_implementation("eager")
    if loaded.generation_config.eos_token_id not in (stops, stops[0] if len(stops) == 1 else stops):
        loaded.generation_config.eos_token_id = stops
    if has_routers(loaded):  # the loss asks for them. With this flag, some models can't generate
        loaded.config.get_text_config().output_router_logits = False
    return loaded.train()


def has_routers(model: Any) -> bool:
    """Tell whether it is a mixture of experts with transformers' usual balancing loss."""
    return hasattr(model, "num_experts_per_tok") and hasattr(model.config.get_text_config(), "output_router_logits")


def balancing_weight(model: Any) -> float:
    return getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", 0)) if has_routers(model) else 0


def checkpoint_activations(model: Any) -> None:
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})  # transformers has renamed the method
        model.disable_input_require_grads()  # only reentrant checkpointing needs them


def with_lora(model: Any, rank: int, layers: list[str] | None, on_all: bool) -> Any:
    """Add adapters, but none where a Mamba block reads a layer's weights without calling it, unless `on_all`."""
    peft = library("peft")
    blocks = [name for name, block in model.named_modules() if hasattr(block, "A_log") and hasattr(block, "D")]
    unfit = [f"{block}.{name}" for block in blocks for name in ("out_proj", "dt_proj", "conv1d")]
    for layer in layers or ():
        if not any(f".{name}".endswith(f".{layer}") for name, _ in model.named_modules()):
            linear = {name.rpartition(".")[2] for name, each in model.named_modules() if isinstance(each, nn.Linear)}
            raise trainkit.InputError(
                f"recipe.lora_layers: the model has no {layer}. It has {', '.join(sorted(linear))}."
            )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(layers) if layers else "all-linear",
        exclude_modules=unfit if unfit and not on_all else None,
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise trainkit.InputError(f"recipe.lora_layers: {' '.join(str(error).split()):.400}") from None


def kept_in_float32(model: Any, dtype: torch.dtype | None) -> set[nn.Parameter]:
    """Give the weights that `from_pretrained` leaves in float32 when it loads the others as `dtype`."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]  # noqa: SLF001
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()  # noqa: SLF001
    return {weight for name, weight in model.named_parameters() if any(re.search(each, name) for each in patterns)}


def move_to_meta(model: nn.Module, frozen_dtype: torch.dtype, exact: set[nn.Parameter], keep_values: bool) -> None:
    """Trainable and `exact` weights become float32, and tied ones stay tied. Buffers stay where they are."""
    on_meta: dict[nn.Parameter, nn.Parameter] = {}
    for layer in model.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if parameter not in on_meta:
                dtype = torch.float32 if parameter.requires_grad or parameter in exact else frozen_dtype
                empty = torch.empty_like(parameter, dtype=dtype, device="meta")
                on_meta[parameter] = nn.Parameter(empty, parameter.requires_grad)
                if keep_values:
                    vars(layer).setdefault("values_set_aside", {})[name] = parameter
            setattr(layer, name, on_meta[parameter])


def restore_values(layer: nn.Module) -> None:
    for name, values in vars(layer).pop("values_set_aside", {}).items():
        getattr(layer, name).copy_(values)
