"""`trainkit check`, through real launchers."""

import re
import signal

import pytest

from tests.checks import scripts
from tests.ranks import ROOT, Job, free_port, torchrun

pytestmark = pytest.mark.slow
SCRIPTS, LIBRARIES = ROOT / "tests/checks/scripts.py", ROOT / "tests/checks/libraries.py"
FINDING = r"(?m)^scripts\.py:(\d+)  (Note: )?(.*)\n +(.+)"
LINES = SCRIPTS.read_text().splitlines()


def check(folder, *arguments, **options):
    return Job(folder, "trainkit", "check", "--nproc-per-node=2", *arguments, **options).finish(300)


def results(job):
    return sorted(re.findall("RESULT .*", job.output))


def by_case(job):
    _, *parts = re.split(r"CASE (\w+)\n", job.output.partition("trainkit check: ")[0])
    return {name: re.findall(FINDING, text) for name, text in zip(parts[::2], parts[1::2])}


def listed(job):
    return set(re.findall(r"(?m)^  (error|note) +\S+  (.*)", job.output))


# What each finding's line and words must hold.
EXPECTED = {
    "no_set_epoch": ("islice(loader", "epochs 0 and 1 both begin with samples"),
    "no_set_epoch_with_persistent_workers": ("islice(loader", "same order"),
    "always_the_first_epoch": ("islice(loader", "same order"),
    "no_sampler": ("islice(loader", "the same inputs"),
    "no_sampler_with_own_seeds": ("islice(loader", "64 of the first 64 samples are on both"),
    "no_sampler_with_own_dropout": ("islice(loader", "the same inputs"),
    "no_sampler_with_own_augmentation": ("islice(loader", "Only their augmentation differs"),
    "one_batch_on_all_ranks": ("model(x)", "the same inputs"),
    "own_shard_split_again": ("islice(loader", "only a share of its 32 samples"),
    "same_samples_with_own_noise": ("islice(loader", "Only their noise differs"),
    "saving_in_turn": ("torch.save(", "Rank 1 overwrites model.pt"),
    "no_sampler_under_fsdp": ("islice(loader", "the same inputs"),
    "stream_not_split_by_rank": ("islice(loader", "the same inputs"),
    "stream_not_split_by_worker": ("islice(loader", "32 of worker 1's first 32"),
    "offsets_from_one_seed": ("model(x)", "the same inputs"),
    "seed_by_rank": ("islice(loader", "the seeds 0 and 1"),
    "random_split_by_rank": ("islice(loader", "into 48 samples each"),
    "permutation_by_rank": ("islice(loader", "into 48 samples each"),
    "round_the_wrapper": ("model.module(x)", "goes round DDP"),
    "no_wrapper": ("optimizer.step()", "a model of its own"),
    "always_no_sync": ("model(x)", "under no_sync"),
    "head_outside_the_wrapper": ("optimizer.step()", "outside the wrapped model"),
    "averaged_by_hand_from_other_weights": ("optimizer.step()", "began with different weights"),
    "unfrozen_after_wrapping": ("DDP(model)", "frozen when DDP was made"),
    "optimizer_before_sharding": ("optimizer.step()", "4 parameters that fully_shard has since replaced"),
    "local_plateau": ("schedule.step(", "ReduceLROnPlateau gets"),
    "rate_by_rank": ("optimizer.step()", "0.1 on rank 0 and 0.11 on rank 1"),
    "all_save": ("torch.save(", "both save to model.pt"),
    "same_dropout": ("model(x)", "same random numbers in a step"),
    "same_noise": ("model(x)", "same random numbers in a step"),
    "same_augmentation": ("islice(loader", "on ranks 0 and 1"),
    "same_augmentation_in_workers": ("islice(loader", "The 2 workers"),
    "padded_evaluation": ("in loader", "32 samples for the 31"),
    "unjoined_evaluation": ("in loader", "of its own, in 4 steps"),
    "local_count": ("backward()", "divided by"),
    "ignored_labels": ("backward()", "divided by"),
    "local_buffer": ("optimizer.step()", '"1.centre"'),
    "batchnorm_on_two": ("model(x)", "2 of 4 samples"),
    "raw_all_gather": ("dist.all_gather(", "[8, 3]"),
    "an_ensemble": ("optimizer.step()", "a model of its own"),
}


def assert_found(job, names):
    found = by_case(job)
    for name in names:
        assert len(found[name]) == 1, f"{name}: {found[name]}\n{job.output}"
        ((line, note, evidence, _),), (code, words) = found[name], EXPECTED[name]
        assert code in LINES[int(line) - 1] and words in evidence and bool(note) == (name in scripts.NOTES), name


@pytest.mark.parametrize("level", ["error", "note"])
def test_each_kind_is_found_once_at_its_line(tmp_path, level):
    cases = scripts.ERRORS if level == "error" else scripts.NOTES
    job = check(tmp_path, SCRIPTS, *cases)
    assert_found(job, cases)
    assert listed(job) == {(level, key) for _, key in cases.values()} and job.code == (level == "error")
    assert len(results(job)) == 2 * len(cases) and "Traceback" not in job.output


def test_sound_scripts_get_no_finding_and_give_their_own_weights_draws_and_files(tmp_path):
    plain = torchrun(tmp_path, 2, SCRIPTS, *scripts.SOUND, name="plain").finish(300)
    job = check(tmp_path, SCRIPTS, *scripts.SOUND)
    assert job.code == 0 and "trainkit check: no error and no note." in job.output, job.output
    assert results(job) == results(plain) and len(results(job)) == 2 * len(scripts.SOUND) + 1 > 80
    assert "Off:" not in job.output


def test_on_cuda_with_its_generators(tmp_path):
    names = ["no_sampler", "round_the_wrapper", "optimizer_before_sharding", "same_dropout", "local_count"]
    job = check(tmp_path, SCRIPTS, *names, "own_draws", "fsdp", gpus=2)
    assert_found(job, names)
    found = by_case(job)
    assert "the GPU" in found["same_dropout"][0][2] and found["own_draws"] == found["fsdp"] == []


FINDINGS = {
    "accelerate": "the data is split twice",
    "lightning": "the ranks train on the same samples",
    "trainer": "every epoch has the same order",
    "spawn": "every epoch has the same order",
}


def start(folder, library, *arguments, checked=(), name="output"):
    command = [*(["-m", "trainkit.check", *checked] if checked is not None else []), LIBRARIES, library, *arguments]
    if library in ("lightning", "spawn"):  # they start their own ranks
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return Job(folder, "python", *command, env=env, name=name, fresh=True).finish(200)
    return torchrun(folder, 2, *command, name=name).finish(200)


@pytest.mark.parametrize("library", FINDINGS)
def test_a_bug_is_found_under_a_library(tmp_path, library):
    job = start(tmp_path, library, "bug")
    assert job.code == 1 and listed(job) == {("error", FINDINGS[library])} and len(results(job)) == 2, job.output
    assert re.search(r"(?m)^(libraries|scripts)\.py:\d+  ", job.output)


@pytest.mark.exhaustive(but=["accelerate"])
@pytest.mark.parametrize("library", FINDINGS)
def test_a_sound_script_passes_under_a_library(tmp_path, library):
    job, plain = start(tmp_path, library), start(tmp_path, library, checked=None, name="plain")
    assert job.code == 0 and not listed(job) and results(job) == results(plain) != [], job.output
    assert "Reached: 8 updates, 2 epochs, " in job.output


@pytest.mark.exhaustive(but=["spawn"])
@pytest.mark.parametrize("library", FINDINGS)
def test_steps_ends_a_script_before_it_saves(tmp_path, library):
    job = start(tmp_path, library, checked=["--steps", "3"])
    assert job.code == 0 and "Reached: 3 updates, 1 epoch, " in job.output, job.output
    assert "Not checked: the order of samples" in job.output and job.output.count("trainkit check:") == 1
    assert not results(job) and not (tmp_path / "final.pt").exists() and "goes on" not in job.output


def test_steps_keeps_the_verdict(tmp_path):
    job = Job(tmp_path, "trainkit", "check", "--steps", "4", "--nproc-per-node=2", SCRIPTS, "no_wrapper").finish()
    assert job.code == 1 and listed(job) == {("error", "the gradients aren't shared")}, job.output


def write(folder, body):
    start = "from tests.checks.scripts import *\ndist.init_process_group('gloo')\ntorch.manual_seed(0)\n"
    (folder / "own.py").write_text(start + body)
    return folder / "own.py"


def test_the_summary_comes_after_ctrl_c(tmp_path):
    script = write(tmp_path, "train(epochs=10**9, sets_epoch=False)")
    job = Job(tmp_path, "trainkit", "check", "--nproc-per-node=2", script)
    job.until(lambda: "same order" in job.output)
    job.process.send_signal(signal.SIGINT)
    assert job.finish(20).code == 130 and "trainkit check: 1 error and no note." in job.output, job.output


def test_a_run_in_which_nothing_is_checked_doesnt_pass(tmp_path):
    job = check(tmp_path, write(tmp_path, "dist.barrier()"))
    assert job.code == 1 and "Nothing could be checked." in job.output, job.output


def test_steps_counts_on_with_a_new_optimizer_in_each_epoch(tmp_path):
    body = "model = DDP(net())\nfor epoch in range(9):\n    train(model, split(seed=epoch), epochs=1)"
    assert "Reached: 10 updates, 3 epochs" in check(tmp_path, "--steps=10", write(tmp_path, body)).output


def test_a_hang_is_still_named(tmp_path):
    job = check(tmp_path, write(tmp_path, "train(after_epoch=lambda _: RANK and dist.barrier())"))
    assert job.code == 1 and "RankMismatch" in job.output and "Reached: 4 updates" in job.output, job.output
    assert "The script didn't come to its end." in job.output


def test_a_check_that_fails_is_turned_off_and_the_others_go_on(tmp_path):
    body = "from trainkit.checks import inputs\ninputs.SameInputs.layer = None\ntrain(sets_epoch=False)"
    job = check(tmp_path, write(tmp_path, body))
    assert job.output.count("goes on without the check of the model's inputs") == 1, job.output
    assert "Off: the check of the model's inputs" in job.output and len(listed(job)) == 1


def test_with_an_older_torch_the_summary_says_what_is_off(tmp_path):
    start = "import trainkit\ntrainkit.compat.has_collective_hooks = lambda: False\n"
    script = write(tmp_path, "train(net(), sets_epoch=False)")
    script.write_text(start + script.read_text())
    job = check(tmp_path, script)
    assert re.search("Off: with torch .* an evaluation's result, all_gather in a loss", job.output), job.output
    assert listed(job) == {("error", "every epoch has the same order"), ("note", "the gradients aren't shared")}


def test_its_memory_doesnt_grow_with_the_run(tmp_path):
    body = """
import gc, sys, tracemalloc, trainkit
trainkit.monitor.store.UNMET = 8  # or that ring would still be filling
model, loader, store = DDP(net()), split(), dist.distributed_c10d._get_default_store()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
tracemalloc.start()
for epoch in range(200):
    loader.sampler.set_epoch(epoch)
    train(model, loader, optimizer, epochs=1, sets_epoch=False)
    averaged(evaluate(model, split()))
    if epoch in (99, 199) and RANK == 0:
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4,096 names that were looked up
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/checks/*")])
        print("HELD", sum(each.size for each in own.traces), store.num_keys(), flush=True)
"""
    job = check(tmp_path, write(tmp_path, body))
    (size, keys), (later, later_keys) = (map(int, each) for each in re.findall(r"HELD (\d+) (\d+)", job.output))
    assert job.code == 0 and later < size + 5000 and later_keys < keys + 10, job.output
