"""`mode=eval`: the scores of stored weights."""

import logging

from trainkit.comm.exchange import on_main
from trainkit.train.evaluation import evaluate
from trainkit.train.job import Job
from trainkit.train.report import describe

log = logging.getLogger("trainkit")


def run_eval(job: Job) -> dict[str, float]:
    with job.running():
        weights = job.read_weights(required=True)
        batches = job.batches("val")
        job.compare_data(batches, "val")
        replica = job.build_replica(weights)
        replica.distribute(wrap=job.settings.strategy == "fsdp")
        job.open_reports()
        scores = evaluate(replica, batches) or {}
        job.reporter.record(0, scores)
        on_main(job.group, "writing the metrics", job.reporter.flush)
        log.info(f"Done: {describe(scores) or 'no scores'}\nFiles are in {job.folder}")
    return scores
