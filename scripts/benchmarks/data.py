"""Collating, sampling, sharing and reading data."""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

import trainkit

from .measure import Row, compare, in_turn, judged, shown


def graphs() -> Iterator[Row]:
    from torch_geometric.data import Batch, Data

    sizes = np.random.RandomState(0).lognormal(3.3, 0.8, 64).astype(int) + 2  # as in PROTEINS
    samples = [
        {"x": torch.rand(n, 3), "edge_index": torch.randint(n, (2, 4 * n)), "y": torch.ones(1)} for n in sizes.tolist()
    ]
    theirs = [Data(**sample) for sample in samples]
    contenders = {
        "PyTorch Geometric": lambda: Batch.from_data_list(theirs),
        "graph_collate": lambda: trainkit.graph_collate(samples),
    }
    yield from compare(
        "collating 64 graphs", in_turn(contenders, 200), "PyTorch Geometric", {"graph_collate": 2}, faster=True
    )


def sampler() -> Iterator[Row]:
    cost = np.random.RandomState(0).lognormal(0, 1, 10**7)
    contenders = {
        "with cost": lambda: next(iter(trainkit.RankSampler(len(cost), 64, cost=cost))),
        "with max_cost": lambda: next(iter(trainkit.RankSampler(len(cost), 64, cost=cost, max_cost=100))),
    }
    for name, seconds in in_turn(contenders, 3).items():
        yield Row(
            "first batch of 10 million samples",
            name,
            shown(seconds),
            "",
            judged(statistics.median(seconds), most=2, unit=" s"),
        )


def shared() -> Iterator[Row]:
    def total_pss(count: int) -> int:
        """Of all ranks and their workers, once every sample has been read."""
        dataset = trainkit.SharedDataset(lambda: (np.full(10_000, k % 256, np.uint8) for k in range(count)))
        loader = trainkit.Loader(dataset, 50, workers=2, persistent_workers=True)
        for _ in loader:
            pass
        trainkit.barrier()
        mine = sum(process.memory_full_info().pss for process in [psutil.Process(), *psutil.Process().children()])
        return sum(trainkit.all_gather_object(mine))

    small = total_pss(500)
    gc.collect()  # ends that loader's workers
    added = (total_pss(50_500) - small) / 5e8
    yield Row(
        "500 MB on 2 ranks with 2 workers each",
        "SharedDataset",
        f"{added * 500:.0f} MB of PSS",
        f"{added:.2f}x the data",
        judged(added, most=1.2),
    )


_READ = """
import sys, time
from trainkit_recipes.fpn import FPN
def resident(key):
    return int(next(line for line in open("/proc/self/status") if line.startswith(key)).split()[1])
before, start = resident("VmRSS"), time.perf_counter()
FPN(sys.argv[1]).dataset("train")
print(time.perf_counter() - start, (resident("VmHWM") - before) / 1024)
"""


def _alone(code: str, *arguments: str) -> list[float]:
    """The numbers that a fresh process prints."""
    environment = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE")}
    return list(map(float, subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment).split()))


def coco() -> Iterator[Row]:
    """Annotations of train2017's size, with polygons, and a tenth of that. The image files are empty."""
    results = []
    for images, boxes in ((11_800, 86_000), (118_000, 860_000)) if trainkit.init().is_main else ():
        with tempfile.TemporaryDirectory() as folder:
            polygon = [[round(100 + 3.37 * k, 2) for k in range(56)]]
            box = {"bbox": [100.25, 80.5, 60.75, 90.1], "area": 2765.14, "iscrowd": 0, "segmentation": polygon}
            content = {
                "images": [{"id": k, "file_name": f"{k:012}.jpg", "width": 640, "height": 480} for k in range(images)],
                "categories": [{"id": k, "name": f"class {k}"} for k in range(80)],
                "annotations": [
                    box | {"id": k, "image_id": k % images, "category_id": k * 7 % 80} for k in range(boxes)
                ],
            }
            size = Path(folder, "instances.json").write_text(json.dumps(content))
            for image in content["images"]:
                Path(folder, image["file_name"]).touch()
            results.append(_alone(_READ, folder))
        seconds, megabytes = results[-1]
        growth = f"{seconds / results[0][0]:.1f}x time, {megabytes / results[0][1]:.1f}x memory" * (len(results) > 1)
        yield Row(
            "reading COCO annotations",
            f"{boxes:,} boxes, {size / 1e6:.0f} MB",
            f"{seconds:.1f} s, {megabytes:,.0f} MB",
            growth,
            judged(seconds, most=30, unit=" s"),
        )


def imports() -> Iterator[Row]:
    if trainkit.init().is_main:
        code = "import time, torch; start = time.perf_counter(); import trainkit; print(time.perf_counter() - start)"
        seconds = [_alone(code)[0] for _ in range(5)]
        yield Row(
            "import on top of torch",
            "trainkit",
            shown(seconds),
            "",
            judged(statistics.median(seconds), most=0.15, unit=" s"),
        )
