"""Launchers other than a plain torchrun on one machine."""

import re
import signal

import pytest

import trainkit
from tests.cli.test_run import RUN, TOY, assert_equals_one_process
from tests.ranks import ROOT, Job, free_port
from trainkit.comm import launcher

slow = pytest.mark.slow
STEP = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "ENVIRONMENT": "BATCH"}


def srun(folder, tasks, *command, machines=1):
    """The processes that srun would start, with the variables that it would set."""
    common = STEP | {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": machines}
    jobs = []
    for task in range(tasks):
        own = common | {"SLURM_PROCID": task, "SLURM_LOCALID": task // machines}
        jobs.append(Job(folder, *command, name=f"task{task}", env={key: str(value) for key, value in own.items()}))
    return jobs


def output_of(jobs):
    codes = [job.finish().code for job in jobs]
    output = "".join(job.output for job in jobs)
    assert codes == [0] * len(jobs), output
    return output


@slow
@pytest.mark.parametrize(
    ("command", "machines", "ranks"),
    [(["python", *RUN], 1, 2), (["trainkit", *TOY], 1, 2), (["trainkit", "--nproc-per-node=2", *TOY], 2, 4)],
    ids=["python", "trainkit", "a task on each machine"],
)
def test_the_tasks_of_a_bare_srun_are_one_job(tmp_path, command, machines, ranks):
    output = output_of(srun(tmp_path, 2, *command, machines=machines))
    assert output.count("trainkit train:") == output.count(f"{ranks} ranks on cpu") == 1, output
    (out,) = (tmp_path / "runs").iterdir()
    assert_equals_one_process(out, tmp_path)


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "3"}, 8),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", **STEP}, 2),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}, 1),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000", **STEP}, 1),
        ({"SLURM_NTASKS": "8"}, 1),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "WORLD_SIZE": "16", "RANK": "3", **STEP}, 16),
    ],
    ids=["a task", "a smaller step", "the batch script", "srun --pty", "salloc's shell", "torchrun under srun"],
)
def test_only_a_task_of_srun_waits_for_peers(monkeypatch, variables, size):
    monkeypatch.setattr("os.environ", variables)
    assert launcher.size() == size


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("gpu[07,09-12]-ib,c", "gpu07-ib"), ("r[1-2]n[3-4]", "r1n3")]
)
def test_the_first_host_of_slurms_list(hosts, first):
    assert launcher.first_host(hosts) == first


@slow
def test_the_command_takes_the_rendezvous_from_pet_variables(tmp_path):
    common = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_MASTER_ADDR": "127.0.0.1"}
    common["PET_MASTER_PORT"] = str(free_port())
    jobs = [Job(tmp_path, "trainkit", *TOY, name=node, env=common | {"PET_NODE_RANK": node}) for node in "01"]
    assert output_of(jobs).count("2 ranks on cpu") == 1
    (out,) = (tmp_path / "runs").iterdir()
    assert_equals_one_process(out, tmp_path)


@slow
def test_torch_distributed_launch(tmp_path):
    launch = ["python", "-m", "torch.distributed.launch", "--nproc-per-node=2", f"--master-port={free_port()}"]
    assert "2 ranks on cpu" in output_of([Job(tmp_path, *launch, *RUN, "out=run")])
    assert_equals_one_process(tmp_path / "run", tmp_path)


@pytest.mark.exhaustive(but=["rank 0"])
@slow
@pytest.mark.parametrize("leaving_is_first", [False, True], ids=["rank 1", "rank 0"])
def test_an_elastic_job_goes_on_without_a_machine(tmp_path, leaving_is_first):
    """torchrun orders the machines by address. The one that stays hosts the rendezvous."""
    settings = ["recipe.samples=120", "recipe.pause=0.1"]
    elastic = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    conf = "--rdzv-conf=last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=3,is_host="
    addresses = ["--local-addr=127.0.0.1", "--local-addr=127.0.0.2"]
    if leaving_is_first:
        addresses.reverse()
    staying = Job(tmp_path, "torchrun", *elastic, addresses[0], f"{conf}true", *RUN, *settings, name="staying")
    leaving = Job(tmp_path, "torchrun", *elastic, addresses[1], f"{conf}false", *RUN, *settings, name="leaving")
    first = leaving if leaving_is_first else staying
    first.until(lambda: any(path.stat().st_size for path in tmp_path.glob("runs/*/metrics.jsonl")))
    assert "2 ranks on cpu" in first.output
    leaving.process.send_signal(signal.SIGTERM)
    leaving.finish()
    assert staying.finish().code == 0 and "1 rank on cpu" in staying.output, staying.output
    assert "Resuming after step" in staying.output and "is leaving the job" in first.output
    (out,) = (tmp_path / "runs").iterdir()
    assert_equals_one_process(out, tmp_path, "recipe.samples=120")


LIGHTNING = ["python", ROOT / "tests/monitor/scripts/with_a_loader.py"]


@slow
def test_a_loader_made_before_lightning_starts_its_ranks_and_across_its_resume(tmp_path):
    output = output_of([Job(tmp_path, *LIGHTNING, "1")]) + output_of([Job(tmp_path, *LIGHTNING, "3")])
    sampler, expected = trainkit.RankSampler(9, 4), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected += [f"{epoch} {sorted(batch)} of 2" for batch in sampler]
    assert re.findall("BATCH (.*)", output) == expected


@slow
def test_init_before_lightnings_launcher_is_refused(tmp_path):
    job = Job(tmp_path, *LIGHTNING, "1", "init")
    job.until(lambda: job.process.poll() is not None)
    job.kill()  # the rank that Lightning has started, which would refuse too
    assert job.process.returncode != 0 and "would make a world of one" in job.output and "BATCH" not in job.output, (
        job.output
    )


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_init_refuses_to_be_alone_among_others(monkeypatch, variable):
    monkeypatch.setattr("os.environ", {variable: "2"})
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)
    with pytest.raises(trainkit.InputError, match=f"{variable}=2"):
        trainkit.init()


@slow
@pytest.mark.exhaustive
def test_a_second_machine_joins_an_elastic_job(tmp_path):
    elastic = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    elastic += ["--local-addr=127.0.0.1", "--nproc-per-node=1", "--rdzv-conf=last_call_timeout=2"]
    command = ["trainkit", *elastic, *TOY, "recipe.samples=200", "recipe.pause=0.1", "out=run"]
    first = Job(tmp_path, *command, name="first")
    first.until(lambda: "1 rank on cpu" in first.output and "parameters" in first.output)
    output = output_of([first, Job(tmp_path, *command, name="second")])
    assert "2 ranks on cpu" in output and "Resuming after step" in output, output
    assert_equals_one_process(tmp_path / "run", tmp_path, "recipe.samples=200")
