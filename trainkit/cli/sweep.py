"""`trainkit --multirun`: Hydra's own sweeper and launcher run in this process, and each trial is a job of its own.

So a trial can fail in any way without ending the others, and a launcher can send it to a cluster. Hydra calls `Trial`
wherever the launcher has put it. That starts the `trainkit` command on the composed config, and returns the best score.
"""

import contextlib
import dataclasses
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import filelock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from trainkit import compat, world
from trainkit.checkpoint.run_folder import new_folder
from trainkit.cli import arguments, composer, hydra_keys, jobs, multirun
from trainkit.cli.config import briefly
from trainkit.comm import launcher
from trainkit.errors import InputError
from trainkit.metrics import runs
from trainkit.metrics.best import Monitored, is_mode_known, monitored

OUTCOMES = ".trials"  # a folder with a file for each trial, since a launcher may run them on other machines
LAST_RECORDS = 30.0  # seconds for the tracker of a trial that has failed
_SIGNS = {"maximize": 1, "minimize": -1}
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class TrialFailed(Exception):
    pass


def run_if_asked(torchrun_flags: list[str], argv: list[str]) -> int | None:
    """The sweep's exit code, or None if the command asks for no sweep."""
    args = arguments.Parser().parse(argv)
    if args.help or args.hydra_help or args.cfg or args.info or args.trial:
        return None
    with composer.opened(args, starts_the_ranks=True) as hydra, world.alone():
        sweep = hydra.sweep()
        if not sweep.is_multirun:
            return None
        for number, overrides in reversed(list(enumerate(sweep.jobs))):  # a mistake shows before the first begins
            draft = hydra.compose(overrides)
            hydra_keys.number(draft, number)
            config = jobs.configured(hydra, draft)
        root = jobs.chosen_folder(hydra, draft, config, "sweep.dir") or new_folder(world.group(), "multirun")
        is_hydras = config["out"] is None and hydra_keys.given_folder(draft, hydra.untouched, "sweep.dir") is not None

        # Hydra then writes no logs of its own into the trials' folders.
        ours = ["hydra.mode=MULTIRUN", "hydra/job_logging=none"]
        if not is_hydras:
            ours.append(f"hydra.sweep.dir={arguments.quoted(str(root))}")
        given = [
            text
            for text in hydra.overrides_of_a_sweep()
            if arguments.key_of(text) not in ("out", *map(arguments.key_of, ours))
        ]
        sign = _asked_sign(draft.hydra.sweeper)
        is_optuna = "direction" in draft.hydra.sweeper
        if is_optuna and sign is None:
            ours.append("hydra.sweeper.direction=maximize")
        if sign and is_mode_known(setting := config["train"].get("monitor")):
            _require_direction(sign, monitored(setting, ""))

        trial = Trial(
            command=[*torchrun_flags, *arguments.config_flags(args)],
            to_resume=arguments.to_resume(argv, None if is_hydras else root, ["trainkit", *torchrun_flags]),
            outcomes=(root / OUTCOMES).absolute(),
            wants_scores=not composer.is_basic(draft.hydra.sweeper),
            sign=sign,
            sets_the_sign=is_optuna and sign is None,
        )
        return _sweep(hydra, trial, [*given, *ours], root)


def _asked_sign(sweeper: DictConfig) -> int | None:
    direction = sweeper.get("direction")
    if direction is None:
        return None
    name = str(getattr(direction, "name", direction))
    if name not in _SIGNS:
        raise InputError(f"hydra.sweeper.direction can't be {name}. A sweep has one score: give minimize or maximize.")
    return _SIGNS[name]


def _require_direction(sign: int, monitor: Monitored) -> None:
    if sign != monitor.sign:
        asked, word, mark = ("maximize", "lower", "+") if sign > 0 else ("minimize", "higher", "-")
        raise InputError(
            f"hydra.sweeper.direction is {asked}, but a {word} {monitor.name} is better, so the sweep would look for "
            f"the worst trial. Leave the direction out, or set train.monitor={mark}{monitor.name.removeprefix('val/')}."
        )


def _sweep(hydra: composer.Composer, trial: "Trial", overrides: list[str], root: Path) -> int:
    shutil.rmtree(trial.outcomes, ignore_errors=True)
    trial.outcomes.mkdir(parents=True)
    error = None
    try:
        with briefly():
            hydra.hydra.multirun(hydra.name, trial, overrides)
    except Exception as raised:  # such as Optuna's where no trial has a score, or a launcher's for a job that is lost
        error = raised
    paths = sorted(trial.outcomes.iterdir(), key=lambda path: int(path.stem))
    outcomes = [json.loads(path.read_bytes()) for path in paths if path.suffix == ".json"]
    for outcome in outcomes:
        if outcome["refusal"]:
            raise InputError(outcome["refusal"])

    exit_codes = {Path(outcome["folder"]): outcome["exit_code"] for outcome in outcomes}
    if exit_codes:
        multirun.report(root, exit_codes)
    if error is not None and not (exit_codes and all(exit_codes.values())):
        raise error
    if trial.sets_the_sign and error is None:
        _restore_sign(root / "optimization_results.yaml", [runs.read(folder) for folder in exit_codes])
    return next(filter(None, exit_codes.values()), 0)


def _restore_sign(path: Path, found: list[runs.Run]) -> None:
    """Where lower is better, Optuna has maximised the score's negative."""
    if path.is_file() and any(run.monitor and run.monitor.sign < 0 for run in found):
        results = OmegaConf.load(path)
        results.best_value = -results.best_value
        OmegaConf.save(results, path)


@dataclasses.dataclass
class Trial:
    """Hydra's task function. A launcher may pickle it."""

    command: list[str]  # the `trainkit` command's flags
    to_resume: str
    outcomes: Path
    wants_scores: bool  # the basic sweeper doesn't, and would end at an exception
    sign: int | None  # of the direction that the user has set
    sets_the_sign: bool  # Optuna maximises, so a score that should be low is negated

    def __call__(self, config: DictConfig) -> float | None:
        of_hydra: Any = HydraConfig.get()
        folder = Path(of_hydra.runtime.output_dir)
        draft = config.copy()
        with open_dict(draft):
            draft.hydra = of_hydra
        exit_code = self._run(draft, of_hydra.runtime.cwd)
        if exit_code:
            with contextlib.suppress(OSError), filelock.FileLock(folder / ".tracker.lock", LAST_RECORDS):
                pass

        run, refusal = runs.read(folder), ""
        best = run.monitor and run.best(run.monitor)
        try:
            if self.wants_scores and not exit_code:
                self._require_a_score(run.monitor)
        except InputError as error:
            refusal = str(error)
        shown = os.path.relpath(folder, of_hydra.runtime.cwd) if folder.is_relative_to(of_hydra.runtime.cwd) else folder
        outcome = {"folder": str(shown), "exit_code": exit_code, "refusal": refusal}
        if launcher.rank() == 0:
            (self.outcomes / f"{of_hydra.job.num}.json").write_text(json.dumps(outcome), encoding="ascii")
        if refusal:
            sys.exit(f"InputError: {refusal}")  # a sweeper would take an exception for one more failed trial
        if not self.wants_scores:
            return None
        if exit_code or best is None or run.monitor is None:
            raise TrialFailed(f"the trial in {shown} has failed")
        return best * run.monitor.sign if self.sets_the_sign else best

    def _require_a_score(self, monitor: Monitored | None) -> None:
        if monitor is None:
            raise InputError('the sweeper needs a score, and the trial has none. Give the recipe a dataset("val").')
        if self.sign is not None:
            _require_direction(self.sign, monitor)

    def _run(self, draft: DictConfig, working_folder: str) -> int:
        """A signal is passed on, and ends the sweep once the trial has saved. SIGUSR2 is submitit's, which requeues."""
        received: list[int] = []

        def pass_on(number: int, _frame: object) -> None:
            received.append(number)
            job.send_signal(signal.SIGUSR1 if number == signal.SIGUSR2 else number)

        def prepare() -> None:
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            compat.end_with_the_parent()

        with tempfile.NamedTemporaryFile(prefix="trainkit-trial-") as file:
            pickle.dump((draft, self.to_resume), file)
            file.flush()
            command = [sys.executable, "-m", "trainkit.cli.launch", *self.command, f"--trial={file.name}"]
            job = subprocess.Popen(command, cwd=working_folder, start_new_session=True, preexec_fn=prepare)
            wanted = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup
            before = {number: signal.signal(number, pass_on) for number in wanted}
            exit_code = job.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
        exit_code = exit_code if exit_code >= 0 else 128 - exit_code
        if signal.SIGUSR2 in received:
            signal.raise_signal(signal.SIGUSR2)
        if received:
            sys.exit(exit_code)
        return exit_code
