"""Gives the loss of each labelled token, with no more work than that needs.

The model's decoder runs once, on a packed row if it can. The rest of the model's `forward` then runs on the labelled
positions alone, in chunks. That is its head, with whatever scaling or capping follows. `Shortcuts` says which of the
two a model allows.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import trainkit

from . import packing
from .tokens import IGNORED

LEAST_CHUNK = 2**22  # logits


class Shortcuts(NamedTuple):
    packs: bool = False
    skips_logits: bool = False


def collate(samples: list[Tensor]) -> dict[str, Any]:
    """Pad the samples, and list the places whose next token has a label, counted through the padded batch."""
    labels = pad_sequence([labels for _, labels in samples], batch_first=True, padding_value=IGNORED)
    following = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
    places = (following != IGNORED).nonzero()[:, 0]
    mask = pad_sequence([torch.ones_like(tokens) for tokens, _ in samples], batch_first=True)
    return {
        "tokens": pad_sequence([tokens for tokens, _ in samples], batch_first=True),
        "mask": mask,
        "unpadded": mask.flatten().nonzero()[:, 0],
        "places": places,
        "targets": following[places],
        "layout": packing.layout_of([tokens for tokens, _ in samples]),
    }


def causal_model(model: Any) -> Any:
    """Give transformers' model, which has any adapters inside it."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def is_worth_packing(batch: dict[str, Any]) -> bool:
    return len(batch["layout"]["real"]) < 0.95 * batch["tokens"].numel()


def positions_in(batch: dict[str, Any], packs: bool) -> int:
    """Count the positions that the decoder runs on."""
    return (batch["layout"]["real"] if packs else batch["tokens"]).numel()


def token_losses(
    model: Any, batch: dict[str, Any], shortcuts: Shortcuts, with_routers: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """Give the loss at each of the batch's places, and perhaps each router's logits for the real tokens."""
    options = {"use_cache": False} | ({"output_router_logits": True} if with_routers else {})
    packs = shortcuts.packs and is_worth_packing(batch)
    places, unpadded = (
        batch["layout"]["in_row"][batch[key]] if packs else batch[key] for key in ("places", "unpadded")
    )
    if shortcuts.skips_logits:
        model = causal_model(model)
        with _inputs(model, batch, packs) as inputs:
            output = _decoder(model)(**inputs, **options)
        losses = _losses_in_chunks(model, output, places, batch["targets"])
    else:
        output = model(input_ids=batch["tokens"], attention_mask=batch["mask"], **options)
        losses = _cross_entropy(output.logits.flatten(0, 1)[places], batch["targets"])
    given = output.router_logits if with_routers else None  # a dense model of such a family has none
    routers = [each.flatten(0, -2) for each in given or () if each is not None]
    if any(len(each) != positions_in(batch, packs) for each in routers):
        raise trainkit.InputError("this model's balancing loss isn't of the usual kind. Set recipe.balancing=0.")
    return losses, [each[unpadded] for each in routers]


def balancing_loss(model: Any, routers: list[Tensor]) -> trainkit.Mean:
    """Give the loss of the Switch Transformer, as transformers has it for the whole global batch.

    It is the number of experts times the sum, over the experts, of how often each is chosen times its mean probability.
    """
    probabilities = torch.cat(routers).float().softmax(-1)
    chosen = probabilities.topk(causal_model(model).num_experts_per_tok).indices
    times = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0).sum(0)
    shares = trainkit.Mean(times, len(probabilities)).reduce(name="experts")
    return trainkit.Mean(len(shares) * (shares * probabilities.sum(0)).sum(), len(probabilities))


def _inputs(model: Any, batch: dict[str, Any], packs: bool) -> Any:
    if packs:
        packing.allow(model, True)
        return packing.packed(batch)
    return contextlib.nullcontext({"input_ids": batch["tokens"], "attention_mask": batch["mask"]})


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(logits, targets, reduction="none")


# ---- The head ----


def _decoder(model: Any) -> Any:
    base = getattr(model, "model", model.base_model)
    return getattr(base, "decoder", base)


class _Decoded(nn.Module):
    """Stands in for a decoder that has already run."""

    def __init__(self, decoder: nn.Module, output: Any) -> None:
        super().__init__()
        vars(self).update(real=decoder, output=output)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.output


def _logits(model: Any, kind: type, hidden: Tensor) -> Tensor:
    """Run the model's own `forward` from the decoder's output on, which is of the class `kind`."""
    decoder = _decoder(model)
    owner = model if decoder in model.children() else model.model
    name = next(name for name, child in owner.named_children() if child is decoder)
    setattr(owner, name, _Decoded(decoder, kind(last_hidden_state=hidden[None])))
    try:
        return model.forward(inputs_embeds=hidden[None], use_cache=False).logits.squeeze(0)
    finally:
        setattr(owner, name, decoder)


@torch.compiler.disable
def _losses_in_chunks(model: Any, output: Any, places: Tensor, targets: Tensor) -> Tensor:
    """Keep only the last chunk's logits for the backward pass. A chunk has as many as the head has weights."""
    kind, hidden = type(output), output.last_hidden_state.flatten(0, 1).index_select(0, places)
    size = max(hidden.shape[1], LEAST_CHUNK // model.config.get_text_config().vocab_size)

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        return _cross_entropy(_logits(model, kind, hidden), targets)

    bounds = list(range(len(hidden) % size or size, len(hidden), size))
    *first, last = zip(hidden.tensor_split(bounds), targets.tensor_split(bounds))
    return torch.cat([*(checkpoint(losses, *chunk, use_reentrant=False) for chunk in first), losses(*last)])


# ---- What a model allows ----


def find_shortcuts(model: Any, device: torch.device) -> Shortcuts:
    """Compare each shortcut with the samples run one by one. Under FSDP, all ranks must call it together."""
    model = causal_model(model)
    draws, vocabulary = torch.Generator().manual_seed(0), model.config.get_text_config().vocab_size
    samples = [torch.randint(min(vocabulary, 200), (length,), generator=draws) for length in (7, 3, 6)]
    for sample in samples:
        sample[:2] = samples[0][:2].clone()
    batch = collate([sample.expand(2, -1) for sample in samples])
    batch["layout"] |= {key: each.to(device) for key, each in batch["layout"].items() if key != "groups"}
    batch["tokens"], first = batch["tokens"].to(device), len(samples[0])

    def spoil_the_first(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
        """NaN shows any leak into the other samples, however weak that still is."""
        return embeddings.index_fill(1, torch.arange(2, first, device=device), torch.nan)

    def gives(expected: Tensor, start: int, **inputs: Tensor) -> bool:
        try:
            output = _decoder(model)(**inputs, use_cache=False)
            logits = _logits(model, type(output), output.last_hidden_state[0, start:])
        except (AttributeError, TypeError, ValueError, IndexError, KeyError, StopIteration, RuntimeError) as error:
            if isinstance(error, (trainkit.RankMismatch, torch.OutOfMemoryError)):
                raise
            return False
        is_half = logits.element_size() == 2 or torch.is_autocast_enabled(device.type)
        gap = (logits.float() - expected.float()).norm() if logits.shape == expected.shape else torch.inf
        return bool(gap <= (0.1 if is_half else 0.005) * expected.float().norm())

    with _evaluating(model):
        packing.allow(model, False)
        rows = [sample[None].to(device) for sample in samples[1:]]
        alone = [model(input_ids=row, use_cache=False).logits[0, 2:] for row in rows]
        skips_logits = not _has_a_sharded_head(model) and gives(alone[-1], 2, input_ids=rows[-1])
        packs = packing.allow(model, skips_logits)
        if packs:
            with model.get_input_embeddings().register_forward_hook(spoil_the_first), packing.packed(batch) as inputs:
                packs = gives(torch.cat(alone), first, **inputs)
    packing.allow(model, False)
    return Shortcuts(packs, skips_logits)


def _has_a_sharded_head(model: Any) -> bool:
    """Tell whether the head gathers its own weights, so that all ranks must call it equally often."""
    inside = set(_decoder(model).modules())
    return any(hasattr(each, "unshard") for each in model.modules() if each not in inside)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        torch.clear_autocast_cache()  # it has weights without a graph
        for each, was_training in modes.items():
            each.training = was_training
