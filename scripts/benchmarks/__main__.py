"""Runs the benchmarks on the ranks that torchrun started, and prints one table."""

import argparse
import sys
import warnings

import torch
import torch.distributed as dist

import trainkit
from trainkit.comm import network
from trainkit.monitor import watchdog

from . import (
    batching,
    capturing,
    checking,
    collectives,
    compiling,
    data,
    language,
    large,
    loops,
    modes,
    readers,
    scaling,
    simulated,
    virtual,
    watching,
    whole,
)
from .measure import Row, set_monitor

ALL = [whole.command, loops.fpn, loops.tiny, loops.skewed, checking.checks, watching.watch, simulated.gpus]
ALL += [checking.verify, virtual.virtual, scaling.layers, scaling.saving, scaling.stream]
ALL += [collectives.gather, collectives.scale, compiling.resnet, compiling.lm, loops.calls, collectives.sent]
ALL += [large.memory, large.fsdp, large.sharded_save, large.lora]
ALL += [language.sft, language.sft_memory, language.sft_reading]
ALL += [batching.collates, batching.sparse, batching.graphs, batching.loader, batching.samplers, batching.shared_reads]
ALL += [collectives.calls_in_a_row, collectives.reductions, collectives.batchnorm, capturing.capture]
ALL += [modes.modes, modes.commands, readers.coco, readers.readers, data.sampler, data.shared, data.imports]


def main() -> None:
    known = {benchmark.__name__: benchmark for benchmark in ALL}
    parser = argparse.ArgumentParser("scripts/benchmark")
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(known)}; all by default")
    parser.add_argument(
        "--stock-gloo", action="store_true", help="make the shared process group without trainkit.init()"
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"unknown: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    watchdog.NOTICE = 3600  # some benchmarks run on rank 0 alone
    if args.stock_gloo:
        dist.init_process_group("gloo")
    with network.batch_scheduled_threads():  # as the `trainkit` command does
        world = trainkit.init("cpu", timeout=3600)
    rows = [Row("Work", "Contender", "Median ± half the interquartile range", "Ratio", "Target")]
    for name in args.names or known:
        print(f"{name} ...\n" * world.is_main, end="", file=sys.stderr)
        rows += known[name]()
        set_monitor(True)
        trainkit.barrier()
    if world.is_main:
        print(f"\n{world.size} ranks on gloo, {torch.get_num_threads()} thread each, torch {torch.__version__}\n")
        rows = [row._replace(work="") if k and row.work == rows[k - 1].work else row for k, row in enumerate(rows)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
            print("| " + " | ".join(map(str.ljust, row, widths)) + " |")


main()
