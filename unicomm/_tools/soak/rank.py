"""One rank of `unicomm soak`."""

from __future__ import annotations

import itertools
import os
import signal
import time
import traceback
from collections.abc import Callable

import numpy as np

import unicomm as uc

from ..processes import die_with
from ..terminal import explain
from . import collectives, fused
from .board import INTERRUPT, Board, Phase
from .trial import Trial

_SHARES: dict[Callable[[Trial], None], int] = {
    collectives.all_reduce: 31,
    collectives.reduce_scatter: 11,
    collectives.all_gather: 11,
    collectives.all_gather_mxfp8: 1,
    collectives.all_to_all: 8,
    collectives.all_to_all_uneven: 3,
    collectives.broadcast: 7,
    collectives.messages: 5,
    collectives.barrier: 4,
    fused.all_gather_matmul: 3,
    fused.matmul_reduce_scatter: 3,
    fused.all_reduce_rmsnorm: 3,
    fused.swap_batch_vocab: 3,
    fused.helix_all_to_all: 2,
    fused.helix_merge: 2,
    fused.moe: 3,
}
_CASES = [case for case, share in _SHARES.items() for _ in range(share)]
_SHARE_IN_SUBGROUPS = 0.001
_OPS_AFTER_SHRINK = 20
_STOP_TIMEOUT_SECONDS = 3


class Rank:
    def __init__(self, board: Board) -> None:
        self.board, self.orders = board, board.orders
        # The supervisor calls a hang long before unicomm's own timeout would end it.
        self.world = uc.init(timeout=2 * self.orders.timeout + 600)
        self.rank, self.members = self.world.rank, [*range(self.world.size)]
        #: This rank's row and column, with their members.
        self._grid: list[tuple[uc.Group, list[int]]] = []
        rows, columns = [rank // 2 for rank in self.members], [rank % 2 for rank in self.members]
        for colors in (rows, columns) if self.orders.has_grid else ():
            group = self.world.split(color := colors[self.rank])
            assert group
            self._grid.append((group, [rank for rank in self.members if colors[rank] == color]))
        if self.orders.has_stop:
            self.world.barrier()
            for group in (self.world, *(group for group, _ in self._grid)):
                uc.adopt(group, timeout=_STOP_TIMEOUT_SECONDS)
        # In a grid, a survivor may also learn of the loss from another's shrink, or by a timeout.
        self._expected = uc.CommError if self._grid else uc.PeerLostError
        self._is_interrupted = False
        signal.signal(INTERRUPT, self._interrupt)

    def soak(self) -> None:
        try:
            self._run_ops()
        except KeyboardInterrupt:
            self.world.close()

    def _interrupt(self, number: int, frame: object) -> None:
        self._is_interrupted = True
        raise KeyboardInterrupt

    def _run_ops(self) -> None:
        first, end, splits_from = self.orders.first, self.orders.end, self.orders.splits_from
        try:
            for number in itertools.count(first) if end is None else range(first, end):
                if self._is_interrupted:  # Python drops an exception that lands in a finaliser
                    raise KeyboardInterrupt
                if splits_from is not None and number >= splits_from:
                    self._split(self._trial(number)).close()
                self._work_in_grid(number)
                if self._verify(number):
                    self.board.done[self.rank] += 1
        except self._expected as error:
            self._post_loss(error, self.members)
            while self._grid:
                self._grid.pop()[0].close()
            if end is None:
                self._shrink()

    def _trial(self, number: int) -> Trial:
        return Trial(self.orders.seed, number, self.board, self.world, self.members)

    def _work_in_grid(self, number: int) -> None:
        for group, members in self._grid:
            t = self._trial(number)
            t.move_to(group, members)
            collectives.all_reduce(t)
            self._post_faults(t)

    def _verify(self, number: int) -> bool:
        """Returns whether the op came to its end."""
        t = self._trial(number)
        in_subgroup = t.data.random() < _SHARE_IN_SUBGROUPS
        case = t.data.choice(_CASES)
        if in_subgroup:
            with self._split(t):
                try:
                    case(t)
                except self._expected as error:
                    # Ranks outside the subgroup have gone on to the next op, so this one must too.
                    self._post_loss(error, t.members)
                    return False
        else:
            case(t)
        t.check_inputs()
        self._post_faults(t)
        return True

    def _split(self, t: Trial) -> uc.Group:
        """Moves the trial to a random part of the world, in random order."""
        wishes = [(t.data.randrange(2), t.data.randrange(t.size)) for _ in t.members]
        color, key = wishes[t.rank]
        group: uc.Group = t.call(self.world.split, color, key, phase=Phase.SPLIT)
        chosen = sorted((k, rank) for rank, (c, k) in enumerate(wishes) if c == color)
        t.move_to(group, [t.members[rank] for _, rank in chosen])
        return group

    def _shrink(self) -> None:
        self.board.note_shrink()
        t = self._trial(self.orders.first)
        self.world = t.call(self.world.shrink)
        self.members = t.call(uc.all_gather, np.array([self.rank])).tolist()
        self.board.post("shrunk", members=self.members)
        for number in range(self.orders.first, self.orders.first + _OPS_AFTER_SHRINK):
            if self._verify(number):
                self.board.done_shrunk[self.rank] += 1

    def _post_loss(self, error: uc.CommError, members: list[int]) -> None:
        named = [members[rank] if 0 <= rank < len(members) else None for rank in error.ranks]
        where = self.board.whereabouts(self.rank)
        facts = {"named": named, "roots": error.job_ranks, "text": f"{where}: {error}"}
        self.board.post("lost", time=time.monotonic(), **facts)

    def _post_faults(self, t: Trial) -> None:
        if t.faults:
            text = f"{t.describe()}: {'; '.join(t.faults)}"
            self.board.post("wrong", op=t.number, size=self.world.size, text=text)


def main(board: Board, rank: int, job: str, supervisor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor takes Ctrl-C
    die_with(supervisor)
    os.environ.update(UNICOMM_JOB=job, UNICOMM_RANK=str(rank), UNICOMM_SIZE=str(board.orders.size))
    board.rank = rank
    np.seterr(all="ignore")  # products overflow, in unicomm and NumPy alike
    try:
        Rank(board).soak()
    except Exception as error:
        text = f"{board.whereabouts(rank)}: {explain(error)}"
        board.post("raised", text=text, traceback=traceback.format_exc())
