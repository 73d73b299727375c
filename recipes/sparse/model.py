"""A small sparse voxel U-Net in plain torch. It takes `sparse_collate`'s layout, and gives logits for each point."""

import itertools

import torch
from torch import Tensor, nn

_STEPS = (2**48, 2**32, 2**16, 1)  # a voxel's key holds the sample's number, then x, y and z


def keys_of(coords: Tensor) -> Tensor:
    return (coords.long() * coords.new_tensor(_STEPS, dtype=torch.int64)).sum(1)


def neighbours(keys: Tensor) -> Tensor:
    """[voxels, 27]: the rows of each voxel's neighbours, with `len(keys)` for an empty one. `keys` is sorted."""
    shifts = keys_of(keys.new_tensor([(0, *shift) for shift in itertools.product((-1, 0, 1), repeat=3)]))
    wanted = keys[:, None] + shifts
    rows = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return torch.where(keys[rows] == wanted, rows, len(keys))


def average(feats: Tensor, rows: Tensor, size: int) -> Tensor:
    """The rows are this batch's own, so torch's local index_add_ is right here."""
    total = feats.new_zeros(size, feats.shape[1]).index_add_(0, rows, feats)
    return total / torch.bincount(rows, minlength=size)[:, None]


class SparseConv(nn.Module):
    """A 3x3x3 convolution at the occupied voxels only, with BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(27 * inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, feats: Tensor, around: Tensor) -> Tensor:
        padded = nn.functional.pad(feats, (0, 0, 0, 1))
        return self.norm(self.linear(padded.index_select(0, around.flatten()).view(len(feats), -1))).relu()


def dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU())


class VoxelNet(nn.Module):
    def __init__(self, inputs: int, classes: int, width: int) -> None:
        super().__init__()
        widths = [width, width, 2 * width, 3 * width, 4 * width]
        self.stem = dense(inputs, width)
        self.down = nn.ModuleList(
            nn.ModuleList([SparseConv(a, b), SparseConv(b, b)]) for a, b in itertools.pairwise(widths)
        )
        # The coarsest level stands alone. Each finer one also gets what comes up from below.
        coarsest, *finer = reversed(widths)
        self.up = nn.ModuleList(dense(size, 2 * width) for size in [coarsest, *(own + 2 * width for own in finer)])
        self.classify = nn.Linear(2 * width, classes)

    def forward(self, coords: Tensor, feats: Tensor) -> Tensor:
        feats, skips = self.stem(feats), []
        for level, convolutions in enumerate(self.down):
            coords = torch.cat([coords[:, :1], coords[:, 1:] // 2], 1) if level else coords
            keys, rows = keys_of(coords).unique(return_inverse=True)
            skips.append((feats, rows))
            coords = coords.new_empty(len(keys), 4).index_copy_(0, rows, coords)
            feats, around = average(feats, rows, len(keys)), neighbours(keys)
            for convolution in convolutions:  # type: ignore[attr-defined]
                feats = convolution(feats, around)
        feats = self.up[0](feats)
        for (finer, rows), layer in zip(reversed(skips), list(self.up)[1:]):
            feats = layer(torch.cat([finer, feats.index_select(0, rows)], 1))
        return self.classify(feats)
