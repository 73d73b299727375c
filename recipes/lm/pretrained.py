"""Loads a Hugging Face model so that no rank holds it whole.

`from_pretrained` only maps the safetensors files, so its weights take no memory as long as they keep their dtype. They
are set aside, and the model goes to the meta device. trainkit shards it, and then takes one layer's values at a time.
"""

import contextlib
import importlib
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
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise trainkit.InputError(f'the lm recipe needs {name}. In the checkout, run: pip install ".[lm]"') from None


@contextlib.contextmanager
def _loading(name: str) -> Iterator[str]:
    """One rank of each machine downloads. A folder's path is made absolute, since an adapter's files refer to it."""
    _library("transformers").logging.disable_progress_bar()
    folder = Path(name).expanduser()
    with trainkit.main_first():
        try:
            yield str(folder.absolute()) if folder.exists() else name
        except Exception as error:  # transformers, the hub's client and safetensors each have kinds of their own
            reason = str(error).strip().partition("\n")[0]
            raise trainkit.InputError(f"recipe.model: can't load {name}: {reason}") from error


def tokenizer(name: str | None) -> Any:
    """Its `model_max_length` is the model's. Without a name, its tokens are bytes."""
    transformers = _library("transformers")
    if name is None:
        loaded = transformers.ByT5Tokenizer(extra_ids=0, model_max_length=2048)
    else:
        with _loading(name) as source:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config()
            loaded = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            if loaded.eos_token_id is None or not loaded("a", add_special_tokens=False)["input_ids"]:
                raise ValueError("it has no tokenizer, or one without a token for the end of a text.")
        loaded.model_max_length = getattr(config, "max_position_embeddings", None) or loaded.model_max_length
    loaded.chat_template = loaded.chat_template or PLAIN_TEMPLATE
    return loaded


def model(name: str | None) -> Any:
    transformers = _library("transformers")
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
    return loaded.train()


def checkpoint_activations(model: Any) -> None:
    """transformers has renamed the method."""
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})


def with_lora(model: Any, rank: int) -> Any:
    peft = _library("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def move_to_meta(model: nn.Module, frozen_dtype: torch.dtype, keep_values: bool) -> None:
    """Trainable weights become float32, and tied ones stay tied. Buffers are small, and stay where they are."""
    on_meta: dict[nn.Parameter, nn.Parameter] = {}
    for layer in model.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if parameter not in on_meta:
                dtype = torch.float32 if parameter.requires_grad else frozen_dtype
                empty = torch.empty_like(parameter, dtype=dtype, device="meta")
                on_meta[parameter] = nn.Parameter(empty, parameter.requires_grad)
                if keep_values:
                    vars(layer).setdefault("values_set_aside", {})[name] = parameter
            setattr(layer, name, on_meta[parameter])


def restore_values(layer: nn.Module) -> None:
    for name, values in vars(layer).pop("values_set_aside", {}).items():
        getattr(layer, name).copy_(values)


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """A chat model often ends its turns with another token than its texts."""
    of_model = model.generation_config.eos_token_id or []
    return [tokenizer.eos_token_id, *(of_model if isinstance(of_model, list) else [of_model])]
