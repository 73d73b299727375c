"""A sound script gives the same exit code, output and weights plainly, under `watch` and after `init()`."""

import re

import pytest

from tests.monitor.test_watch import HERE
from tests.ranks import Job, free_port, torchrun

pytestmark = pytest.mark.slow


def start(folder, name, way):
    arguments = ["-m", "trainkit.watch"] * (way == "watch") + [HERE / "sound.py", name] + ["init"] * (way == "init")
    if name != "folds":
        return torchrun(folder, 2, *arguments, name=way)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return Job(folder, "python", *arguments, name=way, env=env)


@pytest.mark.exhaustive(but=["children", "groups_in_turn", "own_handlers", "background_threads"])
@pytest.mark.parametrize(
    "name", ["children", "overlapped_sends", "background_threads", "own_handlers", "groups_in_turn", "folds"]
)
def test_it_is_left_alone(tmp_path, name):
    jobs = [start(tmp_path, name, way) for way in ("plain", "watch", "init")]
    try:
        for job in jobs:
            job.finish(90)  # which fails if a process is left over
    finally:
        for job in jobs:
            job.kill()
    plain, *others = [sorted(re.findall("RESULT .*", job.output)) for job in jobs]
    for job in jobs:
        assert job.code == 0 and not re.search("trainkit:|Traceback|recvValue failed", job.output), job.output
    assert plain and others == [plain, plain]
