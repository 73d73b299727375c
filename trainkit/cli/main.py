"""What each rank of `torchrun -m trainkit.run` does: compose the config, join the others, and run the mode."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from omegaconf import DictConfig, OmegaConf

from trainkit import device as devices
from trainkit import world
from trainkit.checkpoint.run_folder import new_folder
from trainkit.cli import arguments, composer, hydra_keys, tuning
from trainkit.cli import config as configs
from trainkit.cli.composer import Composer, Sweep
from trainkit.cli.inherit import with_the_weights_settings
from trainkit.collectives.objects import barrier
from trainkit.comm import launcher, network
from trainkit.data import rng
from trainkit.errors import printable
from trainkit.modes.evaluate import run_eval
from trainkit.modes.export import run_export
from trainkit.modes.extract import run_extract
from trainkit.modes.verify import run_verify
from trainkit.train.config import Features, Settings, checked
from trainkit.train.job import Config, Job
from trainkit.train.trainer import run_train

MAX_COLUMNS = 4  # of scores, in the table of a multirun


class Result(NamedTuple):
    exit_code: int
    scores: dict[str, float]


def run_as_rank() -> NoReturn:
    # Python's own handler can't interrupt a collective. Files are written whole, so dying at once is safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tuning.keep_freed_memory()
    tuning.preload_for_workers()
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
    with composer.opened(args) as hydra:
        if args.help or args.hydra_help or args.cfg or args.info:
            _show(hydra)
            return 0
        sweep = hydra.sweep()
        drafts = [hydra.compose(overrides) for overrides in sweep.jobs]
        _join(drafts[0])
        with contextlib.nullcontext() if devices.is_gpu(world.current().device) else tuning.own_cores():
            exit_code = _run_each(hydra, sweep, drafts, argv) if sweep.is_multirun else _run_one(hydra, drafts[0], argv)
    barrier()  # torchrun ends all ranks once one exits with an error, so rank 0 must have finished writing
    return exit_code


def _show(hydra: Composer) -> None:
    if launcher.rank() > 0:
        return
    if hydra.args.help:
        print(hydra.help_text(), end="")
    elif hydra.args.hydra_help:
        hydra.hydra.hydra_help(hydra.name, arguments.Parser(), hydra.args)
    else:
        for number, overrides in enumerate(hydra.sweep().jobs):
            if number:
                print("---")
            hydra.show(overrides)


def _join(draft: DictConfig) -> None:
    """The rest of the config is resolved afterwards, when the ranks have agreed on the time."""
    with configs.briefly():
        keys = {key: OmegaConf.select(draft, f"train.{key}") for key in ("device", "timeout")}
    settings = checked(Settings, {key: value for key, value in keys.items() if value is not None}, "train")
    with hydra_keys.environment(draft), network.batch_scheduled_threads():
        world.init(settings.device, settings.timeout)
    hydra_keys.fix_the_time(world.group())


def _configured(hydra: Composer, draft: DictConfig) -> Config:
    given = {arguments.key_of(text) for text in draft.hydra.overrides.task}
    with hydra_keys.environment(draft):
        config = configs.resolved(draft)
        out = config["out"] or hydra_keys.given_folder(draft, hydra.untouched, "run.dir")
        config = with_the_weights_settings(world.group(), config, out, given, len(hydra.folders) > 1)
        return configs.check(config, hydra.options("recipe"), given)


def _chosen_folder(hydra: Composer, draft: DictConfig, config: Config, key: str) -> Path | None:
    """`out`, or else Hydra's `key`."""
    of_hydra = hydra_keys.given_folder(draft, hydra.untouched, key)
    out = _path(config["out"])
    if out is None:
        return of_hydra
    if of_hydra and of_hydra.absolute() != Path(out).absolute() and world.current().is_main:
        print(f"Warning: hydra.{key} isn't used, since out is set too.", flush=True)
    return Path(out).expanduser()


def _run_one(hydra: Composer, draft: DictConfig, argv: list[str]) -> int:
    hydra_keys.number(draft, None)
    config = _configured(hydra, draft)
    chosen = _chosen_folder(hydra, draft, config, "run.dir")
    out = chosen or new_folder(world.group(), config["recipe"]["_target_"].rpartition(".")[2].lower())
    try:
        return _run_in(hydra, draft, out, _command(argv, out)).exit_code
    finally:
        if chosen is None and world.current().is_main:
            with contextlib.suppress(OSError):
                out.rmdir()  # if the recipe couldn't even be built


def _run_each(hydra: Composer, sweep: Sweep, drafts: list[DictConfig], argv: list[str]) -> int:
    """A multirun: the jobs in turn on all ranks, in one process group. All are checked before the first begins."""
    for number, draft in reversed(list(enumerate(drafts))):
        hydra_keys.number(draft, number)
        first = _configured(hydra, draft)
    root = _chosen_folder(hydra, drafts[0], first, "sweep.dir") or new_folder(world.group(), "multirun")
    results = []
    for number, draft in enumerate(drafts):
        hydra_keys.number(draft, number)
        results.append(_run_in(hydra, draft, root / str(draft.hydra.sweep.subdir), _command(argv, root)))
    if world.current().is_main:
        table = _table(sweep.jobs, results)
        (root / "scores.txt").write_text(table, encoding="utf-8")
        print(f"\n{table}", end="", flush=True)
    return next((result.exit_code for result in results if result.exit_code), 0)


def _command(argv: list[str], out: Path) -> str:
    """That resumes this job. Over several machines, the launcher's own flags are the user's to give again."""
    ranks = world.current().size
    is_on_one_machine = ranks in (1, launcher.local_size())
    return arguments.to_resume(
        argv, out, ["trainkit", f"--nproc-per-node={ranks}"] if is_on_one_machine else ["trainkit"]
    )


def _run_in(hydra: Composer, draft: DictConfig, out: Path, command: str) -> Result:
    hydra_keys.place(draft, out)
    config = _configured(hydra, draft)
    with hydra_keys.environment(draft), hydra_keys.working_folder(draft, out) as folder:
        return _run(config, folder, hydra_keys.files(draft), command)


def _run(config: Config, out: Path, files: dict[str, str], command: str) -> Result:
    settings = Settings(**config["train"])
    device = world.init(settings.device, settings.timeout).device
    rng.seed_alike(device, settings.seed, "recipe")
    recipe = configs.factory(config["recipe"])()
    job = Job(recipe, settings, config["mode"], out, _path(config["weights"]), config, files, command)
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


def _table(overrides: list[list[str]], results: list[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.scores))[:MAX_COLUMNS]
    common = set.intersection(*map(set, overrides))
    rows = [["job", "settings", *map(printable, names)]]
    for number, (own, result) in enumerate(zip(overrides, results)):
        varied = " ".join(text.lstrip("+") for text in own if text not in common)
        scores = [f"{result.scores[name]:.4g}" if name in result.scores else "-" for name in names]
        rows.append([str(number), varied, *scores])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
