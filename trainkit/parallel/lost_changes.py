"""Finds a change that the loss makes to a weight which FSDP has gathered, and so is about to throw away.

A write to `.data` shows only in the values. So after each unit's forward, a rank compares its part of the gathered
weights with its shards. The verdicts stay on the device until the run is next checked.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainkit import compat
from trainkit.comm.context import context
from trainkit.errors import InputError

ROUNDING_STEPS = 2  # by which a weight may be off, as after a perturbation that the loss has taken back


class LostChanges:
    def __init__(self, model: nn.Module) -> None:
        self._names = {layer: name for name, layer in model.named_modules()}
        self._has_changed: dict[tuple[tuple[nn.Module, str], ...], Tensor] = {}  # for each of those weights

    def watch(self, places: list[tuple[nn.Module, str]]) -> Callable[..., None]:
        """Give the forward hook of a unit with these weights, by layer and attribute. They must be sharded now."""
        parts: dict[tuple[nn.Module, str], tuple[Any, tuple[slice, ...]]] = {}
        for layer, attribute in places:
            shard: Any = compat.own_parameters(layer)[attribute]
            if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None:
                raise InputError(
                    f"{self._name(layer, attribute)} has max_norm, but FSDP would throw the rescaled rows away. Drop "
                    "max_norm, and rescale all rows in Recipe.after_step: "
                    "weight.mul_((max_norm / weight.norm(dim=1, keepdim=True)).clamp(max=1))."
                )
            own = shard.to_local()
            if own.numel() and own.is_floating_point() and type(own) is Tensor:
                starts = compat.shard_offsets(shard)
                parts[layer, attribute] = shard, tuple(slice(at, at + size) for at, size in zip(starts, own.shape))

        @compat.uncompiled
        def compare(*_: object) -> None:
            if parts and context.is_in_the_loss:
                with torch.no_grad():
                    self._compare(parts)

        return compare

    def _compare(self, parts: dict[tuple[nn.Module, str], tuple[Any, tuple[slice, ...]]]) -> None:
        places, gathered, shards = [], [], []
        for (layer, attribute), (shard, part) in parts.items():
            whole = compat.own_parameters(layer)[attribute]
            if type(whole) is nn.Parameter and whole.device == shard.device:
                places.append((layer, attribute))
                gathered.append(whole[part])
                shards.append(shard.to_local().to(whole.dtype))
        if places:
            rounding = ROUNDING_STEPS * max(torch.finfo(each.dtype).eps for each in gathered)
            has_changed = compat.largest_gaps(gathered, shards) > rounding
            self._has_changed[tuple(places)] = has_changed | self._has_changed.get(tuple(places), False)

    def problem(self) -> str:
        """Say which weight has been changed since the last call, if any."""
        verdicts, self._has_changed = self._has_changed, {}
        for places, has_changed in verdicts.items():
            for number in has_changed.nonzero().flatten().tolist():
                return (
                    f"the loss changes {self._name(*places[number])}, but under FSDP that is a gathered copy, and the "
                    "change is lost. Make it in Recipe.after_step, where elementwise changes such as clamp_ work, or "
                    "set train.strategy=ddp."
                )
        return ""

    def _name(self, layer: nn.Module, attribute: str) -> str:
        return f"{self._names.get(layer, '')}.{attribute}".removeprefix(".")
