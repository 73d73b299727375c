"""`recipe.checkpointing=auto`: recomputes the activations of only as many layers as the memory calls for.

The last layer of each kind keeps its activations, which are weighed as autograd saves them. From those of earlier
batches, a bound follows for the batch in hand. Layers keep their activations, from the last one back, while that fits.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import trainkit

from .pretrained import library

SHARE = 0.7  # of the spare memory. The rest is for the backward pass's temporary tensors, and for fragmentation
REMEMBERED = 32  # batches


class Weighed(NamedTuple):
    tokens: int
    longest: int
    sizes: dict[int, int]  # bytes that a layer has saved, by its kind

    def bound(self, kind: int, tokens: int, longest: int) -> float:
        """Activations grow with the tokens, and attention's weights with the samples' length too."""
        return self.sizes[kind] * max(1, tokens / self.tokens) * max(1, longest / self.longest)


class Recomputation:
    def __init__(self, model: Any) -> None:
        kind_of_layer = library("transformers.modeling_layers").GradientCheckpointingLayer
        layers = [each for each in model.modules() if isinstance(each, kind_of_layer)]
        # FSDP gathers weights again for each unit that a recomputation calls, so the ranks can't choose alone. That is
        # a part of a very large layer, or with an older transformers the layer itself.
        first = 0 if "__call__" in vars(kind_of_layer) else 1
        if any(hasattr(part, "unshard") for layer in layers for part in list(layer.modules())[first:]):
            layers = []
        self.layers = [each for each in layers if each.gradient_checkpointing]
        self.kinds = [hash(tuple(type(part).__name__ for part in layer.modules())) for layer in self.layers]
        self.weighed: collections.deque[Weighed] = collections.deque(maxlen=REMEMBERED)
        # What a step needs besides: the gradients, and a few chunks of logits.
        trained = [getattr(each, "to_local", each.detach)() for each in model.parameters() if each.requires_grad]
        config = model.config.get_text_config()
        self.reserve = sum(each.nbytes for each in trained) + 16 * config.vocab_size * config.hidden_size

    @contextlib.contextmanager
    def planned(self, tokens: int, longest: int) -> Iterator[None]:
        """Choose the layers to recompute for the forward pass in here. Outside it, all are."""
        room = SHARE * trainkit.init().spare_memory() - self.reserve
        needs = {
            kind: min((each.bound(kind, tokens, longest) for each in self.weighed if kind in each.sizes), default=None)
            for kind in set(self.kinds)
        }
        room -= sum(filter(None, needs.values()))  # for the layer that is being recomputed
        sizes: dict[int, int] = {}
        with contextlib.ExitStack() as undo:
            for layer, kind in zip(reversed(self.layers), reversed(self.kinds)):
                need = needs[kind]
                room -= need or 0
                if (kind not in sizes) if need is None else (room >= 0):
                    layer.gradient_checkpointing = False
                    undo.callback(setattr, layer, "gradient_checkpointing", True)
                    if kind not in sizes:
                        sizes[kind] = 0
                        undo.enter_context(_weighing(layer, sizes, kind))
            yield
        if sizes := {kind: size for kind, size in sizes.items() if size}:
            self.weighed.append(Weighed(tokens, longest, sizes))


@contextlib.contextmanager
def _weighing(layer: nn.Module, sizes: dict[int, int], kind: int) -> Iterator[None]:
    """Add up the memory of what the layer saves for the backward pass, apart from its weights."""
    seen: set[int] = set()

    def pack(tensor: Tensor) -> Tensor:
        if (memory := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(memory.data_ptr())
            sizes[kind] += memory.nbytes()
        return tensor.detach()

    def begin(*_: object) -> None:
        seen.update(each.untyped_storage().data_ptr() for each in layer.parameters())
        saving.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))

    with (
        contextlib.ExitStack() as saving,
        layer.register_forward_pre_hook(begin),
        layer.register_forward_hook(lambda *_: saving.close(), prepend=True),
    ):
        yield
