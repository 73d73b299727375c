"""`Job`: what training and every other mode begin with.

It joins the ranks, checks that they were given the same command, opens the run's folder and log, and prints the first
lines. It then reads weights and builds the model for whichever mode is running.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trainkit import device as devices
from trainkit import tree, world
from trainkit.checkpoint import disk, run_config, run_folder
from trainkit.checkpoint import weights as weights_files
from trainkit.checkpoint.listing import is_sharded_run
from trainkit.checkpoint.migrate import migrate_recipe
from trainkit.checkpoint.resume import hidden
from trainkit.checkpoint.weights import Weights
from trainkit.comm import launcher, notices
from trainkit.comm.calls import Call
from trainkit.comm.context import context
from trainkit.comm.group import Group
from trainkit.comm.handshake import handshake, on_main, require_same
from trainkit.data.sampler import split_slice
from trainkit.errors import InputError, group_ranks, name_ranks
from trainkit.metrics import runs
from trainkit.metrics.best import Monitored
from trainkit.metrics.reporter import NoWriter, Reporter
from trainkit.metrics.trackers import Tracker
from trainkit.train.arguments import arguments_of
from trainkit.train.config import Settings, config_of_a_call
from trainkit.train.datasets import Data
from trainkit.train.recipe import Recipe, defines
from trainkit.train.replica import Replica

log = logging.getLogger("trainkit")
Config = dict[str, Any]  # the command line's, resolved
_MAY_DIFFER_BY_MACHINE = ("workers", "timeout", "device")


@dataclasses.dataclass
class Job:
    """One start of a mode on all ranks. Its methods work inside `running`, and every rank must call them alike."""

    recipe: Recipe
    settings: Settings
    mode: str = "train"
    given_out: str | os.PathLike[str] | None = None
    given_weights: str | os.PathLike[str] | None = None
    config: Config | None = None
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # texts to keep in the folder, by path
    command: str = ""  # that resumes the run, if a command started it
    tracker: Tracker | None = None
    status: str = "finished"  # how it ends, unless it fails

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not isinstance(self.recipe, Recipe):
            raise InputError(f"a recipe must be an instance of a subclass of trainkit.Recipe, not {self.recipe!r}.")
        self.device = world.init(self.settings.device, self.settings.timeout).device
        self.group = world.group()
        context.step = None
        self._require_the_same_command()
        with notices.in_a_job(), contextlib.ExitStack() as self._clean_up:
            if self.settings.exact:
                self._clean_up.enter_context(devices.deterministic())
            self._open_folder()
            rewinds = self.mode == "train" and self._holds_training
            self.reporter = Reporter(self.group, self.folder, rewinds)
            self.monitored: Monitored | None = None  # the score that the run follows
            self._has_reports = False
            self._clean_up.push(self._close_reports)
            self._clean_up.callback(setattr, self.recipe, "writer", NoWriter())
            self.recipe.out = self.folder
            self.recipe.run_mode = self.mode
            self.recipe.run_precision = self.settings.precision
            self.recipe.run_split = "train"
            self.recipe.global_step = 0
            self.data = Data(self.recipe, self.settings, self.group, self.device, self._clean_up)
            self._log_setup()
            yield
            self.show_all_warnings()
        # After an exception these stay, for its report.
        context.step = None
        world.report_failures_to(None)

    @property
    def recipes_arguments(self) -> Mapping[str, object]:
        """The config's arguments, or else the constructor's. A text that config.yaml doesn't show may be a secret."""
        if self.config:
            return self.config["recipe"]
        given = arguments_of(self.recipe)
        shown = {name: value for name, value in given.items() if isinstance(value, str) and name in vars(self.recipe)}
        return tree.map_leaves(hidden, given) | shown

    @property
    def how_to_resume(self) -> str:
        if self.command:
            return f"Run again with this command to resume:\n  {self.command}"
        return f"Run again with out={str(self.out)!r} to resume."

    def show_all_warnings(self) -> None:
        """Show the warnings that are still on their way from other ranks."""
        monitor = world.monitor()
        assert monitor
        monitor.relay.pass_on()
        handshake(self.group, Call("collecting the warnings"))
        monitor.relay.pass_on(held=0)

    def _require_the_same_command(self) -> None:
        settings = dataclasses.asdict(self.settings)
        own = {"mode": self.mode} | {
            f"train.{key}": settings[key] for key in settings if key not in _MAY_DIFFER_BY_MACHINE
        }
        values = {f"{key} differs between the ranks": value for key, value in own.items()}
        require_same(self.group, Call("the start of the job"), values, "Start every machine with the same command.")

    def _open_folder(self) -> None:
        if self.given_out is None:
            self.out = run_folder.new_folder(self.group, type(self.recipe).__name__.lower())
        else:
            self.out = Path(self.given_out).expanduser()
        self._holds_training = on_main(self.group, "looking at the folder", lambda: run_folder.holds_training(self.out))
        self.folder = run_folder.folder_of(self.mode, self.out, self._holds_training)
        on_main(self.group, "opening the folder", lambda: run_folder.occupy(self.folder, self.mode, self._clean_up))
        self._log_size = _size(self.folder / "train.log")
        if self.mode == "train":
            self.ranks_without_folder = run_folder.check_shared(self.group, self.out)
        if not self._holds_training:  # a run that is there already gets no report of a job that it refuses
            world.report_failures_to(self.folder)

    def _log_setup(self) -> None:
        ranks, batch_size = self.group.size, self.settings.batch_size
        counted = "1 rank" if ranks == 1 else f"{ranks} ranks"
        log.info(
            f"trainkit {self.mode}: {counted} on {devices.describe(self.device)}, "
            f"backend {torch.distributed.get_backend()}, output in {self.folder}"
        )

        if self.mode == "export":
            return
        virtual = self.settings.virtual_ranks
        shares = _shares(batch_size, virtual or ranks, "virtual " if virtual else "")
        line = f"Global batch {batch_size}"
        if self.settings.first_microbatches > 1:
            line += f", in {self.settings.first_microbatches} microbatches"
        log.info(f"{line}: {shares}")
        if virtual and virtual > ranks:
            log.info(f"{virtual} virtual ranks, run in turn: {_shares(virtual, ranks)}")
        if virtual and virtual < ranks:
            notices.warn_once(
                f"train.virtual_ranks={virtual} leaves nothing to do for {name_ranks(range(virtual, ranks))}. "
                f"The run is the same on {virtual} of the {ranks} ranks."
            )

        gpus = devices.gpu_count()
        idle = gpus - (launcher.local_size() or ranks) if devices.is_gpu(self.device) else gpus
        if idle > 0:
            log.info(f"{idle} of this machine's {gpus} GPUs go unused. The `trainkit` command starts one rank on each.")

    def open_reports(self, step: int = 0, **factories: Callable[..., object]) -> None:
        """Begin to write. It comes after the checks, so that a job which is refused changes nothing."""

        def begin() -> None:
            with disk.writing(self.folder):
                self.reporter.open(step)
            config = (self.config or config_of_a_call(self.mode, self.recipe, self.settings, factories)) | {
                "weights": self.given_weights and str(self.given_weights),
                "out": str(self.out),
            }
            if self.config or run_config.may_record_a_call(self.folder):
                run_config.write_config(self.folder, config)
            if not step:
                self.reporter.add_hyperparameters(runs.flattened(config))
            self._has_reports = True
            self.note_status("unfinished")
            if self.tracker is not None:
                self.tracker.open(self.folder, runs.flattened(config), is_new=self.mode == "train" and not step)
            for path, text in self.files.items():
                disk.write_text(self.folder / path, text)

        world.report_failures_to(self.folder)
        on_main(self.group, "opening the reports", begin)
        self.recipe.writer = self.reporter.writer

    def call_on_metrics(self, step: int, values: Mapping[str, float]) -> None:
        if self.group.is_main and defines(self.recipe, "on_metrics"):
            self.recipe.on_metrics(step, dict(values))

    def note_status(self, status: str) -> None:
        if self._has_reports:
            runs.write_status(self.folder, status, self.monitored)

    def _close_reports(self, kind: type[BaseException] | None, *_error: object) -> None:
        self.reporter.close()
        if kind is InputError and self.mode == "train" and self._holds_training and not self._has_reports:
            with contextlib.suppress(OSError):  # a job that a run refuses is no part of that run's log
                if self.group.is_main:
                    os.truncate(self.folder / "train.log", self._log_size)
        status = self.status if kind is None else "failed"
        self.note_status(status)
        if self.tracker is not None:
            self.tracker.close(status)

    def read_weights(self, from_out: bool = False, required: bool = False) -> Weights | None:
        """Read the given weights, or else those `from_out`, and restore the recipe's state. Call it before the data."""
        if self.given_weights is not None:
            source = Path(self.given_weights).expanduser()
        elif (from_out or required) and on_main(
            self.group, "looking for weights", lambda: (self.out / "model.pt").is_file() or is_sharded_run(self.out)
        ):
            source = self.out
        elif required or (from_out and self._holds_training):
            raise InputError(f"mode={self.mode} needs weights=FILE, the model.pt of a run.")
        else:
            return None
        weights = weights_files.read(self.group, source, averaged=self.mode != "train")
        if weights.source != source:
            log.info(f"The weights are {weights.source}.")
        if weights.recipe:
            added = on_main(
                self.group, "reading the weights' config", lambda: migrate_recipe(weights.recipe, weights.source)
            )
            self.recipe.load_state_dict(weights.recipe | added if added else weights.recipe)
        if self.config and self.mode != "train" and self.group.is_main:
            run_config.point_out_changes(weights.source, self.config["recipe"])
        return weights

    def build_replica(self, group: Group | None = None) -> Replica:
        """Build the model for the job's ranks, or else for `group`. It is yet to be distributed."""
        replica = Replica(self.recipe, self.settings, group or self.group, self.device)
        self._clean_up.callback(replica.close)
        return replica


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _shares(count: int, ranks: int, kind: str = "") -> str:
    """Word how the ranks share something: `3 on rank 0; 2 on ranks 1-2`."""
    sizes = group_ranks({rank: str(len(range(count)[split_slice(count, rank, ranks)])) for rank in range(ranks)})
    return "; ".join(f"{size} on {kind}{name_ranks(those)}" for size, those in sizes.items())
