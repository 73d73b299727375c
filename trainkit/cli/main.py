"""One rank of the command line: a config in, a job out."""

import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

import yaml

from trainkit.cli import arguments
from trainkit.cli import config as configs
from trainkit.comm import launcher, world
from trainkit.comm.objects import barrier
from trainkit.data import seeds
from trainkit.modes.evaluate import run_eval
from trainkit.modes.export import run_export
from trainkit.modes.extract import run_extract
from trainkit.modes.verify import run_verify
from trainkit.train.folder import new_folder
from trainkit.train.job import Config, Job
from trainkit.train.loop import run_train
from trainkit.train.settings import Features, Settings

MAX_COLUMNS = 4  # of scores, in the table of a multirun


class Result(NamedTuple):
    exit_code: int
    scores: dict[str, float]


def run_as_rank() -> NoReturn:
    # Python's own handler can't interrupt a collective. Files are written whole, so dying at once is safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        sys.exit(main(sys.argv[1:]))
    except Exception as error:
        try:
            if not world.has_tried_to_join():
                world.init("cpu")  # after a bad config too, the ranks must agree on who speaks
        finally:
            world.stop(error)


def main(argv: list[str]) -> int:
    """Returns the exit code."""
    args = arguments.Parser().parse(argv)
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    if args.help:
        _print_once(arguments.help_text(args))
        return 0
    overrides = arguments.sweep(args)
    jobs = [configs.compose(own, args.config_dir, resolve=args.resolve or not args.cfg) for own in overrides]
    if args.cfg:
        _print_once(yaml.safe_dump_all(jobs, sort_keys=False, allow_unicode=True))
        return 0
    jobs = [configs.check(job, args.config_dir) for job in jobs]
    exit_code = _run_each(jobs, overrides) if args.multirun else _run(jobs[0]).exit_code
    barrier()  # torchrun ends all ranks once one exits with an error, so rank 0 must have finished writing
    return exit_code


def _print_once(text: str) -> None:
    if launcher.rank() == 0:
        print(text, end="")


def _run(config: Config) -> Result:
    settings = Settings(**config["train"])
    device = world.init(settings.device, settings.timeout).device
    seeds.seed_alike(device, settings.seed, "recipe")
    recipe = configs.factory(config["recipe"])()
    job = Job(recipe, settings, config["mode"], _path(config["out"]), _path(config["weights"]), config)
    optimizer = configs.factory(config["optimizer"])
    scheduler = configs.factory(config["scheduler"])
    if job.mode == "verify":
        return Result(run_verify(job, optimizer, scheduler), {})
    if job.mode == "extract":
        run_extract(job, Features(**config["features"]))
        return Result(0, {})
    if job.mode == "export":
        run_export(job)
        return Result(0, {})
    if job.mode == "eval":
        return Result(0, run_eval(job, str(config["split"])))
    return Result(0, run_train(job, optimizer, scheduler))


def _path(value: object) -> str | None:
    """YAML may have read it as a number."""
    return None if value in (None, "") else str(value)


def _run_each(jobs: list[Config], overrides: list[list[str]]) -> int:
    """`--multirun`: the jobs in turn on all ranks, in out/0, out/1 and so on, in one process group."""
    first = jobs[0]
    is_main = world.init(first["train"]["device"], first["train"]["timeout"]).is_main
    root = Path(str(first["out"])) if first["out"] else new_folder(world.group(), "multirun")
    results = [_run(job | {"out": str(root / str(number))}) for number, job in enumerate(jobs)]
    if is_main:
        table = _table(overrides, results)
        (root / "scores.txt").write_text(table, encoding="utf-8")
        print(f"\n{table}", end="", flush=True)
    return next((result.exit_code for result in results if result.exit_code), 0)


def _table(overrides: list[list[str]], results: list[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.scores))[:MAX_COLUMNS]
    common = set.intersection(*map(set, overrides))
    rows = [["job", "settings", *names]]
    for number, (own, result) in enumerate(zip(overrides, results)):
        varied = " ".join(text.lstrip("+") for text in own if text not in common)
        scores = [f"{result.scores[name]:.4g}" if name in result.scores else "-" for name in names]
        rows.append([str(number), varied, *scores])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
