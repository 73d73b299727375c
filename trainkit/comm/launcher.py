"""Reads this rank's place in the job from the environment variables that torchrun or SLURM's srun have set."""

import os
import re
import zlib
from pathlib import Path

import torch.distributed as dist

from trainkit.errors import InputError


def srun_tasks() -> int:
    """Count the processes that srun started with this one. It is 1 without srun, or with torchrun in between."""
    if has_rendezvous() or os.environ.get("WORLD_SIZE") == "1" or "SLURM_PROCID" not in os.environ:
        return 1
    # A batch script and an interactive shell have the variables of task 0, and no other task runs.
    in_step = "SLURM_STEP_ID" in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and not in_step
    if is_batch_script or "SLURM_PTY_PORT" in os.environ:
        return 1
    return int(_first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)


def srun_machines() -> int:
    return int(_first_set("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1)


def srun_meeting_point() -> tuple[str, str]:
    """Give MASTER_ADDR and MASTER_PORT, or else the host of task 0 and a port that all tasks choose alike."""
    hosts = _first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    host = os.environ.get("MASTER_ADDR") or first_host(hosts)
    if not host:
        raise InputError("srun started several tasks, but named no hosts. Set MASTER_ADDR to the host of task 0.")
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    port = 20_000 + zlib.crc32(step.encode()) % 9_000  # below torchrun's port and those that Linux hands out
    return host, os.environ.get("MASTER_PORT") or str(port)


def first_host(hosts: str) -> str:
    """Take the first host of SLURM's list: `gpu07` of `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def adopt_srun() -> None:
    """Give a task of a bare srun the variables that torchrun would."""
    tasks = srun_tasks()
    if tasks == 1:
        return
    host, port = srun_meeting_point()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=str(tasks))
    os.environ.setdefault("LOCAL_RANK", _first_set("SLURM_LOCALID", "SLURM_PROCID"))


def size() -> int:
    """Give the number of ranks that were started, known before any of them has joined."""
    return int(os.environ.get("WORLD_SIZE") or srun_tasks())


def rank() -> int:
    if srun_tasks() > 1:
        return int(os.environ["SLURM_PROCID"])
    return int(os.environ.get("RANK", 0))


def local_rank() -> int | None:
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def local_size() -> int | None:
    """Give the number of ranks on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in os.environ else None


def has_rendezvous() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def unjoined_peers() -> str:
    """Name the variable that shows this to be a rank of several, though no launcher that we know started it."""
    for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"):
        if name in os.environ:
            return f"{name}={os.environ[name]}" if int(os.environ[name] or 1) > 1 else ""
    return ""


def torchrun_id() -> str | None:
    """Give the job's name under torchrun, and else None."""
    return os.environ.get("TORCHELASTIC_RUN_ID")


def hosts_the_store() -> bool:
    """Tell whether torchrun hosts the store. Otherwise rank 0 does, and the store ends with it."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def torchrun_agent() -> int:
    """Give the number of the torchrun that started this rank. There is usually one on each machine."""
    return int(os.environ.get("GROUP_RANK", 0))


def torchrun_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def torchrun_would_restart() -> bool:
    return torchrun_restarts() < int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))


def remember(key: str, value: str, store: dist.Store | None) -> None:
    """Keep a value for the ranks that torchrun starts in this one's place. Without torchrun it does nothing.

    The store is lost with rank 0's machine, and torchrun may have been told to keep no folder, so it goes into both.
    """
    if torchrun_id() is None:
        return
    if store is not None:
        store.set(f"{torchrun_id()}/{key}", value)
    folder = _torchrun_folder()
    if folder is not None and local_rank() == 0:
        (folder / key).write_text(value, encoding="utf-8")


def recall(key: str, store: dist.Store | None) -> str | None:
    if store is not None and store.check([f"{torchrun_id()}/{key}"]):
        return store.get(f"{torchrun_id()}/{key}").decode()
    folder = _torchrun_folder()
    if folder is not None and (folder / key).is_file():
        return (folder / key).read_text(encoding="utf-8")
    return None


def _torchrun_folder() -> Path | None:
    """Find this torchrun's own folder, which holds attempt_N/LOCAL_RANK/error.json."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    return attempt.parent if attempt.name.startswith("attempt_") and attempt.is_dir() else None


def _first_set(*names: str) -> str:
    for name in names:
        if os.environ.get(name):
            return os.environ[name]
    return ""
