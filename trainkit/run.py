"""`torchrun -m trainkit.run +recipe=NAME key=value ...`: a config in, a job out."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import yaml

from trainkit import config as configs
from trainkit.comm import world
from trainkit.comm.exchange import barrier
from trainkit.train.engine import seed_all
from trainkit.train.evaluate import run_eval
from trainkit.train.extract import run_extract
from trainkit.train.folders import new_folder
from trainkit.train.job import Job
from trainkit.train.loop import run_train
from trainkit.train.settings import Features, Settings
from trainkit.train.verify import run_verify


def run(config: dict[str, Any]) -> tuple[int, dict[str, float]]:
    """One job's exit code and scores."""
    settings, mode = Settings(**config["train"]), config["mode"]
    world.init(settings.device, settings.timeout)
    seed_all(settings.seed, "recipe")
    out, weights = (None if config[key] in (None, "") else str(config[key]) for key in ("out", "weights"))
    job = Job(configs.build(config["recipe"]), settings, mode, out, weights, config)
    optimizer, scheduler = (configs.build(config[group], partial=True) for group in ("optimizer", "scheduler"))
    if mode == "verify":
        return run_verify(job, optimizer, scheduler), {}
    if mode == "extract":
        run_extract(job, Features(**config["features"]))
        return 0, {}
    return 0, run_eval(job) if mode == "eval" else run_train(job, optimizer, scheduler)


def run_each(jobs: list[dict[str, Any]], overrides: list[list[str]]) -> int:
    """`--multirun`: the jobs in turn on all ranks, in out/0, out/1 and so on, in one process group."""
    is_main = world.init(jobs[0]["train"]["device"], jobs[0]["train"]["timeout"]).is_main
    root = Path(str(jobs[0]["out"])) if jobs[0]["out"] else new_folder("multirun")
    results = [run(job | {"out": str(root / str(number))}) for number, job in enumerate(jobs)]
    names = list(dict.fromkeys(name for _, scores in results for name in scores))[:4]
    rows = [["job", "settings", *names]]
    for number, (own, (_, scores)) in enumerate(zip(overrides, results)):
        varied = " ".join(text.lstrip("+") for text in own if any(text not in other for other in overrides))
        rows.append([str(number), varied, *(f"{scores[name]:.4g}" if name in scores else "-" for name in names)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
    if is_main:
        (root / "scores.txt").write_text(table, encoding="utf-8")
        print(f"\n{table}", end="", flush=True)
    return next((code for code, _ in results if code), 0)


def main(argv: list[str]) -> int:
    args = configs.Parser().parse_intermixed_args(argv)
    speaks = os.environ.get("RANK", "0") == "0"
    if args.help:
        print(configs.help_text(args) * speaks, end="")
        return 0
    overrides = configs.sweep(args)
    jobs = [configs.compose(own, args.config_dir, args.resolve or not args.cfg) for own in overrides]
    if args.cfg:
        print(yaml.safe_dump_all(jobs, sort_keys=False, allow_unicode=True) * speaks, end="")
        return 0
    jobs = [configs.check(job, args.config_dir) for job in jobs]
    code = run_each(jobs, overrides) if args.multirun else run(jobs[0])[0]
    barrier()  # torchrun ends all ranks once one exits with an error, so rank 0 must have finished writing
    return code


if __name__ == "__main__":
    # Python's own handler can't interrupt a collective. Files are written whole, so dying at once is safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        sys.exit(main(sys.argv[1:]))
    except Exception as error:
        try:
            world.init("cpu")  # after a bad config too, the ranks must agree on who speaks
        finally:
            world.stop(error)
