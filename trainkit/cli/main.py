"""What each rank of `torchrun -m trainkit.run` does: compose the config, join the others, and run the mode."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from omegaconf import DictConfig, OmegaConf

from trainkit import device as devices
from trainkit import world
from trainkit.checkpoint.run_folder import new_folder
from trainkit.cli import arguments, composer, hydra_keys, jobs, multirun, sweep, tuning
from trainkit.cli import config as configs
from trainkit.cli.composer import Composer
from trainkit.collectives.objects import barrier
from trainkit.comm import launcher, network
from trainkit.metrics import trackers
from trainkit.train.config import Settings
from trainkit.train.signatures import checked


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
    """Do what the command line asks for, and return the exit code."""
    args = arguments.Parser().parse(argv)
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    only_shows = arguments.only_shows(args)
    with composer.opened(args, starts_the_ranks=only_shows) as hydra:
        if only_shows:
            _show(hydra)
            return 0
        exit_code = _run_trial(hydra, Path(args.trial)) if args.trial else _run_command(hydra, argv)
    barrier()  # torchrun ends all ranks once one exits with an error, so rank 0 must have finished writing
    trackers.wait_for_all()
    return exit_code


def _run_command(hydra: Composer, argv: list[str]) -> int:
    plan = hydra.sweep()
    draft = hydra.compose(plan.jobs[0])
    hydra_keys.set_job_number(draft, 0 if plan.is_multirun else None)
    with _joined(draft):
        hydra_keys.fix_the_time(world.group())
        if plan.is_multirun:
            return sweep.run(hydra, plan, argv, jobs.launch_command(), multirun.InTheseRanks(hydra))
        hydra_keys.set_job_number(draft, None)  # again, now that the ranks have agreed on the time
        return _run_one(hydra, draft, argv)


def _run_trial(hydra: Composer, path: Path) -> int:
    """Run the config that the sweep's process has composed."""
    draft, command = pickle.loads(path.read_bytes())
    hydra_keys.set_output_dir(draft, Path(draft.hydra.runtime.output_dir))
    with _joined(draft):
        return jobs.run_trial(hydra, draft, command)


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


@contextlib.contextmanager
def _joined(draft: DictConfig) -> Iterator[None]:
    """Join the other ranks and tune the process. The rest of the config is resolved once they agree on the time."""
    with configs.short_hydra_errors():
        keys = {key: OmegaConf.select(draft, f"train.{key}") for key in ("device", "timeout", "strategy")}
    settings = checked(Settings, {key: value for key, value in keys.items() if value is not None}, "train")
    if settings.shards:
        tuning.keep_freed_memory(is_sharded=True)
    with hydra_keys.environment(draft), network.batch_scheduled_threads():
        world.init(settings.device, settings.timeout)
    with contextlib.nullcontext() if devices.is_gpu(world.current().device) else tuning.own_cores():
        yield


def _run_one(hydra: Composer, draft: DictConfig, argv: list[str]) -> int:
    config = jobs.configured(hydra, draft)
    chosen = jobs.chosen_folder(hydra, draft, config, "run.dir")
    out = chosen or new_folder(world.group(), config["recipe"]["_target_"].rpartition(".")[2].lower())
    try:
        return jobs.run_in(hydra, draft, out, arguments.to_resume(argv, out, jobs.launch_command()))
    finally:
        if chosen is None and world.current().is_main:
            with contextlib.suppress(OSError):
                out.rmdir()  # if the recipe couldn't even be built
