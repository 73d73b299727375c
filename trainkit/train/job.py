"""What every mode begins with: the world, one folder that no other job is using, the log, weights and data."""

import contextlib
import dataclasses
import errno
import fcntl
import itertools
import logging
import math
import os
import time
import uuid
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
from trainkit.train import files
from trainkit.train.engine import seed_all
from trainkit.train.recipe import NoWriter, Recipe
from trainkit.train.report import Console, Reporter
from trainkit.train.settings import Settings

log = logging.getLogger("trainkit")
_folders_made = itertools.count()


def new_folder(name: str) -> Path:
    """A new folder under runs/, the same on all ranks, and the same again after a torchrun restart."""
    number = next(_folders_made)

    def make() -> Path:
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            with contextlib.suppress(FileExistsError):
                _make_folder(path.parent)
                path.mkdir()
                break
        if (first := Path(world.remember(f"out/{number}", str(path)))) != path:
            path.rmdir()
        return first

    return on_main("choosing a folder", make)


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"can't make the folder {path}: {error.strerror}. Choose another out.") from None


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
    trained_here: bool = dataclasses.field(default=False, init=False)  # before this job; rank 0 knows

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if not isinstance(self.recipe, Recipe):
            raise InputError(f"a recipe must be an instance of a subclass of trainkit.Recipe, not {self.recipe!r}.")
        self.world = world.init(self.settings.device, self.settings.timeout)
        world.link().step = None
        call = Call("the start of the job")
        for key, values in _columns(share(call, {"mode": self.mode, **self._shared_settings()})):
            require_equal(
                call, f"{key} differs between the ranks", values, "Start every machine with the same command."
            )
        name = type(self.recipe).__name__.lower()
        self.out = new_folder(name) if self.given_out is None else Path(self.given_out).expanduser()
        with contextlib.ExitStack() as stack:
            self.folder = on_main("opening the folder", lambda: self._open_folder(stack))
            self.reporter = stack.enter_context(contextlib.closing(Reporter(self.folder)))
            self._check_shared()
            self.recipe.out, self.recipe.run_mode, self.recipe.global_step = self.folder, self.mode, 0
            stack.callback(setattr, self.recipe, "writer", NoWriter())
            self._introduce()
            yield
        world.link().step = None
        world.report_failures_to(None)

    def _shared_settings(self) -> dict[str, Any]:
        own = ("workers", "timeout", "device")  # these may differ by machine
        return {f"train.{key}": value for key, value in dataclasses.asdict(self.settings).items() if key not in own}

    def _open_folder(self, stack: contextlib.ExitStack) -> Path:
        """Modes other than training keep their files in a subfolder of a training run's."""
        self.trained_here = any((self.out / name).exists() for name in ("checkpoints", "model.pt", "train.log"))
        folder = self.out / self.mode if self.trained_here and self.mode != "train" else self.out
        _make_folder(folder)
        try:
            lock = stack.enter_context(open(folder / ".lock", "a"))  # noqa: SIM115
        except OSError as error:
            raise InputError(f"can't write to {folder}: {error.strerror}. Choose another out.") from None
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it goes with the process, and workers don't inherit it
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # anything else: a file system without locks
                raise InputError(f"another job is using {folder}. Wait for it, or choose another out.") from None
        file = logging.FileHandler(folder / f"{self.mode}.log", encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        stack.callback(file.close)
        for handler in (file, Console(None)):
            handler.setLevel(logging.DEBUG if handler is file else logging.INFO)
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
        log.setLevel(logging.DEBUG)
        return folder

    def _check_shared(self) -> None:
        """Rank 0 alone reads and writes the folder. But after a restart, rank 0 may be on another machine."""
        probe = on_main("probing the folder", lambda: self._touch(self.folder / f".probe-{uuid.uuid4().hex}"))
        sees = share(
            Call("probing the folder"), (probe.exists(), [path.name for path in files.checkpoints(self.out)][-1:])
        )
        if self.world.is_main:
            probe.unlink()
        if not sees[0][1]:  # a run that is there already gets no report of a job that it refuses
            world.report_failures_to(self.folder)
        if self.mode != "train" or not (blind := [rank for rank, (seen, _) in enumerate(sees) if not seen]):
            return
        if ahead := [rank for rank in blind if sees[rank][1] > sees[0][1]]:
            raise InputError(
                f"{self.out} isn't on a shared file system, and the newest checkpoint is on the machine of "
                f"{name_ranks(ahead)}, where rank 0 can't read it. "
                "Copy the folder to shared storage and set out to that."
            )
        log.warning(
            f"{name_ranks(blind)} can't see {self.out}. Without a shared file system, "
            "a resume needs rank 0 on this machine."
        )

    @staticmethod
    def _touch(path: Path) -> Path:
        path.touch()
        return path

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
        return lambda model: files.fill(model, weights, source)

    def dataset(self, split: str, required: bool = False) -> Any:
        seed_all(self.settings.seed, "dataset", split)  # so that a random split is the same on all ranks
        dataset = self.recipe.dataset(split)
        sharded = isinstance(dataset, IterableDataset) and getattr(dataset, "sharded", False)
        size = (
            "none"
            if dataset is None
            else f"{len(dataset)} samples"
            if isinstance(dataset, Sized) and not sharded
            else "a stream"
        )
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
            sharded=isinstance(dataset, IterableDataset) and getattr(dataset, "sharded", False),
        )
        if training:
            loader._parts, loader._keep_draws = settings.accumulate, False
        return loader


def _columns(rows: list[dict[str, Any]]) -> list[tuple[str, dict[int, Any]]]:
    return [(key, {rank: row.get(key) for rank, row in enumerate(rows)}) for key in rows[0]]


log.propagate = False  # a job's lines appear once, whatever the root logger does
log.addHandler(logging.NullHandler())
