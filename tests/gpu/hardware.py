"""Where a GPU test runs: on real GPUs if there are enough, and else on simulated ones."""

import os

import pytest
import torch

from tests.gpu.simulator import build


def environment(devices, folder, simulated=False):
    """The variables that give a job `devices` GPUs. `simulated` is for tests that need the simulator's controls."""
    if not simulated and torch.cuda.device_count() >= devices:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(devices)))
        return {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:devices])}
    try:
        return build.environment(devices, folder)
    except build.Unavailable as reason:
        if os.environ.get("CI"):
            pytest.fail(f"CI must run the GPU tests, but {reason}", pytrace=False)
        pytest.skip(str(reason))
