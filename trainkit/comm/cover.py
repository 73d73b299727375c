"""`Cover`: what `init` and `trainkit watch` put over a script's own use of torch.distributed, DDP and FSDP."""

import time

from trainkit.comm import compat, failure
from trainkit.comm.board import Board
from trainkit.comm.calls import script_line
from trainkit.comm.drift import Drift
from trainkit.comm.inquest import Inquest
from trainkit.comm.neighbours import Neighbours
from trainkit.comm.raw import Recorder


class Cover:
    def __init__(self, board: Board) -> None:
        self.board = board
        self.neighbours = Neighbours(board)
        self.recorder = Recorder(board.rank, self.neighbours)
        self.inquest = Inquest(board, self.recorder)
        self._reviewed_at = 0.0
        self.open()

    def open(self) -> None:
        self._drift = Drift(self.board)
        for torch_group in compat.process_groups():
            self.recorder.tap(torch_group)

    def close(self) -> None:
        self.recorder.close()
        self._drift.close()

    def is_review_due(self, now: float, every: float) -> bool:
        return now - self._reviewed_at >= every or bool(self.recorder.objectors)

    def review(self) -> str:
        """The job's headline, if the ranks have parted and this one is to say so."""
        self._reviewed_at = time.monotonic()
        self.neighbours.look_for_more()
        report = self.inquest.review()
        if not report:
            return ""
        return self.lost(only_if_awaited=False) or f"RankMismatch: {report}"  # a death can put the others out of step

    def lost(self, only_if_awaited: bool) -> str:
        """The job's headline, if a rank on this machine has died without a word."""
        gone = set(self.neighbours.gone())
        latest = self.recorder.trail.latest
        if only_if_awaited and latest:
            gone &= set(latest[0].members)
        if gone:
            gone -= self.board.read("left").keys() | self.board.read("account").keys()
        if not gone:
            return ""
        last_seen = {rank: self.neighbours.last_collective(rank) for rank in gone}
        return failure.lost_report(last_seen, self.board.rank, script_line(compat.main_threads_frame()))

    def frozen(self) -> list[tuple[int, str]]:
        return [(rank, self.neighbours.last_collective(rank)) for rank in self.neighbours.frozen()]
