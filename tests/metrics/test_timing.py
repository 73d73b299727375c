"""The figures of where the time goes. The pauses are long beside a toy's step, so no figure depends on speed."""

import time

import pytest

import trainkit
from tests.ranks import logged_warnings, metrics, on_ranks
from tests.toy import Toy
from trainkit.metrics.timing import Timing


class Lagging(Toy):
    def __init__(self, part):
        super().__init__(norm=False)
        self.part = part

    def lag(self, part):
        if part == self.part and trainkit.init().rank == 1:
            time.sleep(0.1)

    def collate(self, samples):
        self.lag("data")
        return super().collate(samples)

    def loss(self, model, batch):
        self.lag("compute")
        return super().loss(model, batch)


@pytest.mark.slow
@pytest.mark.parametrize(("part", "device"), [("data", "cpu"), ("compute", "cpu"), ("data", "cuda")])
@on_ranks(2)
def test_the_slowest_rank_is_named_once_with_its_cause(tmp_path, part, device):
    trainkit.fit(Lagging(part), tmp_path, batch_size=4, steps=16, eval_every=0)
    (warning,) = logged_warnings(tmp_path)
    assert f"Rank 1 is steadily the slowest, and the others wait for it. Its {part} takes" in warning
    names = ("samples_per_second", "data_wait", "rank_wait", "peak_memory_mb")
    (step, speed), (_, data), (_, ranks), (_, memory) = (metrics(tmp_path, f"perf/{name}")[-1] for name in names)
    assert step == 16 and speed < 40 and ranks > 0.15 and memory > 0 and (data > 0.15) == (part == "data")


def test_ranks_that_take_turns_at_being_slow_are_not_named(monkeypatch):
    monkeypatch.setattr("trainkit.metrics.timing.log.warning", pytest.fail)
    monkeypatch.setattr("trainkit.metrics.timing.EVERY", 1000)
    timing, laps = Timing(), [(0.1, 0.9, 0.0, 2**20), (0.1, 0.4, 0.5, 2**21)]
    for step in range(40):
        figures = timing.enter(laps if step % 3 else laps[::-1], samples=8, is_last=step == 39)
    assert list(figures.values()) == pytest.approx([8, 0.1, 0.25, 2])
