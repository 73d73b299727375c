"""One job from its composed config: checks the config, builds the recipe, and runs the mode. Every rank does so."""

from pathlib import Path

from omegaconf import DictConfig

from trainkit import world
from trainkit.cli import arguments, hydra_keys
from trainkit.cli import config as configs
from trainkit.cli.composer import Composer
from trainkit.cli.inherit import with_the_weights_settings
from trainkit.comm import launcher
from trainkit.data import rng
from trainkit.errors import InputError
from trainkit.modes.evaluate import run_eval
from trainkit.modes.export import run_export
from trainkit.modes.extract import run_extract
from trainkit.modes.verify import run_verify
from trainkit.train.config import Features, Settings
from trainkit.train.job import Config, Job
from trainkit.train.requeue import NEEDS_OUT
from trainkit.train.trainer import run_train


def configured(hydra: Composer, draft: DictConfig) -> Config:
    given = {arguments.key_of(text) for text in draft.hydra.overrides.task}
    with hydra_keys.environment(draft):
        config = configs.resolved(draft)
        out = config["out"] or hydra_keys.given_folder(draft, hydra.defaults, "run.dir")
        config = with_the_weights_settings(world.group(), config, out, given, len(hydra.folders) > 1)
        return configs.check(config, hydra.options("recipe"))


def chosen_folder(hydra: Composer, draft: DictConfig, config: Config, key: str) -> Path | None:
    """Give the folder that the user has chosen, if any: `out`, or else Hydra's `key`."""
    of_hydra = hydra_keys.given_folder(draft, hydra.defaults, key)
    out = _path(config["out"])
    if out is None:
        if of_hydra is None and config["train"].get("requeue"):
            raise InputError(NEEDS_OUT)
        return of_hydra
    if of_hydra and of_hydra.absolute() != Path(out).absolute() and world.current().is_main:
        print(f"Warning: hydra.{key} isn't used, since out is set too.", flush=True)
    return Path(out).expanduser()


def launch_command() -> list[str]:
    """Begin the command that resumes this job. Over several machines, the user gives the launcher's flags again."""
    ranks = world.current().size
    is_on_one_machine = ranks in (1, launcher.local_size())
    return ["trainkit", f"--nproc-per-node={ranks}"] if is_on_one_machine else ["trainkit"]


def run_trial(hydra: Composer, draft: DictConfig, command: str) -> int:
    """Run a sweep's trial in the folder that its config names, and return the exit code."""
    hydra_keys.fix_the_time(world.group())
    out = Path(draft.hydra.runtime.output_dir)
    return run_in(hydra, draft, out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out, command)


def run_in(hydra: Composer, draft: DictConfig, out: Path, command: str) -> int:
    """Run the job in `out`, and return its exit code. `command` resumes the job."""
    hydra_keys.set_output_dir(draft, out)
    config = configured(hydra, draft)
    with hydra_keys.environment(draft), hydra_keys.working_folder(draft, out) as folder:
        return _run(config, folder, hydra_keys.files(draft), command)


def _run(config: Config, out: Path, files: dict[str, str], command: str) -> int:
    settings = Settings(**config["train"])
    device = world.init(settings.device, settings.timeout).device
    rng.seed_alike(device, settings.seed, "recipe")
    recipe = configs.factory(config["recipe"])()
    job = Job(recipe, settings, config["mode"], out, _path(config["weights"]), config, files, command)
    if configs.has_tracker(config) and job.mode in ("train", "eval"):
        job.tracker = configs.factory(config["tracker"])()
    optimizer = configs.factory(config["optimizer"])
    scheduler = configs.factory(config["scheduler"])
    match job.mode:
        case "verify":
            return run_verify(job, optimizer, scheduler).exit_code
        case "extract":
            run_extract(job, Features(**config["features"]), str(config["split"]))
        case "export":
            run_export(job)
        case "eval":
            run_eval(job, str(config["split"]))
        case _:
            run_train(job, optimizer, scheduler)
    return 0


def _path(value: object) -> str | None:
    """Give a path as text, since YAML may have read it as a number, or None if it is empty."""
    return None if value in (None, "") else str(value)
