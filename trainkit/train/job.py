"""What every mode begins with: the world, the folder, the first lines, weights and data."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from trainkit.comm import world
from trainkit.comm.calls import Call
from trainkit.comm.exchange import on_main, require_equal, share
from trainkit.comm.objects import broadcast
from trainkit.data.loader import Loader
from trainkit.data.sampler import share_of
from trainkit.errors import InputError, group_ranks, name_ranks
from trainkit.train import files, folders
from trainkit.train.engine import seed_all
from trainkit.train.recipe import NoWriter, Recipe
from trainkit.train.report import Reporter
from trainkit.train.settings import Settings

log = logging.getLogger("trainkit")


def load_on_main(what: str, read: Callable[[], Any]) -> Any:
    """Read on rank 0 alone, so that other machines needn't see the file."""
    box = []
    on_main(what, lambda: box.append(read()))
    return broadcast(box[0] if box else None) if world.current().size > 1 else box[0]


@dataclasses.dataclass
class Job:
    recipe: Recipe
    settings: Settings
    mode: str = "train"
    given_out: str | os.PathLike[str] | None = None
    weights: str | os.PathLike[str] | None = None
    config: dict[str, Any] | None = None  # the command line's, resolved

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not isinstance(self.recipe, Recipe):
            raise InputError(f"a recipe must be an instance of a subclass of trainkit.Recipe, not {self.recipe!r}.")
        self.world = world.init(self.settings.device, self.settings.timeout)
        world.link().step = None
        call = Call("the start of the job")
        everyone = share(call, {"mode": self.mode, **self._shared_settings()})
        for key in everyone[0]:
            values = {rank: settings.get(key) for rank, settings in enumerate(everyone)}
            require_equal(
                call, f"{key} differs between the ranks", values, "Start every machine with the same command."
            )
        name = type(self.recipe).__name__.lower()
        self.out = folders.new_folder(name) if self.given_out is None else Path(self.given_out).expanduser()
        with contextlib.ExitStack() as stack:
            self.trained_here = on_main("looking at the folder", lambda: folders.holds_training(self.out))
            # Other modes keep their files in a subfolder of a training run's.
            self.folder = self.out / self.mode if self.trained_here and self.mode != "train" else self.out
            on_main("opening the folder", lambda: folders.occupy(self.folder, self.mode, stack))
            self.reporter = stack.enter_context(contextlib.closing(Reporter(self.folder)))
            if self.mode == "train":
                folders.check_shared(self.out)
            if not self.trained_here:  # a run that is there already gets no report of a job that it refuses
                world.report_failures_to(self.folder)
            self.recipe.out, self.recipe.run_mode, self.recipe.global_step = self.folder, self.mode, 0
            stack.callback(setattr, self.recipe, "writer", NoWriter())
            self._introduce()
            yield
        world.link().step = None
        world.report_failures_to(None)

    def _shared_settings(self) -> dict[str, Any]:
        own = ("workers", "timeout", "device")  # these may differ by machine
        return {f"train.{key}": value for key, value in dataclasses.asdict(self.settings).items() if key not in own}

    def _introduce(self) -> None:
        size, device, batch = self.world.size, self.world.device, self.settings.batch_size
        name = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
        log.info(
            f"trainkit {self.mode}: {size} rank{'s' * (size > 1)} on {name}, "
            f"backend {torch.distributed.get_backend()}, output in {self.folder}"
        )
        shares = group_ranks({rank: str(len(range(batch)[share_of(batch, rank, size)])) for rank in range(size)})
        each = "; ".join(f"{count} on {name_ranks(ranks)}" for count, ranks in shares.items())
        parts = f", in {self.settings.accumulate} minibatches" * (self.settings.accumulate > 1)
        log.info(f"Global batch {batch}{parts}: {each}")
        gpus, here = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if (idle := gpus - (here if device.type == "cuda" else 0)) > 0:
            log.info(f"{idle} of this machine's {gpus} GPUs go unused. The `trainkit` command starts one rank on each.")

    def open_reports(self, rewind: dict[str, int] | None = None, step: int = 0) -> None:
        """Begin to write. It comes after the checks, so that a job which is refused changes nothing."""

        def begin() -> None:
            self.reporter.open(rewind, step)
            if self.config is not None:
                import yaml

                text = yaml.safe_dump(self.config | {"out": str(self.out)}, sort_keys=False, allow_unicode=True)
                (self.folder / "config.yaml").write_text(text, encoding="utf-8")

        world.report_failures_to(self.folder)
        on_main("opening the reports", begin)
        self.recipe.writer = self.reporter.writer

    def read_weights(self, required: bool = False) -> Callable[[nn.Module], None] | None:
        """Restore the recipe's state now, and return what fills the model."""
        source = self.weights
        if source is None and required:
            if not on_main("looking for weights", (self.out / "model.pt").is_file):
                raise InputError(f"mode={self.mode} needs weights=FILE, the model.pt of a run.")
            source = self.out / "model.pt"
        if source is None:
            return None
        weights, state = load_on_main("reading the weights", lambda: files.load_weights(Path(source).expanduser()))
        if state:
            self.recipe.load_state_dict(state)
        if self.config and self.mode != "train" and self.world.is_main:
            _point_out_changes(Path(source).expanduser().with_name("config.yaml"), self.config["recipe"])
        return lambda model: files.fill(model, weights, source)

    def dataset(self, split: str, required: bool = False) -> Any:
        seed_all(self.settings.seed, "dataset", split)  # so that a random split is the same on all ranks
        dataset = self.recipe.dataset(split)
        if dataset is None:
            size = "none"
        elif isinstance(dataset, Sized) and not _shards_itself(dataset):
            size = f"{len(dataset)} samples"
        else:
            size = "a stream"
        call = Call(f"Recipe.dataset({split!r})")
        remedy = "Every rank must return the whole data set, so every machine needs the same files."
        require_equal(call, "the ranks have different data", dict(enumerate(share(call, size))), remedy)
        if size in ("none", "0 samples"):
            if required:
                raise InputError(
                    f"mode={self.mode} needs the {split!r} data set, and the recipe has no samples for it."
                )
            return None
        return dataset

    def loader(self, split: str, training: bool = False, required: bool = False) -> Loader | None:
        settings, dataset = self.settings, self.dataset(split, required)
        if dataset is None:
            return None
        cost = self.recipe.cost(split)
        loader = Loader(
            dataset,
            settings.batch_size if training else math.ceil(settings.batch_size / settings.accumulate),
            collate=self.recipe.collate,
            shuffle=training,
            seed=settings.seed,
            workers=settings.workers,
            cost=cost,
            max_cost=settings.max_cost if training or cost is not None else None,
            sharded=_shards_itself(dataset),
        )
        if training:
            loader._parts, loader._keep_draws = settings.accumulate, False
        return loader


def _shards_itself(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) and getattr(dataset, "sharded", False)


def _point_out_changes(trained_with: Path, arguments: dict[str, Any]) -> None:
    """A setting such as the image size changes no weight's shape, so nothing else shows that it was forgotten."""
    import yaml

    with contextlib.suppress(OSError, ValueError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        before = yaml.safe_load(trained_with.read_text(encoding="utf-8"))["recipe"]
        changed = [
            f"recipe.{key}={old}" for key, old in before.items() if key != "data" and arguments.get(key, old) != old
        ]
        if changed:
            log.info(f"Unlike this job, the weights' run had {' '.join(changed)}.")
