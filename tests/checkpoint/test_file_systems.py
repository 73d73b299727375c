"""File systems that fail a read, lack locks or renaming, and the checkpoints that a run keeps on them."""

import collections
import errno
import functools
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

import trainkit
from tests.ranks import Job, metrics, on_ranks
from tests.toy import Toy
from trainkit import InputError

BOTH_FORMATS = pytest.mark.parametrize("is_sharded", [False, True], ids=["format 1", "format 2"])


def fit(out, recipe=None, optimizer=None, **settings):
    settings = {"batch_size": 4, "steps": 12, "checkpoint_every": 2, "eval_every": 0} | settings
    return trainkit.fit(recipe or Toy(), out, optimizer, **settings)


def saved(out):
    return sorted(path.name.removeprefix("step-").lstrip("0").removesuffix(".pt") for path in out.glob("checkpoints/*"))


def failing(target, number):
    return mock.patch(target, side_effect=OSError(number, os.strerror(number)))


FAILING_READS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The reads number $FIRST to $LAST of the files whose path holds $FILES give EIO. */
ssize_t read(int file, void* buffer, size_t size) {
  static long count;
  char link[64], path[4096] = "";
  sprintf(link, "/proc/self/fd/%d", file);
  if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, getenv("FILES")) && ++count >= atol(getenv("FIRST"))
      && count <= atol(getenv("LAST"))) {
    errno = EIO;
    return -1;
  }
  return ((ssize_t(*)(int, void*, size_t))dlsym(RTLD_NEXT, "read"))(file, buffer, size);
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs gcc")
@pytest.mark.parametrize(
    ("is_sharded", "first", "last"), [(False, 2, 2), (False, 6, 6), (False, 3, 999), (True, 3, 3), (True, 1, 999)]
)
def test_a_read_error_is_tried_again_or_named_and_is_no_damage(tmp_path, is_sharded, first, last):
    (tmp_path / "reads.c").write_text(FAILING_READS)
    subprocess.run(["gcc", "-shared", "-fPIC", "reads.c", "-o", "reads.so", "-ldl"], cwd=tmp_path, check=True)
    stop(tmp_path=tmp_path, is_sharded=is_sharded)
    out = tmp_path / "on-1"
    env = {"LD_PRELOAD": str(tmp_path / "reads.so"), "FILES": "step-00000004", "FIRST": str(first), "LAST": str(last)}
    code = f"from {__name__} import fit; fit({str(out)!r}, stop_at=5)"
    job = Job(tmp_path, "python", "-c", code, env=env).finish()
    if last == first:
        assert job.code == 0 and "Resuming after step 4" in job.output and saved(out) == ["4", "5"], job.output
    else:
        assert "step-00000004" in job.output and "Input/output error" in job.output, job.output
        assert job.code != 0 and saved(out) == ["2", "4"]


@on_ranks(1)
def stop(tmp_path, is_sharded):
    fit(tmp_path, stop_at=4, sharded_checkpoints=is_sharded)


@on_ranks(2)
def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path):
    fit(tmp_path, stop_at=4, sharded_checkpoints=True)
    with failing("os.listdir", errno.EIO), pytest.raises(InputError, match="checkpoints: Input/output error"):
        fit(tmp_path)
    assert saved(tmp_path) == ["2", "4"]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
@on_ranks(2)
def test_a_file_system_without_locks(tmp_path, number):
    with failing("fcntl.flock", number):
        fit(tmp_path, stop_at=4)
        fit(tmp_path)
    assert len(metrics(tmp_path)) == 12


@on_ranks(2)
def test_each_save_has_a_folder_of_its_own(tmp_path):
    with mock.patch.object(Path, "mkdir", autospec=True, side_effect=Path.mkdir) as mkdir:
        fit(tmp_path, steps=2, eval_every=1, checkpoint_every=1, sharded_checkpoints=True)
    names = {os.path.basename(call.args[0]) for call in mkdir.call_args_list}
    assert len([name for name in names if name.startswith("step-00000001")]) == 2 * trainkit.init().is_main
    assert saved(tmp_path) == ["1", "2"]


@pytest.mark.parametrize(
    ("function", "is_sharded", "what"),
    [("replace", False, "rename a file"), ("fsync", False, "write a file"), ("chmod", True, "change a file's perm")],
)
@on_ranks(2)
def test_a_mount_that_cannot_save_is_refused_at_the_start(tmp_path, function, is_sharded, what):
    recipe = Toy()
    with failing(f"os.{function}", errno.ENOSYS), pytest.raises(InputError, match=f"{what}.*not implemented") as caught:
        fit(tmp_path, recipe, sharded_checkpoints=is_sharded)
    assert recipe.global_step == 0 and "room" not in str(caught.value) and not list(tmp_path.glob(".probe*"))


@on_ranks(2)
def test_format_1_needs_no_chmod(tmp_path):
    with failing("os.chmod", errno.EPERM):
        fit(tmp_path)
    assert saved(tmp_path) == ["10", "12"]


@BOTH_FORMATS
@pytest.mark.parametrize(
    ("keeps", "left"),
    [((0, 2, 2), "10 12 2 4 6"), ((3, 1, 1), "12 2 4 6"), ((2, 2, 2), "10 12"), ((1, 2, 3), "10 12 8")],
)
@on_ranks(2)
def test_a_job_deletes_no_checkpoint_that_an_earlier_one_was_told_to_keep(tmp_path, is_sharded, keeps, left):
    for keep, stop_at in zip(keeps, (6, 8, None)):
        fit(tmp_path, stop_at=stop_at, keep_checkpoints=keep, sharded_checkpoints=is_sharded)
    assert saved(tmp_path) == left.split()


@on_ranks(1)
def test_so_too_where_the_checkpoints_do_not_say_what_was_to_be_kept(tmp_path):
    fit(tmp_path, stop_at=4, keep_checkpoints=0)
    for path in tmp_path.glob("checkpoints/*"):
        torch.save({key: value for key, value in torch.load(path).items() if key != "keep"}, path)
    fit(tmp_path)
    assert saved(tmp_path) == ["10", "12", "2", "4"]


class WithATable(Toy):
    """Sums over 251 lanes can't see that its rows have changed places."""

    def model(self):
        model = super().model()
        model.table = torch.nn.Parameter(torch.arange(8 * 251.0).view(8, 251), requires_grad=False)
        model.never.requires_grad_(False)
        return model

    def after_step(self, model):
        model.table.copy_(model.table.roll(1, 0))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2)
def test_a_frozen_tensor_whose_values_change_places_is_saved(tmp_path, device):
    fit(tmp_path, WithATable(), steps=3, sharded_checkpoints=True)
    assert trainkit.load(tmp_path, WithATable()).table.equal(torch.arange(8 * 251.0).view(8, 251).roll(3, 0))


@pytest.mark.parametrize("place", ["run/checkpoints/good", "run/good", "elsewhere/step-3"])
@on_ranks(1)
def test_a_checkpoints_folder_loads_under_another_name(tmp_path, place):
    fit(tmp_path / "run", WithATable(), steps=3, sharded_checkpoints=True)
    shutil.copytree(tmp_path / "run/checkpoints/step-00000003", tmp_path / place)
    if place.startswith("elsewhere"):
        with pytest.raises(InputError, match=r"elsewhere/frozen/.* is missing"):
            trainkit.load(tmp_path / place, WithATable())
        shutil.copytree(tmp_path / "run/frozen", tmp_path / "elsewhere/frozen")
    expected = trainkit.load(tmp_path / "run", WithATable()).state_dict()
    torch.testing.assert_close(trainkit.load(tmp_path / place, WithATable()).state_dict(), expected, rtol=0, atol=0)
    fit(tmp_path / "run", WithATable(), steps=8)
    assert (tmp_path / place).is_dir()


class Remembering(torch.optim.SGD):
    """From its step `begins`, it keeps the last gradients in a `kind`."""

    def __init__(self, parameters, kind, begins=1):
        super().__init__(parameters, lr=0.01)
        self.kind, self.steps_left = kind, begins

    def step(self):
        super().step()
        self.steps_left -= 1
        for parameter in self.param_groups[0]["params"] if self.steps_left <= 0 else []:
            self.state[parameter]["last"] = self.kind([parameter.detach().clone()])


@BOTH_FORMATS
@on_ranks(2)
def test_an_optimizers_state_that_cannot_be_stored_stops_the_run_at_once(tmp_path, is_sharded):
    def run(name, recipe, *args, **settings):
        optimizer = functools.partial(Remembering, **dict(zip(["kind", "begins"], args)))
        fit(tmp_path / name, recipe, optimizer, sharded_checkpoints=is_sharded, **settings)

    recipe = Toy()
    with pytest.raises(InputError, match=r"the state of Remembering .*deque"):
        run("first", recipe, collections.deque)
    assert recipe.global_step == 1
    with pytest.raises(InputError, match=r"a checkpoint can't hold .*deque"):
        run("later", Toy(), collections.deque, 5)
    assert saved(tmp_path / "later") == ["2", "4"]
    run("list", Toy(), list, stop_at=3)
    run("list", Toy(), list)
    assert saved(tmp_path / "list") == ["10", "12"]
