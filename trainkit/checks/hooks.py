"""Turns what a script does into the events of a `Run`.

The hooks are on torch's classes and never on the script's objects, which may be copied or saved. Code that
torch.compile traces passes through them unseen.
"""

import contextlib
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from trainkit import compat
from trainkit import device as devices
from trainkit.checks import generators
from trainkit.checks.passes import Pass
from trainkit.checks.run import Run
from trainkit.monitor import records


class Hooks:
    def __init__(self, on_update: Callable[[int], None]) -> None:
        """Prepare the hooks, which will tell `on_update` how many updates have been made."""
        self.run: Run | None = None
        self._on_update = on_update
        self._pid = self._thread = 0
        self._model: nn.Module | None = None  # that is running
        self._trained: object = None  # the last that was called with gradients
        self._stepping = 0  # optimizers, since one may call another
        self._updated: set[int] = set()  # in the update in hand, by the optimizers' first parameters
        self._saved_at = -1  # update
        self._passes: dict[int, Pass] = {}  # that haven't ended, by their iterators
        self._loading: Pass | None = None  # whose iterator is at work, or has forked this worker
        self._fetched = False
        self._fresh: list[Pass] = []  # that have given a batch since a model was last called
        self._fed: list[Pass] = []  # whose batches the model has been called on, with no backward pass yet
        self._undo = contextlib.ExitStack()

    def install(self) -> None:
        """Put the hooks on before the script imports anything. They do nothing until a run begins."""
        around = [(nn.Module, "__call__", self._call), (torch.autograd, "backward", self._backward)]
        around += [(torch, "save", self._save), (ReduceLROnPlateau, "step", self._plateau)]
        around += [(DistributedSampler, "set_epoch", self._set_epoch)]
        of_loaders = (self._begin_pass, self._reset, self._next_index, self._next, self._fetch, self._fetch)
        around += zip(*compat.loader_methods(), of_loaders)
        for owner, name, hook in around:
            self._undo.enter_context(compat.replaced(owner, name, compat.hooked(getattr(owner, name), hook)))
        self._undo.enter_context(nn.modules.module.register_module_module_registration_hook(self._on_submodule))
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_step))

    def remove(self) -> None:
        self._undo.close()

    def begin(self, run: Run) -> None:
        self.run, self._pid, self._thread = run, os.getpid(), threading.get_ident()
        self._saved_at = -1

    def end(self) -> None:
        if run := self._own_run():
            for key in list(self._passes):
                self._end_pass(key)
            run.emit("end")
        self.run = None

    def _own_run(self) -> Run | None:
        """Give the run, unless this is a loader's worker, or a graph is being recorded."""
        return self.run if os.getpid() == self._pid and not devices.is_capturing() else None

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if run := self._own_run():
                run.turn_off(what, error)

    # ---- Models ----

    def _on_submodule(self, owner: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(owner, DistributedDataParallel) and name == "module" and (run := self._own_run()):
            run.emit("wrapped", owner, child)

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = self.run
        if run is None or (self._model is not None and not run.is_early) or not self._is_the_scripts_call():
            return call(module, *args, **kwargs)
        if self._model is not None:
            run.emit("layer", module, (args, kwargs))
            return call(module, *args, **kwargs)
        if next(nn.Module.parameters(module), None) is None:  # such as a loss, a metric or a transform
            return call(module, *args, **kwargs)
        self._model_begins(run, module)
        run.emit("model_begins", module, (args, kwargs))
        self._model = module
        try:
            return call(module, *args, **kwargs)
        finally:
            self._model = None
            run.emit("model_ends", module)

    def _is_the_scripts_call(self) -> bool:
        if threading.get_ident() != self._thread or compat.in_backward() or compat.is_transforming():
            return False
        return self._own_run() is not None

    def _model_begins(self, run: Run, model: nn.Module) -> None:
        run.reached["model call"] += 1
        if self._fresh:
            for each in self._fed:
                each.evaluated += 1
            self._fed, self._fresh = self._fresh, []
        if torch.is_grad_enabled():
            run.is_in_a_step = True
            run.models[id(model)] = model
            self._trained = weakref.ref(model)

    def _backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        run = self.run
        if run is None or not self._is_the_scripts_call():
            return backward(tensors, *args, **kwargs)
        self._note_training(run)
        if isinstance(tensors, Tensor) and run.is_early:
            run.emit("backward", tensors)
        try:
            return backward(tensors, *args, **kwargs)
        finally:
            run.is_in_a_step = False

    def _note_training(self, run: Run) -> None:
        for each in {*self._fed, *self._fresh}:
            each.trained += 1
            if each.is_training and not each.number:
                each.number, each.model = run.count(f"epoch at {each.site}"), self._trained
                run.reached["epoch"] = max(run.reached["epoch"], each.number)
        self._fed, self._fresh = [], []

    # ---- Updates ----

    @compat.traced_with_its_caller
    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and not compat.in_backward() and (run := self._own_run()):
            self._stepping += 1
            if self._stepping == 1:
                run.emit("before_update", optimizer)

    @compat.traced_with_its_caller
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and not compat.in_backward() and (run := self._own_run()):
            self._stepping = max(0, self._stepping - 1)
            if not self._stepping:
                run.emit("after_update", optimizer)
                # A GAN's two optimizers make one update, and a new one on the same weights goes on with the count.
                key = id(next((each for group in optimizer.param_groups for each in group["params"]), optimizer))
                if key in self._updated or not run.reached["update"]:
                    run.reached["update"] += 1
                    self._updated.clear()
                self._updated.add(key)
                run.is_in_a_step = False
                self._on_update(run.reached["update"])

    def _plateau(self, step: Callable[..., Any], scheduler: object, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        if run := self._own_run():
            run.emit("plateau", metrics)
        return step(scheduler, metrics, *args, **kwargs)

    def _save(self, save: Callable[..., Any], obj: object, f: Any, *args: Any, **kwargs: Any) -> Any:
        if run := self._own_run():
            run.reached["checkpoint"] += self._saved_at != run.reached["update"]  # it may have several files
            self._saved_at = run.reached["update"]
            if isinstance(path := f if isinstance(f, os.PathLike) else getattr(f, "name", f), (str, os.PathLike)):
                run.emit("save", os.fspath(path))
        return save(obj, f, *args, **kwargs)

    def collective(self, operation: str, tensors: list[Tensor], caller: FrameType | None) -> None:
        if (run := self._own_run()) and not records.is_a_wrappers(caller):
            run.emit("collective", operation, tensors, caller)

    # ---- DataLoaders ----

    def _set_epoch(self, set_epoch: Callable[..., Any], sampler: object, *args: Any, **kwargs: Any) -> Any:
        if self.run:
            self.run.emit("set_epoch", sampler)
        return set_epoch(sampler, *args, **kwargs)

    def _begin_pass(self, start: Callable[..., Any], iterator: object, loader: DataLoader, *args: Any) -> Any:
        """Begin a pass. An iterator that has workers forks them next, and then resets itself."""
        self._end_pass(id(iterator))
        if self._own_run():
            with self._guarded("a DataLoader"):
                left = [key for key, each in self._passes.items() if each.loader is loader or len(self._passes) > 32]
                for key in left:
                    self._end_pass(key)  # the script has left it
                self._loading = self._passes[id(iterator)] = Pass(loader)
        return start(iterator, loader, *args)

    def _reset(self, reset: Callable[..., Any], iterator: object, loader: DataLoader, first_iter: bool = False) -> Any:
        if first_iter:
            return reset(iterator, loader, first_iter)
        return self._begin_pass(reset, iterator, loader, first_iter)

    def _next_index(self, next_index: Callable[..., Any], iterator: object) -> Any:
        indices = next_index(iterator)
        if current := self._passes.get(id(iterator)):
            with self._guarded("a DataLoader"):
                current.note_indices(indices)
        return indices

    def _next(self, take: Callable[..., Any], iterator: object) -> Any:
        run, current = self._own_run(), self._passes.get(id(iterator))
        if run is None or current is None:
            return take(iterator)
        self._loading, self._fetched = current, current.batches > 0
        try:
            batch = take(iterator)
        except StopIteration:
            current.is_whole = True
            self._end_pass(id(iterator))
            raise
        finally:
            self._loading, self._fetched = None, False
        with self._guarded("a DataLoader"):
            current.note_batch(batch)
        self._fresh += [current] * (current not in self._fresh)
        run.emit("batch", current)
        return batch

    def _fetch(self, fetch: Callable[..., Any], fetcher: Any, indices: object) -> Any:
        """Note what the first batch of a pass draws from, in this process or in a forked worker."""
        current, worker = self._loading, get_worker_info()
        if current is None or self._fetched:
            return fetch(fetcher, indices)
        self._fetched, before = True, {}
        with self._guarded("the draws of a data set"):
            before = generators.states(fetcher.dataset)
        batch = fetch(fetcher, indices)
        with self._guarded("the draws of a data set"):
            drawn = generators.drawn_from(before, fetcher.dataset)
            current.draws[worker.id if worker else 0] = zlib.crc32(str(drawn).encode()) if drawn else 0
        return batch

    def _end_pass(self, key: int) -> None:
        ended, run = self._passes.pop(key, None), self._own_run()
        if ended is None or run is None:
            return
        ended.evaluated += ended in self._fed
        self._fed, self._fresh = ([each for each in some if each is not ended] for some in (self._fed, self._fresh))
        run.reached["evaluation"] += ended.evaluated > 0 and not ended.trained
        run.emit("pass_ends", ended)
        ended.release()
