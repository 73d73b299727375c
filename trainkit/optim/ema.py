"""`train.ema`: an exponential moving average of the trainable parameters and of BatchNorm's statistics.

torch's AveragedModel would copy the whole model, frozen parts and hooks included. This keeps only the averaged tensors,
sharded as the model's are, and swaps them into the model for an evaluation.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from trainkit import compat
from trainkit.parallel.chunks import laid_out_like
from trainkit.parallel.finite import not_finite
from trainkit.parallel.fsdp import own_part


class EMA:
    """The average, or nothing without a decay. As in torch's AveragedModel, the first update copies the weights."""

    def __init__(self, model: nn.Module, trainable: Sequence[Tensor], decay: float | None) -> None:
        self.decay = decay
        self._live = _averaged_tensors(model, trainable) if decay is not None else {}
        self._masks = [self._live[name] for name in not_finite(self._live)]  # they hold infinities by design
        self._averages: dict[Tensor, Tensor] = {}  # by live tensor, which tied weights have under several names
        self._set_aside: dict[Tensor, Tensor] = {}  # the live values, while the average stands in their place

    def update(self) -> None:
        if self.decay is not None and self._live:
            self._update(self.decay)

    @torch.no_grad()
    def _update(self, decay: float) -> None:
        if not self._averages:  # half precision would lose the small steps
            for tensor in self._live.values():
                self._averages[tensor] = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            return
        averages = [own_part(average) for average in self._averages.values()]
        values = [own_part(tensor).to(average.dtype) for tensor, average in self._averages.items()]
        get_ema_multi_avg_fn(decay)(averages, values, None)
        for mask in self._masks:  # interpolating between two infinities gives NaN
            average, value = own_part(self._averages[mask]), own_part(mask)
            average.copy_(torch.where(value.isinf(), value, average))

    @torch.no_grad()
    def put_in(self) -> None:
        """Put the averages into the model, until `take_out`."""
        for tensor, average in self._averages.items():
            self._set_aside[tensor] = tensor.clone()
            tensor.copy_(average)

    @torch.no_grad()
    def take_out(self) -> None:
        set_aside, self._set_aside = self._set_aside, {}
        for tensor, values in set_aside.items():
            tensor.copy_(values)

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        if self.decay is None:
            return {}
        by_name = {name: self._averages[tensor] for name, tensor in self._live.items() if self._averages}
        return {"ema": by_name}

    def load_state_dict(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, average in saved.get("ema", {}).items():
            tensor = self._live[name]
            self._averages[tensor] = laid_out_like(average, tensor).to(tensor.device)


def _averaged_tensors(model: nn.Module, trainable: Sequence[Tensor]) -> dict[str, Tensor]:
    """Find the trainable parameters and BatchNorm's statistics, by their names in the state dict."""
    wanted = set(trainable)
    for layer in model.modules():
        if isinstance(layer, compat.BatchNorm) and layer.training:
            wanted.update(buffer for buffer in layer.buffers(recurse=False) if buffer.is_floating_point())
    state = model.state_dict(keep_vars=True)
    by_name = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor) and tensor in wanted}
    unnamed = wanted - set(by_name.values())  # a hook of the state dict may have copied them
    return by_name | {name: tensor for name, tensor in model.named_parameters() if tensor in unnamed}
