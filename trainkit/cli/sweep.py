"""`--multirun`: Hydra's own sweeper and launcher loop over the trials, in one process.

That is the `trainkit` command's, or else rank 0. trial.py is what Hydra calls for each trial.
"""

import json
import shutil
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from trainkit import world
from trainkit.checkpoint.run_folder import new_folder
from trainkit.cli import arguments, compare, composer, hydra_keys, jobs, multirun
from trainkit.cli.config import short_hydra_errors
from trainkit.cli.trial import Start, Trial, require_direction
from trainkit.cli.trial_folders import CLAIMS
from trainkit.collectives.objects import broadcast
from trainkit.errors import InputError
from trainkit.metrics import runs
from trainkit.metrics.best import monitored

_SIGNS = {"maximize": 1, "minimize": -1}


def run_if_asked(torchrun_flags: list[str], argv: list[str]) -> int | None:
    """Run the sweep that the command asks for and return its exit code, or None if it asks for none."""
    args = arguments.Parser().parse(argv)
    if arguments.only_shows(args) or args.trial:
        return None
    with composer.opened(args, starts_the_ranks=True) as hydra, world.alone():
        plan = hydra.sweep()
        if not plan.is_multirun:
            return None
        hydra_keys.fix_the_time(world.group())
        start = multirun.AsAJob([*torchrun_flags, *arguments.config_flags(args)])
        return run(hydra, plan, argv, ["trainkit", *torchrun_flags], start)


def run(hydra: composer.Composer, plan: composer.Sweep, argv: list[str], launch: list[str], start: Start) -> int:
    """Run the sweep and return its exit code. Every rank must call it. All trials' configs are checked first."""
    drafts, roots = [hydra.compose(overrides) for overrides in plan.jobs], []
    for number, draft in enumerate(drafts):
        hydra_keys.set_job_number(draft, number)
        roots.append(jobs.chosen_folder(hydra, draft, jobs.configured(hydra, draft), "sweep.dir"))
    root, draft = roots[0] or new_folder(world.group(), "multirun"), drafts[0]
    has_one_root = len(set(roots)) == 1  # else hydra.sweep.dir depends on the trial

    # Hydra would write an empty log and the trial's config into a folder that may be another trial's.
    ours = ["hydra.mode=MULTIRUN", "hydra/job_logging=none", "hydra.output_subdir=null"]
    if has_one_root:
        ours.append(f"hydra.sweep.dir={arguments.quoted(str(root))}")
    if isinstance(start, multirun.InTheseRanks):
        ours.append("hydra/hydra_logging=none")
        if not world.current().is_main:
            return start.serve()
    replaced = ("out", *map(arguments.key_of, ours))
    given = [text for text in plan.overrides if arguments.key_of(text) not in replaced]
    if not has_one_root:  # Hydra resolves that folder once before any trial, and takes the last override of a key
        given = [*(text for text in plan.jobs[0] if arguments.key_of(text) in plan.swept), *given]
    sign = _asked_sign(draft.hydra.sweeper)
    is_optuna = "direction" in draft.hydra.sweeper
    if is_optuna and sign is None:
        ours.append("hydra.sweeper.direction=maximize")
    wants_scores = not composer.is_basic(draft.hydra.sweeper)
    setting = OmegaConf.select(draft, "train.monitor")
    if wants_scores and setting and "/" not in setting.removeprefix("val/"):  # a part might be a data set's name
        require_direction(sign, monitored(setting, ""))

    for each in dict.fromkeys(roots):
        shutil.rmtree((each or root) / CLAIMS, ignore_errors=True)
    trial = Trial(
        start=start,
        to_resume=arguments.to_resume(argv, root if has_one_root else None, launch),
        outcomes=(root / CLAIMS).absolute(),
        swept=plan.swept,
        output_subdir=draft.hydra.output_subdir,
        wants_scores=wants_scores,
        sign=sign,
        sets_the_sign=is_optuna and sign is None,
    )
    return broadcast(_sweep(hydra, trial, [*given, *ours], root))


def _asked_sign(sweeper: DictConfig) -> int | None:
    direction = sweeper.get("direction")
    if direction is None:
        return None
    name = str(getattr(direction, "name", direction))
    if name not in _SIGNS:
        raise InputError(f"hydra.sweeper.direction can't be {name}. A sweep has one score: give minimize or maximize.")
    return _SIGNS[name]


def _sweep(hydra: composer.Composer, trial: Trial, overrides: list[str], root: Path) -> int:
    trial.outcomes.mkdir(parents=True)
    error = None
    try:
        with short_hydra_errors():
            hydra.hydra.multirun(hydra.name, trial, overrides)
    except Exception as raised:  # such as Optuna's where no trial has a score, or a launcher's for a job that is lost
        error = raised
    paths = sorted(trial.outcomes.glob("*.json"), key=lambda path: int(path.stem))
    outcomes = [json.loads(path.read_bytes()) for path in paths]
    for outcome in outcomes:
        if outcome["refusal"]:
            raise InputError(outcome["refusal"])

    exit_codes = {Path(outcome["folder"]): outcome["exit_code"] for outcome in outcomes}
    if exit_codes:
        _report(root, exit_codes)
    if error is not None and not (exit_codes and all(exit_codes.values())):
        raise error
    if trial.sets_the_sign and error is None:
        _restore_sign(root / "optimization_results.yaml", [runs.read(folder) for folder in exit_codes])
    return next(filter(None, exit_codes.values()), 0)


def _report(root: Path, exit_codes: dict[Path, int]) -> None:
    """Print the sweep's table, and keep it in scores.txt."""
    found = []
    for folder, exit_code in exit_codes.items():
        run = runs.read(folder)
        status = "failed" if exit_code else "stopped" if run.status == "stopped" else "finished"
        found.append(run._replace(status=status))
    table = compare.table(found)
    (root / "scores.txt").write_text(table, encoding="utf-8")
    print(f"\n{table}", end="", flush=True)


def _restore_sign(path: Path, found: list[runs.Run]) -> None:
    """Put the best value's sign right in Optuna's results. Where lower is better, it has maximised the negative."""
    if path.is_file() and any(run.monitor and run.monitor.sign < 0 for run in found):
        results = OmegaConf.load(path)
        results.best_value = -results.best_value
        OmegaConf.save(results, path)
