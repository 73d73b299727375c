"""What every mode begins with: the world, the folder, the first lines, weights, data and the model."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trainkit import device as devices
from trainkit.comm import launcher, notices, world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import exchange_values, on_main, require_equal
from trainkit.comm.objects import load_on_main
from trainkit.comm.scope import scope
from trainkit.data.sampler import share_of
from trainkit.errors import InputError, group_ranks, name_ranks
from trainkit.train import folder as folders
from trainkit.train import host
from trainkit.train import weights as weights_files
from trainkit.train.datasets import Data
from trainkit.train.recipe import NoWriter, Recipe
from trainkit.train.replica import Replica
from trainkit.train.report import Reporter
from trainkit.train.settings import Settings
from trainkit.train.weights import Weights

log = logging.getLogger("trainkit")
Config = dict[str, Any]  # the command line's, resolved
_MAY_DIFFER_BY_MACHINE = ("workers", "timeout", "device")


@dataclasses.dataclass
class Job:
    """Its methods work inside `running`, and every rank must call them alike."""

    recipe: Recipe
    settings: Settings
    mode: str = "train"
    given_out: str | os.PathLike[str] | None = None
    given_weights: str | os.PathLike[str] | None = None
    config: Config | None = None
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # texts to keep in the folder, by path

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not isinstance(self.recipe, Recipe):
            raise InputError(f"a recipe must be an instance of a subclass of trainkit.Recipe, not {self.recipe!r}.")
        self.device = world.init(self.settings.device, self.settings.timeout).device
        self.group = world.group()
        scope.step = None
        self._require_the_same_command()
        with notices.in_a_job(), contextlib.ExitStack() as self._clean_up:
            if not devices.is_gpu(self.device):
                self._clean_up.enter_context(host.own_cores())
            self._open_folder()
            self.reporter = Reporter(self.group, self.folder, rewinds=self.mode == "train" and self._holds_training)
            self._clean_up.callback(self.reporter.close)
            self._clean_up.callback(setattr, self.recipe, "writer", NoWriter())
            self.recipe.out = self.folder
            self.recipe.run_mode = self.mode
            self.recipe.run_split = "train"
            self.recipe.global_step = 0
            self.data = Data(self.recipe, self.settings, self.group, self.device, self._clean_up)
            self._introduce()
            yield
        # After an exception these stay, for its report.
        scope.step = None
        world.report_failures_to(None)

    def _require_the_same_command(self) -> None:
        own = {"mode": self.mode}
        for key, value in dataclasses.asdict(self.settings).items():
            if key not in _MAY_DIFFER_BY_MACHINE:
                own[f"train.{key}"] = value
        call = Call("the start of the job")
        everyone = exchange_values(self.group, call, own)
        for key in everyone[0]:
            values = {rank: settings.get(key) for rank, settings in enumerate(everyone)}
            require_equal(
                call, f"{key} differs between the ranks", values, "Start every machine with the same command."
            )

    def _open_folder(self) -> None:
        """`out` is the run's folder. In that of a training run, other modes keep their files in a subfolder."""
        if self.given_out is None:
            self.out = folders.new_folder(self.group, type(self.recipe).__name__.lower())
        else:
            self.out = Path(self.given_out).expanduser()
        self._holds_training = on_main(self.group, "looking at the folder", lambda: folders.holds_training(self.out))
        self.folder = self.out / self.mode if self._holds_training and self.mode != "train" else self.out
        on_main(self.group, "opening the folder", lambda: folders.occupy(self.folder, self.mode, self._clean_up))
        if self.mode == "train":
            folders.check_shared(self.group, self.out)
        if not self._holds_training:  # a run that is there already gets no report of a job that it refuses
            world.report_failures_to(self.folder)

    def _introduce(self) -> None:
        ranks, batch_size = self.group.size, self.settings.batch_size
        counted = "1 rank" if ranks == 1 else f"{ranks} ranks"
        log.info(
            f"trainkit {self.mode}: {counted} on {devices.describe(self.device)}, "
            f"backend {torch.distributed.get_backend()}, output in {self.folder}"
        )

        if self.mode == "export":
            return
        samples = range(batch_size)
        shares = group_ranks({rank: str(len(samples[share_of(batch_size, rank, ranks)])) for rank in range(ranks)})
        line = f"Global batch {batch_size}"
        if self.settings.first_minibatches > 1:
            line += f", in {self.settings.first_minibatches} minibatches"
        log.info(f"{line}: " + "; ".join(f"{count} on {name_ranks(those)}" for count, those in shares.items()))

        gpus = devices.gpu_count()
        idle = gpus - (launcher.local_size() or ranks) if devices.is_gpu(self.device) else gpus
        if idle > 0:
            log.info(f"{idle} of this machine's {gpus} GPUs go unused. The `trainkit` command starts one rank on each.")

    def open_reports(self, step: int = 0) -> None:
        """Begin to write. It comes after the checks, so that a job which is refused changes nothing."""

        def begin() -> None:
            self.reporter.open(step)
            if self.config is not None:
                folders.write_config(self.folder, self.config | {"out": str(self.out)})
            for path, text in self.files.items():
                (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / path).write_text(text, encoding="utf-8")

        world.report_failures_to(self.folder)
        on_main(self.group, "opening the reports", begin)
        self.recipe.writer = self.reporter.writer

    def read_weights(self, required: bool = False) -> Weights | None:
        """It restores the recipe's state, so it comes before the data and the model."""
        if self.given_weights is not None:
            source = Path(self.given_weights).expanduser()
        elif not required:
            return None
        elif on_main(self.group, "looking for weights", (self.out / "model.pt").is_file):
            source = self.out
        else:
            raise InputError(f"mode={self.mode} needs weights=FILE, the model.pt of a run.")
        averaged = self.mode != "train"
        weights = load_on_main(self.group, "reading the weights", lambda: weights_files.read(source, averaged))
        if weights.source != source:
            log.info(f"The weights are {weights.source}.")
        if weights.recipe:
            self.recipe.load_state_dict(weights.recipe)
        if self.config and self.mode != "train" and self.group.is_main:
            folders.point_out_changes(weights.source, self.config["recipe"])
        return weights

    def build_replica(self, weights: Weights | None) -> Replica:
        """It is yet to be distributed."""
        replica = Replica(self.recipe, self.settings)
        self._clean_up.callback(replica.close)
        if weights is not None:
            replica.load_state_dict(weights.model, weights.source)
        return replica
