"""Runs a batch as one row of tokens, without padding, and with the start that all samples share only once.

Only attention looks from one token to another. For that step alone, the row is spread out again into a few groups of
samples with similar lengths. Each group goes to the model's own attention, with the mask that the model asks for.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .pretrained import library

LEAST_FILLED = 0.8  # of the longest sample in its group, by any other
_PREFIX = "packed_"
_layout: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("layout", default=None)


def layout_of(samples: list[Tensor]) -> dict[str, Any]:
    """Say where each token goes. `real` has the row's places in the padded batch, and `in_row` the other way round."""
    lengths = [len(each) for each in samples]
    starts = np.stack([each[: min(lengths)] for each in samples])
    shared = int(np.argmin([*(starts == starts[0]).all(0), False]))
    is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    is_real[1:, :shared] = False
    in_row = is_real.cumsum().reshape(is_real.shape) - 1
    in_row[:, :shared] = np.arange(shared)
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if not groups or lengths[row] < LEAST_FILLED * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(row)
    spread, join, size = [], np.empty(is_real.sum(), np.int64), 0
    for rows in groups:
        for row in rows:  # a sample is padded with its last token, after all that it may attend to
            spread.append(in_row[row, np.arange(lengths[rows[0]]).clip(max=lengths[row] - 1)])
            join[in_row[row, : lengths[row]]] = size + np.arange(lengths[row])
            size += lengths[rows[0]]
    places = {"real": np.flatnonzero(is_real), "in_row": in_row.ravel(), "spread": np.concatenate(spread), "join": join}
    sizes = [[len(rows), lengths[rows[0]]] for rows in groups]
    return {"groups": sizes} | {name: torch.from_numpy(each) for name, each in places.items()}


@contextlib.contextmanager
def packed(batch: dict[str, Any]) -> Iterator[dict[str, Tensor]]:
    """Give the model's inputs for the batch as one row. The model must have been `allow`ed to."""
    layout, tokens = batch["layout"], batch["tokens"]
    row = tokens.flatten()[layout["real"]][None]
    positions = (layout["real"] % tokens.shape[1])[None]
    before = _layout.set(layout)
    try:  # With a mask, transformers doesn't look for packed samples itself, which takes the square of the row.
        yield {"input_ids": row, "position_ids": positions, "attention_mask": torch.ones_like(row)}
    finally:
        _layout.reset(before)


def allow(model: Any, is_allowed: bool) -> bool:
    """Give the model the attention that takes packed rows too, or its own again. Tell whether it has the first."""
    own = model.config._attn_implementation.removeprefix(_PREFIX)  # noqa: SLF001
    is_allowed = is_allowed and own in ("sdpa", "eager") and model.is_backend_compatible()
    # Llama 4 scales its queries by their place in the row, which shows only in rows of thousands.
    is_allowed = is_allowed and not getattr(model.config.get_text_config(), "attn_temperature_tuning", False)
    wanted = _registered(own) if is_allowed else own
    if wanted != model.config._attn_implementation:  # noqa: SLF001
        model.config._attn_implementation = wanted  # noqa: SLF001
    return is_allowed


class _Groups:
    """Stands in for the mask of a packed row, and so reaches each layer, also when that is recomputed."""

    def __init__(self, layout: dict[str, Any], masks: list[Tensor | None]) -> None:
        self.layout = layout
        self.masks = masks


@functools.cache
def _registered(own: str) -> str:
    transformers = library("transformers")
    own_mask, attentions = transformers.AttentionMaskInterface()[own], transformers.AttentionInterface()

    def mask(**arguments: Any) -> Any:
        layout = None if torch.compiler.is_compiling() else _layout.get()
        if layout is None:
            return own_mask(**arguments)
        alone = arguments | {"attention_mask": None}
        return _Groups(layout, [own_mask(**alone | {"q_length": n, "kv_length": n}) for _, n in layout["groups"]])

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        own_attention = (
            attentions.get(own) or inspect.unwrap(type(layer).forward).__globals__["eager_attention_forward"]
        )
        if not isinstance(attention_mask, _Groups):
            return own_attention(layer, query, key, value, attention_mask, **options)
        layout = attention_mask.layout
        groups = zip(*(_spread(each, layout) for each in (query, key, value)), attention_mask.masks)
        outputs = [own_attention(layer, *group, **options)[0].flatten(0, 1) for group in groups]
        return torch.cat(outputs).index_select(0, layout["join"])[None], None

    transformers.AttentionMaskInterface.register(_PREFIX + own, mask)
    transformers.AttentionInterface.register(_PREFIX + own, attend)
    return _PREFIX + own


def _spread(row: Tensor, layout: dict[str, Any]) -> list[Tensor]:
    """Turn [1, heads, tokens, width] into [samples, heads, length, width] for each group."""
    tokens = row.squeeze(0).transpose(0, 1).index_select(0, layout["spread"])
    groups = tokens.split([samples * length for samples, length in layout["groups"]])
    return [group.unflatten(0, shape).transpose(1, 2) for group, shape in zip(groups, layout["groups"])]
